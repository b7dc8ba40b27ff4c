"""The contenders on one model, each started when a workload first needs it, and the record of a round."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import psutil
import torch

from gpu_use import gpu_use
from inputs import Cell, rating_prompts
from ours import timed
from peers import Cached, Hooks, Nnsight
from remote import Remote, importing_from
from served import Served
from vllm_environment import BENCHMARK

_CELLS_AT_ONCE = (2, 4, 8, 16)  # the cached peer gets the best of these that fits in memory, times the prompts


@dataclass
class Round:
    rates: dict[str, float] = field(default_factory=dict)
    answers: dict[str, np.ndarray] = field(default_factory=dict)
    truth: Callable[[Hooks], np.ndarray] | None = None  # what the answers should be, given a float32 model
    own_truths: dict[str, Callable[[Hooks], np.ndarray]] = field(default_factory=dict)  # for those asked other things
    flop_each: float = 0  # unavoidable, for each unit of the rates
    product_rate: float = 0  # the best, at the time
    stages: dict[str, float] = field(default_factory=dict)  # Steerline's processor seconds
    gpu: dict[str, float] = field(default_factory=dict)  # while Steerline ran


class Contenders(ExitStack):
    def __init__(self, model, args):
        super().__init__()
        self._model, self._args, self._peers, self._cached_batch = model, args, {}, {}
        self.ours = self._warmed(self.enter_context(closing(Served(model, args.dtype, args.device))))
        self.hooks, self.layers = Hooks(model, args.dtype, args.device), self.ours.layers
        self.hooks.score(rating_prompts(8, 1001), self.cell(0, "last"))

    def sized(self, count):
        """The prompts of a job, of which a GPU needs more to be timed and a trial fewer."""
        return max(round(count * self._args.scale), 2)

    @contextmanager
    def watching(self, name, done):
        with ExitStack() as stack:
            if name == "steerline":
                stack.enter_context(self.ours.stages(done.stages))
                if self._args.device != "cpu":
                    stack.enter_context(gpu_use(self._args.device, done.gpu))
            yield

    @cached_property
    def release(self):
        folder, args = self._args.release, self._args
        if not folder:
            return None
        remote = Remote(sys.executable, importing_from(folder), "ours.Ours", self._model, args.dtype, args.device)
        return self._warmed(self.enter_context(closing(remote)))

    def versions(self, seed):
        """Steerline now and as released, in an order that turns with the seed."""
        both = [("steerline", self.ours), *([("release", self.release)] if self.release else [])]
        return both[:: (-1) ** seed]

    def peers(self, *names):
        """Hooks, and those of the others that are installed."""
        for name in (name for name in names if name not in self._peers):
            self._peers[name] = self._start(name)
        return {"hooks": self.hooks} | {name: self._peers[name] for name in names if self._peers[name]}

    def cached_batch(self, prompts):
        if prompts not in self._cached_batch:
            cached, each = Cached(self.hooks), {}
            for count in _CELLS_AT_ONCE:
                cached.prefill(rating_prompts(prompts, 1000), count)
                each[count] = min(timed(cached.score, [self.cell(0, "last")] * count)[1] for _ in range(2)) / count
                held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cached.cache.layers)
                on_gpu = self._args.device != "cpu"
                if 3 * held > (
                    torch.cuda.mem_get_info(self._args.device)[0] if on_gpu else psutil.virtual_memory().available
                ):
                    break
            self._cached_batch[prompts] = min(each, key=each.get)
        return self._cached_batch[prompts]

    def ids(self, prompts):
        return self.hooks.tokenizer(prompts)["input_ids"]

    def cell(self, layer, positions, vector="v0", alpha=0.5):
        row = self.ours.vectors[vector][layer]
        return Cell(row / np.linalg.norm(row), layer, alpha, positions)

    def _warmed(self, ours):
        ours.sweep(rating_prompts(8, 1001), 1, [0.5], Cell(None, 0, 0.5, "last"), {})
        return ours

    def _start(self, name):
        args, in_vllm = self._args, BENCHMARK | {"OMP_NUM_THREADS": str(os.cpu_count())}
        if name == "nnsight" and args.nnsight:
            peer = Nnsight(self._model, args.dtype)
        elif name == "vllm-lens" and args.vllm and args.lens:
            asked = "vllm_peers.Lens", self._model, args.dtype, self.hooks.choices
            peer = self.enter_context(closing(Remote(args.vllm, in_vllm | {"PYTHONPATH": args.lens}, *asked)))
        elif name == "TransformerLens" and args.transformer_lens:
            environment = {"PYTHONPATH": args.transformer_lens, "WANDB_MODE": "disabled", "TQDM_DISABLE": "1"}
            asked = "patching_peers.TransformerLens", self._model, args.dtype, args.device, self.hooks.choices
            return self.enter_context(closing(Remote(sys.executable, environment, *asked)))
        elif name == "vLLM with our plugin" and args.vllm:
            peer = self.enter_context(closing(Remote(args.vllm, in_vllm, "vllm_peers.Plugin", self._model, args.dtype)))
            peer.generate(rating_prompts(32, 1001), [self.cell(0, "all")] * 32, 4)
            return peer
        else:
            return None
        peer.score(rating_prompts(8, 1001), self.cell(0, "last"))
        return peer
