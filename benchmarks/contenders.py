"""The contenders on one model, each started when a workload first needs it, and the record of a round."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch

from gpu_use import gpu_use
from indirect_objects import WARM_UP_PAIRS
from inputs import UnitSteer, rating_prompts
from llama_cpp import LlamaCpp
from peers import CachedHooks, Hooks, Nnsight
from remote import Remote, importing_from
from served import OursWithServer
from timing import timed
from vllm_environment import BENCHMARK

_STEERS_AT_ONCE = (2, 4, 8, 16)  # the cached peer's batch is the prompts times the best of these that fits in memory
_TUNING_SEED = 1000  # no workload has these two
_WARM_UP_SEED = 1001

Truth = Callable[[Hooks], np.ndarray]
"""Works out what the answers should be, given the model in float32."""


@dataclass
class Round:
    """One round of a workload. `rates`, `answers` and `own_truths` are keyed by the contender's name."""

    rates: dict[str, float] = field(default_factory=dict)  # in the workload's unit, a second
    answers: dict[str, np.ndarray] = field(default_factory=dict)
    truth: Truth | None = None
    own_truths: dict[str, Truth] = field(default_factory=dict)  # for contenders whose answers are to other questions
    flop_each: float = 0  # the FLOP that one unit of the rates cannot avoid
    product_rate: float = 0  # the best FLOP/s of a matrix product during the round
    stages: dict[str, float] = field(default_factory=dict)  # Steerline's processor seconds
    gpu: dict[str, float] = field(default_factory=dict)  # how busy and full it was while Steerline ran
    figures: dict[str, float] = field(default_factory=dict)  # any others, by what they are


class Contenders(ExitStack):
    def __init__(self, model, args):
        super().__init__()
        self._model = model
        self._args = args
        self._peers = {}  # by name; None for one that is not installed
        self._steers_at_once = {}  # by the number of prompts
        # A GPU loads a kernel for each size of product, and takes memory, on first use. So it warms up at full size.
        self._warm_up_prompts = rating_prompts(8 if args.device == "cpu" else self.sized(24), _WARM_UP_SEED)

        self.ours = self.enter_context(self.new_server())
        self._warm_up_steerline(self.ours)
        self.layers = self.ours.layers
        self.hooks = Hooks(model, args.dtype, args.device)
        self._warm_up_peer(self.hooks)

    def new_server(self):
        """Returns a context that gives this checkout's Steerline, on a server that has done nothing yet."""
        return closing(OursWithServer(self._model, self._args.dtype, self._args.device))

    def sized(self, count):
        """Scales a number of prompts by `--scale`: a GPU needs more to be timed, and a trial fewer."""
        return max(round(count * self._args.scale), 2)

    @contextmanager
    def watching(self, name, round_):
        """Records the stages and the GPU's use during the block, if the contender is this checkout's Steerline."""
        with ExitStack() as stack:
            if name == "steerline":
                stack.enter_context(self.ours.stages(round_.stages))
                if self._args.device != "cpu":
                    stack.enter_context(gpu_use(self._args.device, round_.gpu))
            yield

    @cached_property
    def release(self):
        args = self._args
        environment = importing_from(args.release)
        release = self._start_remote(sys.executable, environment, "ours.Ours", args.device)
        self._warm_up_steerline(release)
        return release

    @cached_property
    def llama_cpps(self):
        """Each build of llama.cpp that the command line names, by name."""
        builds = {}
        for number, programs in enumerate(self._args.llama_cpp, 1):
            folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            name = "llama.cpp" if number == 1 else f"llama.cpp {number}"
            builds[name] = LlamaCpp(programs, self.hooks, folder)
        return builds

    def versions(self, seed):
        """Returns this checkout's Steerline and any release, by name. They take turns to go first, by the seed."""
        if not self._args.release:
            return {"steerline": self.ours}
        if seed % 2 == 0:
            return {"steerline": self.ours, "release": self.release}
        return {"release": self.release, "steerline": self.ours}

    def new_versions(self):
        """Yields each version with its name, on a server of its own that has done nothing yet."""
        args = self._args
        environments = {"steerline": {}}
        if args.release:
            environments["release"] = importing_from(args.release)
        for name, environment in environments.items():
            remote = Remote(sys.executable, environment, "ours.Ours", self._model, args.dtype, args.device)
            with closing(remote):
                yield name, remote

    def peers(self, *names):
        """Returns hooks, and those of the named peers that are installed, by name."""
        installed = {"hooks": self.hooks}
        for name in names:
            if name not in self._peers:
                self._peers[name] = self._start_peer(name)
            if self._peers[name] is not None:
                installed[name] = self._peers[name]
        return installed

    def steers_at_once(self, prompt_count):
        """Returns how many steers in a batch make the cached peer fastest, on so many prompts."""
        if prompt_count not in self._steers_at_once:
            self._steers_at_once[prompt_count] = self._tune_cached_peer(prompt_count)
        return self._steers_at_once[prompt_count]

    def ids(self, prompts):
        return self.hooks.tokenizer(prompts)["input_ids"]

    def unit_steer(self, layer, positions, vector="v0", alpha=0.5):
        direction = self.ours.vectors[vector][layer]
        return UnitSteer(direction / np.linalg.norm(direction), layer, alpha, positions)

    def _tune_cached_peer(self, prompt_count):
        cached = CachedHooks(self.hooks)
        seconds_per_steer = {}
        for count in _STEERS_AT_ONCE:
            cached.prefill(rating_prompts(prompt_count, _TUNING_SEED), count)
            steers = [self.unit_steer(0, "last")] * count
            seconds_per_steer[count] = min(timed(cached.score, steers).seconds for _ in range(2)) / count
            cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cached.cache.layers)
            if 3 * cache_bytes > self._free_bytes():  # the next cache is twice as large, and needs some room to spare
                break
        return min(seconds_per_steer, key=seconds_per_steer.get)

    def _free_bytes(self):
        if self._args.device == "cpu":
            return psutil.virtual_memory().available
        free, _total = torch.cuda.mem_get_info(self._args.device)
        return free

    def _start_peer(self, name):
        """Returns the peer, warmed up, or None if the command line does not say where it is."""
        args = self._args
        vllm_environment = BENCHMARK | {"OMP_NUM_THREADS": str(os.cpu_count())}
        if name == "nnsight" and args.nnsight:
            peer = Nnsight(self._model, args.dtype)
            self._warm_up_peer(peer)
            return peer
        if name == "vllm-lens" and args.vllm and args.lens:
            environment = vllm_environment | {"PYTHONPATH": args.lens}
            peer = self._start_remote(args.vllm, environment, "vllm_peers.VllmLens", self.hooks.choices)
            self._warm_up_peer(peer)
            return peer
        # These two warm themselves up.
        with_its_hooks = {"PYTHONPATH": args.transformer_lens, "WANDB_MODE": "disabled", "TQDM_DISABLE": "1"}
        if name == "TransformerLens" and args.transformer_lens:
            class_path = "patching_peers.TransformerLens"
            return self._start_remote(sys.executable, with_its_hooks, class_path, args.device, self.hooks.choices)
        if name == "EAP-IG on TransformerLens" and args.transformer_lens:
            class_path = "attribution_peers.EdgeAttribution"
            return self._start_remote(sys.executable, with_its_hooks, class_path, args.device, WARM_UP_PAIRS)
        if name == "vLLM with our plugin" and args.vllm:
            peer = self._start_remote(args.vllm, vllm_environment, "vllm_peers.VllmWithPlugin")
            prompts = rating_prompts(32, _WARM_UP_SEED)
            peer.generate(prompts, [self.unit_steer(0, "all")] * len(prompts), 4)
            return peer
        return None

    def _start_remote(self, python, environment, class_path, *more_args):
        """Returns a `Remote` of a class that is made with the model, the dtype and `more_args`."""
        remote = Remote(python, environment, class_path, self._model, self._args.dtype, *more_args)
        return self.enter_context(closing(remote))

    def _warm_up_peer(self, peer):
        peer.score(self._warm_up_prompts, self.unit_steer(0, "last"))

    def _warm_up_steerline(self, version):
        steer = UnitSteer(unit=None, layer=0, alpha=0.5, positions="last")
        version.sweep(self._warm_up_prompts, 1, [steer.alpha], steer, {})
