"""Estimated patches and circuits, on GPT-2's indirect-object task."""

import numpy as np
import polars as pl

import indirect_objects
import steerline as sl
from attribution_peers import estimate_by_hooks
from contenders import Round
from timing import timed

_AXES = ["layer", "head", "position"]
_GRID_PAIRS = 16
_CIRCUIT_PAIRS = 100
_TOP = 20
_SPARE_GB = 2  # that a circuit may take beyond the weights and the pool
# The most by which two ways to the same answer may differ in float32. Two edges that all but tie may rank either way.
_CHANGE_ERROR = 1e-4
_SCORE_ERROR = 1e-4
_FAITHFULNESS_ERROR = 0.01


def verified_estimates(contenders, seed):
    """Estimates a grid and verifies its largest points. The exact grid runs second, so any cached prefix serves it."""
    pairs = _grid_pairs(contenders, 1400 + seed)
    client = contenders.ours.client
    _warm_up(contenders)
    estimated, estimating_seconds = timed(_patch, client, pairs, method="gradient", verify=_TOP)
    exact, exact_seconds = timed(_patch, client, pairs)

    round_ = Round()
    scores = len(exact.filter(run="patched"))
    round_.rates["steerline"] = scores / estimating_seconds
    round_.rates["steerline, exact"] = scores / exact_seconds

    verified = sl.summary(estimated).filter("exact")
    grid = sl.summary(exact)
    largest = grid.top_k(_TOP, by=pl.col("change").abs())
    round_.figures[f"of the exact top {_TOP}, those verified"] = len(largest.join(verified, _AXES))
    both = verified.join(grid, _AXES, suffix="_in_grid")
    error = _relative_error(both["change"], both["change_in_grid"])
    _record_error(contenders, round_, "the verified points' error beside the exact grid", error, _CHANGE_ERROR)
    return round_


def estimates(contenders, seed):
    """Estimates a grid. The answers are the changes in the logit difference, as [pairs, layers, heads, positions]."""
    pairs = _grid_pairs(contenders, 1500 + seed)
    _warm_up(contenders)
    table, our_seconds = timed(_patch, contenders.ours.client, pairs, method="gradient", verify=0)
    changes, hooks_seconds = timed(estimate_by_hooks, contenders.hooks, pairs)

    round_ = Round(truth=lambda exact: estimate_by_hooks(exact, pairs))
    round_.rates["steerline"] = changes.size / our_seconds
    round_.rates["hooks"] = changes.size / hooks_seconds
    our_changes = table.filter(run="estimated").sort("row", *_AXES)["change"]
    round_.answers["steerline"] = our_changes.to_numpy().reshape(changes.shape)
    round_.answers["hooks"] = changes
    return round_


def circuit(contenders, seed):
    """Scores every edge, and measures the faithfulness at the default sizes."""
    pairs = indirect_objects.pairs(contenders.sized(_CIRCUIT_PAIRS), 1600 + seed)
    _warm_up(contenders)
    found, seconds = timed(_circuit, contenders.ours.client, pairs)
    round_ = Round(rates={"steerline": len(pairs) / seconds})

    name = "EAP-IG on TransformerLens"
    if peer := contenders.peers(name).get(name):
        (scores, faithfulness), seconds = timed(peer.circuit, pairs, found.faithfulness["edges"].to_list())
        round_.rates[name] = len(pairs) / seconds
        edges = found.edges.select("source", "target", "input").rows()
        if set(edges) != set(scores):
            raise ValueError("the two graphs have different edges")
        error = _relative_error(found.edges["score"], [scores[edge] for edge in edges])
        _record_error(contenders, round_, "the scores' error beside the peer's", error, _SCORE_ERROR)
        error = np.abs(found.faithfulness["faithfulness"].to_numpy() - faithfulness).max()
        _record_error(contenders, round_, "the largest difference in faithfulness", error, _FAITHFULNESS_ERROR)
    return round_


def circuit_memory(contenders):
    """Returns the peak of a server that has done nothing but find a circuit, beside what it may take."""
    pairs = indirect_objects.pairs(contenders.sized(_CIRCUIT_PAIRS), 1700)
    with contenders.new_server() as ours:
        _circuit(ours.client, pairs)
        pool_gb = ours.client.info().cache["kv_cache_bytes"] / 1e9
        peak_gb = ours.peak_gigabytes()
    weights_gb = contenders.hooks.model.get_memory_footprint() / 1e9
    allowed_gb = weights_gb + pool_gb + _SPARE_GB
    return {"peak_gb": peak_gb, "weights_gb": weights_gb, "kv_cache_gb": pool_gb, "allowed_gb": allowed_gb}


def held_out_circuit(contenders):
    """Returns the faithfulness of the top 1% of the edges, on the half of the pairs that chose them and on the rest."""
    pairs = indirect_objects.pairs(contenders.sized(_CIRCUIT_PAIRS), 1800)
    half = len(pairs) // 2
    client = contenders.ours.client
    found = _circuit(client, pairs[:half])
    held_out = _circuit(client, pairs[half:], edges=found)
    size = round(len(found.edges) / 100)
    return {
        "all_edges": len(found.edges),
        "found_on": found.faithfulness.filter(edges=size).row(0, named=True),
        "held_out": held_out.faithfulness.filter(edges=size).row(0, named=True),
    }


def _grid_pairs(contenders, seed):
    return indirect_objects.pairs(contenders.sized(_GRID_PAIRS), seed, indirect_objects.ALIGNED_STORIES)


def _warm_up(contenders):
    """Runs a backward pass on both sides, and loads what the client needs for summaries and circuits."""
    pairs = indirect_objects.WARM_UP_PAIRS
    _patch(contenders.ours.client, pairs, method="gradient", verify=1)
    _circuit(contenders.ours.client, pairs, method="gradient", sizes=[1])
    estimate_by_hooks(contenders.hooks, pairs)


def _prompts_and_sources(pairs):
    return [sl.Prompt(pair.prompt, choices=pair.choices) for pair in pairs], [pair.source for pair in pairs]


def _patch(client, pairs, **options):
    return client.patch(*_prompts_and_sources(pairs), site="heads", by=_AXES, **options)


def _circuit(client, pairs, **options):
    return client.circuit(*_prompts_and_sources(pairs), **options)


def _relative_error(answers, truths):
    """Returns the RMS error, as a share of the RMS of the truths."""
    return float(np.linalg.norm(np.subtract(np.array(answers), np.array(truths))) / np.linalg.norm(truths))


def _record_error(contenders, round_, name, error, allowed):
    """Adds the error to the round's figures. In float32, one that is too large fails the workload."""
    round_.figures[name] = error
    if contenders.ours.client.info().dtype == "float32" and not error <= allowed:  # which a NaN fails too
        raise ValueError(f"{name} is {error:.1e}, and {allowed:.1e} is allowed")
