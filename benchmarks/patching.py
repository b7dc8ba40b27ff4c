"""Patching grids, beside batched hooks and TransformerLens.

Every point of a grid costs a peer the same, so it runs only a sample of them.
"""

import numpy as np

from contenders import Round
from inputs import story_prompts
from patching_peers import patch_by_hooks

_SAMPLED_POINTS = 12
_POINTS_AT_ONCE = (1, 4, 12)  # the batch of hooks is the pairs times the best of these


def late_difference(contenders, seed):
    prompts, sources = _pairs(contenders, 1100 + seed, count=8, length=15, differing_position=10)
    return _grid(contenders, seed, prompts, sources, site="resid_post", axis="position")


def early_difference(contenders, seed):
    prompts, sources = _pairs(contenders, 1200 + seed, count=2, length=40, differing_position=0)
    return _grid(contenders, seed, prompts, sources, site="resid_post", axis="position")


def heads(contenders, seed):
    prompts, sources = _pairs(contenders, 1300 + seed, count=8, length=15, differing_position=10)
    return _grid(contenders, seed, prompts, sources, site="heads", axis="head")


def _pairs(contenders, seed, count, length, differing_position):
    """Returns the token ids of prompts and of their sources, each [count, length]. No two pairs start alike."""
    stories = contenders.ids(story_prompts(count, seed, sentences=6))
    prompts = np.array([ids[:length] for ids in stories])
    first_tokens = 2 * (seed + np.arange(count))  # even, since a source may start with the next id
    prompts[:, 0] = first_tokens % contenders.hooks.model.config.vocab_size  # only a tiny model's ids wrap round
    sources = prompts.copy()
    sources[:, differing_position] += 1
    return prompts.tolist(), sources.tolist()


def _grid(contenders, seed, prompts, sources, site, axis):
    """Patches each layer by each position or head. The answers are logit differences [sampled points, pairs]."""
    round_ = Round()
    tables = {}
    for name, version in contenders.versions(seed).items():
        table, seconds = version.patch(prompts, sources, site, axis)
        round_.rates[name] = len(table) / seconds
        tables[name] = table

    all_points = tables["steerline"].filter(row=0).select("layer", axis)
    points = all_points.sample(_SAMPLED_POINTS, seed=seed).rows()
    round_.truth = lambda exact: patch_by_hooks(exact, prompts, sources, site, points, at_once=4).result
    for name, table in tables.items():
        round_.answers[name] = _logit_differences(table, axis, points)

    for name, peer in contenders.peers("TransformerLens").items():
        if name == "hooks":
            tries = [patch_by_hooks(peer, prompts, sources, site, points, at_once) for at_once in _POINTS_AT_ONCE]
            differences, seconds = min(tries, key=lambda attempt: attempt.seconds)
        else:
            differences, seconds = peer.patch(prompts, sources, site, points)
        round_.rates[name] = len(points) * len(prompts) / seconds
        round_.answers[name] = differences
    return round_


def _logit_differences(table, axis, points):
    """Returns the first choice's logprob less the second's, as [points, pairs], from Steerline's table."""
    by_point = [table.filter(layer=layer, **{axis: index})["logprobs"].to_list() for layer, index in points]
    logprobs = np.array(by_point)  # [points, pairs, choices]
    return logprobs[..., 0] - logprobs[..., 1]
