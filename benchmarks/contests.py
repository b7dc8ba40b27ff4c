"""The workloads on which Steerline meets its peers. Each function runs one round, on prompts of its own seed."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import psutil

import limit
import steerline as sl
from peers import Cached, Hooks
from workloads import CHOICES, Cell, documents, rating_prompts

PROMPTS, ALPHAS = 24, (-0.5, 0.5)
CELLS_AT_ONCE = (2, 4, 8, 16)  # the cached peer gets the best of these that fits in memory, times 24 prompts


@dataclass
class Field:
    """The contenders, and what they have in common."""

    client: sl.Client
    hooks: Hooks
    others: dict  # by name
    vectors: sl.Vectors
    scale: int  # multiplies the jobs that would be over too soon on a GPU

    @property
    def layers(self):
        return len(self.hooks.model.model.layers)

    @cached_property
    def cached_batch(self):
        cached, each = Cached(self.hooks), {}
        for count in CELLS_AT_ONCE:
            cached.prefill(rating_prompts(PROMPTS, 1000), count)
            each[count] = min(timed(cached.score, [self.cell(0, "last")] * count)[1] for _ in range(2)) / count
            held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cached.cache.layers)
            if 2 * held > psutil.virtual_memory().available:
                break
        return min(each, key=each.get)

    def peers(self, *names):
        return {"hooks": self.hooks} | {name: self.others[name] for name in names if name in self.others}

    def ids(self, prompts):
        return self.hooks.tokenizer(prompts)["input_ids"]

    def cell(self, layer, positions):
        row = self.vectors["v0"][layer]
        return Cell(row / np.linalg.norm(row), layer, ALPHAS[1], positions)


@dataclass
class Round:
    rates: dict[str, float] = field(default_factory=dict)
    answers: dict[str, np.ndarray] = field(default_factory=dict)
    truth: Callable[[Hooks], np.ndarray] | None = None  # what the answers should be, given a float32 model
    own_truths: dict[str, Callable[[Hooks], np.ndarray]] = field(default_factory=dict)  # for those asked other things
    flop_each: float = 0  # unavoidable, for each unit of the rates
    product_rate: float = 0  # the best, at the time


def timed(work, *args, **kwargs):
    began = time.perf_counter()
    result = work(*args, **kwargs)
    return result, time.perf_counter() - began


def last_token_sweep(on, seed):
    prompts, cell = rating_prompts(PROMPTS, seed), on.cell((seed * 11 + 3) % on.layers, "last")
    done, cells = _sweep(on, prompts, cell, on.peers("vllm-lens", "nnsight"))
    cached, at_once = Cached(on.hooks), on.cached_batch
    _, prefill = timed(cached.prefill, prompts, at_once)
    answers, seconds = zip(*(timed(cached.score, [cell] * at_once) for _ in range(3)), strict=True)
    done.answers["cached"] = answers[-1][:, -1]
    done.rates["cached"] = PROMPTS * cells / (prefill + statistics.median(seconds) * cells / at_once)
    return done


def all_position_sweep(on, seed):
    cell = on.cell((seed * 11 + 3) % on.layers, "all")
    return _sweep(on, rating_prompts(PROMPTS, 100 + seed), cell, on.peers("vllm-lens"), vectors=1)[0]


def last_token_dump(on, seed):
    return _dump(on, rating_prompts(192 * on.scale, 200 + seed), list(range(on.layers)), "last", 48 * on.scale)


def every_token_dump(on, seed):
    layers = [on.layers * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
    return _dump(on, documents(48 * on.scale, 300 + seed), layers, "all", 48 * on.scale)


def _sweep(on, prompts, cell, peers, vectors=4):
    """A peer's pass costs the same for every steer, so one steer stands for the grid."""
    some = sl.Vectors({name: on.vectors[name] for name in list(on.vectors)[:vectors]})
    steers, done = vectors * len(ALPHAS), Round(truth=lambda exact: exact.score(prompts, cell))
    with tempfile.TemporaryDirectory() as out:
        asked = {"alphas": ALPHAS, "scale": "relative", "positions": cell.positions}
        results, seconds = timed(on.client.dump_sweep, prompts, CHOICES, some, out, **asked)
        table = results.scan().collect()
    scores = len(prompts) * on.layers * steers
    done.rates["steerline"] = scores / seconds
    done.answers["steerline"] = np.stack(table.filter(vector="v0", layer=cell.layer, alpha=cell.alpha)["probs"])
    for name, peer in peers.items():
        done.answers[name], seconds = timed(peer.score, prompts, cell)
        done.rates[name] = len(prompts) / seconds
    # Each distinct token passes every layer once, and a steered one also the layers above each steer.
    tokens = limit.distinct_tokens(on.ids(prompts))
    steered = len(prompts) if cell.positions == "last" else tokens
    passes = tokens * on.layers + steered * steers * sum(range(on.layers))
    done.flop_each, done.product_rate = limit.flop(on.hooks.model, passes) / scores, limit.best_rate(on.hooks.model)
    return done, on.layers * steers


def _dump(on, prompts, layers, positions, sample):
    """Peers do the first `sample` prompts and write no files. Answers leave out each text's huge first state."""
    ids = on.ids(prompts)
    read = [1 if positions == "last" else len(one) for one in ids]
    checked = slice(0, sample) if positions == "last" else slice(1, read[0])
    checked_prompts = prompts[: sample if positions == "last" else 1]
    done = Round(truth=lambda exact: exact.states(checked_prompts, layers, positions)[checked])
    with tempfile.TemporaryDirectory() as out:
        results, seconds = timed(on.client.dump, prompts, out, layers=layers, positions=positions)
        done.rates["steerline"], done.answers["steerline"] = sum(read) / seconds, results.to_numpy()[checked].copy()
    for name, peer in on.peers("vllm-lens").items():
        states, seconds = timed(peer.states, prompts[:sample], layers, positions)
        done.rates[name], done.answers[name] = sum(read[:sample]) / seconds, states[checked].copy()
    done.flop_each = limit.flop(on.hooks.model, limit.distinct_tokens(ids) * on.layers) / sum(read)
    done.product_rate = limit.best_rate(on.hooks.model)
    return done
