"""Sweeps, dumps and scores, beside their peers.

Each workload runs one round and returns its `Round`. It adds a number of its own to the round's seed, so that the
workloads on one model have different prompts.
"""

import statistics
from collections import defaultdict
from functools import partial

import numpy as np

import roofline
from contenders import Round
from inputs import documents, rating_prompts
from ours import CLIENTS
from peers import CachedHooks
from timing import timed

ALPHAS = (-0.5, 0.5)
LAST_TOKEN_VECTORS = 4  # how many vectors a last-token sweep has
PROBS_ONLY = {"logprobs": False}
_DEFAULT_COLUMNS = {}
_CALLS_PER_CLIENT = 6
_CHECKED_CALLS = 128


def last_token_sweep(contenders, seed):
    peers = contenders.peers("vllm-lens", "nnsight")
    return _last_token_sweep(contenders, seed, contenders.sized(24), PROBS_ONLY, peers)


def kl_sweep(contenders, seed):
    """Sweeps with the default columns, of which the peers compute only `probs`."""
    return _last_token_sweep(contenders, 50 + seed, contenders.sized(24), _DEFAULT_COLUMNS, contenders.peers())


def small_sweep(contenders, seed):
    return _last_token_sweep(contenders, seed, 8, _DEFAULT_COLUMNS, contenders.peers())


def all_position_sweep(contenders, seed):
    prompts = rating_prompts(contenders.sized(24), 100 + seed)
    steer = _checked_steer(contenders, seed, "0:")
    peers = contenders.peers("vllm-lens")
    return _sweep(contenders, seed, prompts, steer, vector_count=1, options=PROBS_ONLY, peers=peers)


def last_token_dump(contenders, seed):
    prompts = rating_prompts(contenders.sized(192), 200 + seed)
    return _dump(contenders, seed, prompts, list(range(contenders.layers)), "last")


def every_token_dump(contenders, seed):
    prompts = documents(contenders.sized(48), 300 + seed)
    layers = [contenders.layers * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
    return _dump(contenders, seed, prompts, layers, "all")


def many_clients(contenders, seed):
    """Scores from many clients at once. Each call has a prompt and a steer of its own."""
    calls = CLIENTS * _CALLS_PER_CLIENT
    steers = []
    for call in range(calls):
        steers.append(_last_token_steer(f"v{call % 4}", layer=call % contenders.layers, alpha=0.1 + call / 1e4))
    checked = slice(_CHECKED_CALLS)

    texts = rating_prompts(calls, 400 + seed)
    round_ = Round(truth=partial(_score_by_hooks, contenders, texts[checked], steers[checked]))
    for name, version in contenders.versions(seed).items():
        probs, seconds = version.score_from_many_clients(texts, steers)
        round_.rates[name] = calls / seconds
        round_.answers[name] = probs[checked]

    name = "steerline, in one call"
    uncached_texts = rating_prompts(calls, 500 + seed)
    probs, seconds = contenders.ours.score(uncached_texts, steers)
    round_.rates[name] = calls / seconds
    round_.answers[name] = probs[checked]
    round_.own_truths[name] = partial(_score_by_hooks, contenders, uncached_texts[checked], steers[checked])

    probs, seconds = timed(round_.truth, contenders.hooks)
    round_.rates["hooks"] = _CHECKED_CALLS / seconds
    round_.answers["hooks"] = probs
    return round_


def rescoring(contenders, seed):
    """Scores the same prompts again, under a new steer at the middle layer. No other workload has a warm cache."""
    texts = rating_prompts(48, 600 + seed)
    middle = contenders.layers // 2
    first_steers = [_last_token_steer("v0", middle, 0.5)] * len(texts)
    new_steers = [_last_token_steer("v1", middle, 0.5)] * len(texts)

    round_ = Round(truth=partial(_score_by_hooks, contenders, texts, new_steers))
    for name, version in contenders.versions(seed).items():
        round_.rates[f"{name}, first call"] = len(texts) / version.score(texts, first_steers).seconds
        probs, seconds = version.score(texts, new_steers)
        round_.rates[name] = len(texts) / seconds
        round_.answers[name] = probs

    probs, seconds = timed(round_.truth, contenders.hooks)
    round_.rates["hooks"] = len(texts) / seconds
    round_.answers["hooks"] = probs
    return round_


def small_calls(contenders):
    """Returns percentiles of the seconds that a one-prompt score takes during a dump, for each version."""
    seconds_by_version = defaultdict(list)
    for seed in (900, 901):
        for name, version in contenders.versions(seed).items():
            seconds_by_version[name] += version.small_calls_during_a_dump(seed, contenders.sized(100))
    return {
        name: {
            "calls": len(seconds),
            "p50": float(np.percentile(seconds, 50)),
            "p95": float(np.percentile(seconds, 95)),
        }
        for name, seconds in seconds_by_version.items()
    }


def _last_token_steer(vector, layer, alpha):
    return {"vector": vector, "layers": [layer], "alpha": alpha, "scale": "relative", "positions": "last"}


def _score_by_hooks(contenders, texts, steers, hooks):
    """Returns the probs [texts, choices] of each text under its own steer, from batches of one text for each client."""
    unit_steers = []
    for steer in steers:
        [layer] = steer["layers"]
        unit_steers.append(contenders.unit_steer(layer, "last", steer["vector"], steer["alpha"]))
    probs = []
    for start in range(0, len(texts), CLIENTS):
        batch = slice(start, start + CLIENTS)
        probs.append(hooks.score_each(texts[batch], unit_steers[batch]))
    return np.concatenate(probs)


def _checked_steer(contenders, seed, positions):
    """Returns the point of a sweep's grid that the peers run and the answers are for. Its layer moves with the seed."""
    return contenders.unit_steer((seed * 11 + 3) % contenders.layers, positions)


def _last_token_sweep(contenders, seed, prompt_count, options, peers):
    """Runs a sweep of the last token, where the cached peer can take part."""
    prompts = rating_prompts(prompt_count, seed)
    steer = _checked_steer(contenders, seed, "last")
    round_ = _sweep(contenders, seed, prompts, steer, LAST_TOKEN_VECTORS, options, peers)

    cached = CachedHooks(contenders.hooks)
    at_once = contenders.steers_at_once(prompt_count)
    prefill_seconds = timed(cached.prefill, prompts, at_once).seconds
    batches = [timed(cached.score, [steer] * at_once) for _ in range(3)]
    batch_seconds = statistics.median(batch.seconds for batch in batches)
    points = contenders.layers * LAST_TOKEN_VECTORS * len(ALPHAS)
    round_.rates["cached"] = prompt_count * points / (prefill_seconds + batch_seconds * points / at_once)
    round_.answers["cached"] = batches[-1].result[:, -1]  # [prompts, choices], under the batch's last steer
    return round_


def _sweep(contenders, seed, prompts, steer, vector_count, options, peers):
    """Runs the whole grid on Steerline. A peer's pass costs the same for every steer, so it runs only `steer`."""
    steers_per_layer = vector_count * len(ALPHAS)
    scores = len(prompts) * contenders.layers * steers_per_layer
    round_ = Round(truth=lambda exact: exact.score(prompts, steer))
    for name, version in contenders.versions(seed).items():
        with contenders.watching(name, round_):
            probs, seconds = version.sweep(prompts, vector_count, ALPHAS, steer, options)
        round_.rates[name] = scores / seconds
        round_.answers[name] = probs
    for name, peer in peers.items():
        probs, seconds = timed(peer.score, prompts, steer)
        round_.rates[name] = len(prompts) / seconds
        round_.answers[name] = probs

    # Each distinct token passes every layer once, and a steered one also the layers above each steer.
    tokens = roofline.distinct_tokens(contenders.ids(prompts))
    steered_tokens = len(prompts) if steer.positions == "last" else tokens
    passes = tokens * contenders.layers + steered_tokens * steers_per_layer * sum(range(contenders.layers))
    block = contenders.hooks.blocks[0]
    round_.flop_each = roofline.flop(block, passes) / scores
    round_.product_rate = roofline.best_rate(block)
    return round_


def _dump(contenders, seed, prompts, layers, positions):
    """Dumps all prompts on Steerline. The peers do a sample of them, and write no files."""
    prompt_ids = contenders.ids(prompts)
    sample_size = contenders.sized(48)
    if positions == "last":
        tokens_read = [1] * len(prompts)
        checked_prompts = prompts[:sample_size]
        checked = slice(0, sample_size)
    else:
        tokens_read = [len(ids) for ids in prompt_ids]
        checked_prompts = prompts[:1]
        checked = slice(1, tokens_read[0])  # a text's first state is so large that it would hide errors in the others

    round_ = Round(truth=lambda exact: exact.states(checked_prompts, layers, positions)[checked])
    for name, version in contenders.versions(seed).items():
        with contenders.watching(name, round_):
            states, seconds = version.dump(prompts, layers, positions, checked)
        round_.rates[name] = sum(tokens_read) / seconds
        round_.answers[name] = states
    for name, peer in contenders.peers("vllm-lens").items():
        states, seconds = timed(peer.states, prompts[:sample_size], layers, positions)
        round_.rates[name] = sum(tokens_read[:sample_size]) / seconds
        round_.answers[name] = states[checked].copy()

    passes = roofline.distinct_tokens(prompt_ids) * contenders.layers
    block = contenders.hooks.blocks[0]
    round_.flop_each = roofline.flop(block, passes) / sum(tokens_read)
    round_.product_rate = roofline.best_rate(block)
    return round_
