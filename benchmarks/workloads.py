"""Sweeps, dumps and scores, beside their peers. Each function runs one round, on prompts of its own seed."""

import statistics
from functools import partial

import numpy as np

import roofline
from contenders import Round
from inputs import documents, rating_prompts
from ours import CLIENTS, timed
from peers import Cached

_ALPHAS = (-0.5, 0.5)
_PROBS_ONLY = {"logprobs": False}
_CALLS_EACH, _CHECKED = 6, 128


def last_token_sweep(on, seed):
    return _last_token_sweep(on, seed, on.sized(24), on.versions(seed), _PROBS_ONLY, on.peers("vllm-lens", "nnsight"))


def kl_sweep(on, seed):
    """With the default columns, of which the peers compute only `probs`."""
    return _last_token_sweep(on, 50 + seed, on.sized(24), [("steerline", on.ours)], {}, on.peers())


def small_sweep(on, seed):
    return _last_token_sweep(on, seed, 8, [("steerline", on.ours)], {}, on.peers())


def all_position_sweep(on, seed):
    prompts, cell = rating_prompts(on.sized(24), 100 + seed), on.cell((seed * 11 + 3) % on.layers, "0:")
    return _sweep(on, prompts, cell, 1, on.versions(seed), _PROBS_ONLY, on.peers("vllm-lens"))


def last_token_dump(on, seed):
    return _dump(on, seed, rating_prompts(on.sized(192), 200 + seed), list(range(on.layers)), "last")


def every_token_dump(on, seed):
    layers = [on.layers * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
    return _dump(on, seed, documents(on.sized(48), 300 + seed), layers, "all")


def many_clients(on, seed):
    """Each call has a prompt and a steer of its own."""
    count, done = CLIENTS * _CALLS_EACH, Round()
    texts, others = (rating_prompts(count, base + seed) for base in (400, 500))
    steers = [_last_token(f"v{at % 4}", at % on.layers, 0.1 + at / 1e4) for at in range(count)]
    for name, ours in on.versions(seed):
        probs, seconds = ours.score_from_many_clients(texts, steers)
        done.rates[name], done.answers[name] = count / seconds, probs[:_CHECKED]
    name, (probs, seconds) = "steerline, in one call", on.ours.score(others, steers)
    done.rates[name], done.answers[name] = count / seconds, probs[:_CHECKED]
    done.truth, done.own_truths[name] = (partial(_by_hooks, on, some[:_CHECKED], steers) for some in (texts, others))
    done.answers["hooks"], seconds = timed(done.truth, on.hooks)
    done.rates["hooks"] = _CHECKED / seconds
    return done


def rescoring(on, seed):
    """The only workload with a warm cache: the same prompts again, under a new steer at the middle layer."""
    texts, done = rating_prompts(48, 600 + seed), Round()
    first, again = ([_last_token(vector, on.layers // 2, 0.5)] * len(texts) for vector in ("v0", "v1"))
    done.rates["steerline, first call"] = len(texts) / on.ours.score(texts, first)[1]
    done.answers["steerline"], seconds = on.ours.score(texts, again)
    done.rates["steerline"], done.truth = len(texts) / seconds, partial(_by_hooks, on, texts, again)
    done.answers["hooks"], seconds = timed(done.truth, on.hooks)
    done.rates["hooks"] = len(texts) / seconds
    return done


def small_calls(on):
    """Percentiles of the seconds that a one-prompt score takes during a dump."""
    seconds = {}
    for seed in (900, 901):
        for name, ours in on.versions(seed):
            seconds[name] = seconds.get(name, []) + ours.small_calls_during_a_dump(seed, on.sized(100))
    return {
        name: {"calls": len(its), **{f"p{share}": float(np.percentile(its, share)) for share in (50, 95)}}
        for name, its in seconds.items()
    }


def _last_token(vector, layer, alpha):
    return {"vector": vector, "layers": [layer], "alpha": alpha, "scale": "relative", "positions": "last"}


def _by_hooks(on, texts, steers, hooks):
    cells = [on.cell(one["layers"][0], "last", one["vector"], one["alpha"]) for one in steers[: len(texts)]]
    batches = (slice(at, at + CLIENTS) for at in range(0, len(texts), CLIENTS))
    return np.concatenate([hooks.score_each(texts[batch], cells[batch]) for batch in batches])


def _last_token_sweep(on, seed, count, versions, options, peers):
    prompts, cell = rating_prompts(count, seed), on.cell((seed * 11 + 3) % on.layers, "last")
    done, cells = _sweep(on, prompts, cell, 4, versions, options, peers), on.layers * 4 * len(_ALPHAS)
    cached, at_once = Cached(on.hooks), on.cached_batch(count)
    _, prefill = timed(cached.prefill, prompts, at_once)
    answers, seconds = zip(*(timed(cached.score, [cell] * at_once) for _ in range(3)), strict=True)
    done.answers["cached"] = answers[-1][:, -1]
    done.rates["cached"] = count * cells / (prefill + statistics.median(seconds) * cells / at_once)
    return done


def _sweep(on, prompts, cell, vectors, versions, options, peers):
    """A peer's pass costs the same for every steer, so one steer stands for the grid."""
    steers, done = vectors * len(_ALPHAS), Round(truth=lambda exact: exact.score(prompts, cell))
    scores = len(prompts) * on.layers * steers
    for name, ours in versions:
        with on.watching(name, done):
            done.answers[name], seconds = ours.sweep(prompts, vectors, _ALPHAS, cell, options)
        done.rates[name] = scores / seconds
    for name, peer in peers.items():
        done.answers[name], seconds = timed(peer.score, prompts, cell)
        done.rates[name] = len(prompts) / seconds
    # Each distinct token passes every layer once, and a steered one also the layers above each steer.
    tokens, block = roofline.distinct_tokens(on.ids(prompts)), on.hooks.blocks[0]
    steered = len(prompts) if cell.positions == "last" else tokens
    passes = tokens * on.layers + steered * steers * sum(range(on.layers))
    done.flop_each, done.product_rate = roofline.flop(block, passes) / scores, roofline.best_rate(block)
    return done


def _dump(on, seed, prompts, layers, positions):
    """Peers do a sample of the prompts and write no files. Answers leave out each text's huge first state."""
    ids, sample, block = on.ids(prompts), on.sized(48), on.hooks.blocks[0]
    read = [1 if positions == "last" else len(one) for one in ids]
    checked = slice(0, sample) if positions == "last" else slice(1, read[0])
    checked_prompts = prompts[: sample if positions == "last" else 1]
    done = Round(truth=lambda exact: exact.states(checked_prompts, layers, positions)[checked])
    for name, ours in on.versions(seed):
        with on.watching(name, done):
            done.answers[name], seconds = ours.dump(prompts, layers, positions, checked)
        done.rates[name] = sum(read) / seconds
    for name, peer in on.peers("vllm-lens").items():
        states, seconds = timed(peer.states, prompts[:sample], layers, positions)
        done.rates[name], done.answers[name] = sum(read[:sample]) / seconds, states[checked].copy()
    done.flop_each = roofline.flop(block, roofline.distinct_tokens(ids) * on.layers) / sum(read)
    done.product_rate = roofline.best_rate(block)
    return done
