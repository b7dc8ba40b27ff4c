"""The host's time for one step of many long generations, on the code that a GPU gets, with the near-empty model.

Each contender is a `Remote` with an engine and a scheduler of its own, on one thread and without our CPU kernels.
Attention's own work, which is to read the keys and to multiply, is the device's. So it is left out of every contender,
and the tokens mean nothing. All that prepares for it counts, and so does the rest of each layer.
"""

import argparse
import asyncio
import dataclasses
import gc
import importlib
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

import steerline as sl
from inputs import VECTORS, directions
from random_model import random_model
from remote import Remote, importing_from
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.torch.engine import TorchEngine
from steerline_server.engines.torch.kernels import onednn
from steerline_server.limits import Limits
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.scheduler import Scheduler

STREAMS = 256
PROMPT_TOKENS = 2000
_NEW_TOKENS = 26
_TIMED = slice(2, 14)  # among the last stream's steps. All the others have begun by then, and none has ended.
_BATCH_TOKENS = 1 << 19  # so that the prompts take only a few steps
_POOL_BYTES = 2 << 30
_GC_THRESHOLD = 20_000
_AS_ON_A_GPU = {"CC": "no-compiler", "OMP_NUM_THREADS": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, required=True, help="a folder with the last release's source")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where the model is written")
    args = parser.parse_args()
    model = random_model("near-empty", args.out)
    environments = {"release": importing_from(args.release), "triton": {}, "tiles": {}}
    seconds = {}
    for name, environment in environments.items():
        with closing(Remote(sys.executable, environment | _AS_ON_A_GPU, "gpu_step.Steps", model, name)) as steps:
            seconds[name] = steps.median_seconds()
        print(f"{name:10}{1000 * seconds[name]:8.1f} ms a step, {seconds[name] / seconds['release']:.3f}x the release")


class Steps:
    def __init__(self, model, contender):
        onednn.supports = lambda *_: False
        self._is_release = contender == "release"
        self._engine = TorchEngine(find_checkpoint(model), "float32", "cpu", kv_cache_bytes=_POOL_BYTES)
        self._leave_out_attention(contender)
        gc.set_threshold(_GC_THRESHOLD)  # as a server does once it has loaded
        gc.freeze()

    def median_seconds(self):
        generations = self._generations()

        async def times_of_tokens(scheduler, generation):
            return [time.perf_counter() async for _ in scheduler.generate(generation, Usage())]

        async def run_all():
            with closing(Scheduler(self._engine, Limits(), _BATCH_TOKENS)) as scheduler:
                return await asyncio.gather(*(times_of_tokens(scheduler, one) for one in generations))

        times = asyncio.run(run_all())
        timed = times[-1][_TIMED]
        assert all(one[0] < timed[0] and timed[-1] < one[-1] for one in times), "not all streams were under way"
        return float(np.median(np.diff(timed)))

    def _generations(self):
        """Returns unrelated prompts, each with a steer of its own, and drawn with a temperature and a seed."""
        info = self._engine.info
        make_case = self._part("make_case", "edits.from_steers", in_release="edits")
        resolver = self._part("VectorResolver", "edits.vector_resolver", in_release="vector_resolver")
        generation = self._part("Generation", "generation", in_release="items")
        sample = self._part("Sample", "generation", in_release="items")
        vectors = resolver(info, [sl.Vectors(directions(info.layers, info.hidden, VECTORS))])
        rng = np.random.default_rng(0)
        generations = []
        for number in range(STREAMS):
            prompt = tuple(rng.integers(info.vocabulary, size=PROMPT_TOKENS).tolist())
            steer = sl.Steer(f"v{number % VECTORS}", [info.layers // 2], alpha=0.1 + number / 1000)
            case = make_case([steer], vectors, 1)
            generations.append(generation(prompt, case, sample(temperature=1.0, seed=number), _NEW_TOKENS))
        return generations

    def _leave_out_attention(self, contender):
        tiles = self._part("TiledAttention", "torch.attention.tiled", in_release="torch.tiled_attention")
        tiles.attend = _no_attention
        if contender == "triton":
            triton = self._part("TritonAttention", "torch.attention.in_triton")(groups=2, device=torch.device("cpu"))
            tiles.lay_out = lambda _, *args, **named: triton.lay_out(*args, **named)
        if contender == "release":  # which copies the keys for attention before each layer
            lay_out = tiles.lay_out
            tiles.lay_out = lambda *args: dataclasses.replace(lay_out(*args), gathered=None)

    def _part(self, name, module, in_release=None):
        module = in_release if self._is_release else module
        return getattr(importlib.import_module(f"steerline_server.engines.{module}"), name)


def _no_attention(backend, q, k, v, context, scoring):
    context.buffer.zero_()
    return torch.zeros_like(q)


if __name__ == "__main__":
    main()
