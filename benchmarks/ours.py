"""Steerline's side of the workloads, through the public SDK alone, so that the last release can run them too.

The release runs this as a `Remote`, so no class of Steerline's may pass in or out: a steer is a dict of the
arguments of `sl.Steer`. A method that runs a workload returns its answers as a `Timed`.
"""

import asyncio
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
import psutil

import steerline as sl
from inputs import CHOICES, VECTORS, directions, documents, rating_prompts
from timing import Timed, timed

CLIENTS = 32
_GREEDY = {"temperature": 0}
_MEAN_SECONDS_BETWEEN_CALLS = 0.4  # of the small calls during a dump


class WrittenTokens(NamedTuple):
    """What one generation wrote."""

    ids: list[int]
    logprobs: list[float]


class Ours:
    def __init__(self, model, dtype, device):
        warnings.simplefilter("ignore", sl.LowMassWarning)  # as run.py does in its own process
        self.use(sl.launch(model, dtype=dtype, device=device))

    def server_pid(self):
        [server] = psutil.Process().children()
        return server.pid

    def use(self, client):
        info = client.info()
        self.client = client
        self.layers = info.layers
        self.vectors = sl.Vectors(directions(info.layers, info.hidden, VECTORS))

    def close(self):
        self.client.close()

    def sweep(self, prompts, vector_count, alphas, checked_steer, options):
        """Sweeps all layers into a folder. Answers with the probs [prompts, choices] under one steer of v0."""
        names = list(self.vectors)[:vector_count]
        vectors = sl.Vectors({name: self.vectors[name] for name in names})
        keywords = {"alphas": alphas, "scale": "relative", "positions": checked_steer.positions, **options}
        with tempfile.TemporaryDirectory() as out:
            results, seconds = timed(self.client.dump_sweep, prompts, CHOICES, vectors, out, **keywords)
            table = results.scan().collect()
        checked = table.filter(vector="v0", layer=checked_steer.layer, alpha=checked_steer.alpha)
        return Timed(np.stack(checked["probs"]), seconds)

    def dump(self, prompts, layers, positions, checked):
        """Dumps states into a folder. Answers with the slice `checked` of them, as [tokens, layers, hidden]."""
        with tempfile.TemporaryDirectory() as out:
            results, seconds = timed(self.client.dump, prompts, out, layers=layers, positions=positions)
            first_rows = results.scan().head(checked.stop * len(layers)).collect()  # the whole may take many GB
        states = first_rows["activation"].to_numpy().reshape(checked.stop, len(layers), -1)
        return Timed(states[checked], seconds)

    def patch(self, prompts, sources, site, axis):
        """Patches a grid of layers by `axis`. Answers with the table of the patched runs."""
        table, seconds = timed(self.client.patch, prompts, sources, CHOICES[:2], site=site, by=["layer", axis])
        return Timed(table.filter(run="patched"), seconds)

    def score(self, texts, steers):
        """Scores each text under its own steer, in one call. Answers with the probs [texts, choices]."""
        table, seconds = timed(self.client.score, _steered_prompts(texts, steers), CHOICES, vectors=self.vectors)
        return Timed(np.stack(table["probs"]), seconds)

    def score_from_many_clients(self, texts, steers):
        """Does as `score`, in one call for each text, which many clients make at once."""
        prompts = _steered_prompts(texts, steers)
        probs = [None] * len(prompts)

        async def score_a_share(client, first):
            for index in range(first, len(prompts), CLIENTS):
                table = await client.score([prompts[index]], CHOICES, vectors=self.vectors)
                probs[index] = table["probs"][0]

        async def score_all():
            clients = [self._connect() for _ in range(CLIENTS)]
            await asyncio.gather(*(client.info() for client in clients))  # so that connecting is not timed
            began = time.perf_counter()
            await asyncio.gather(*(score_a_share(client, first) for first, client in enumerate(clients)))
            seconds = time.perf_counter() - began
            await asyncio.gather(*(client.close() for client in clients))
            return Timed(np.stack(probs), seconds)

        return asyncio.run(score_all())

    def generate(self, texts, steers, new_tokens, monitored_layers=(), sampling=_GREEDY):
        """Continues all texts at once, each under its own steer or None. Answers with the `WrittenTokens` of each."""
        options = {
            "vectors": self.vectors,
            "monitors": [sl.Monitor("v0", layer) for layer in monitored_layers],
            "max_tokens": new_tokens,
            **sampling,
            "ignore_eos": True,
            "logprobs": 0,
        }

        async def read_stream(client, prompt):
            return [token async for token in client.generate(prompt, **options)]

        async def generate_all():
            async with self._connect() as client:
                began = time.perf_counter()
                prompts = _steered_prompts(texts, steers)
                streams = await asyncio.gather(*(read_stream(client, prompt) for prompt in prompts))
                seconds = time.perf_counter() - began
            return Timed([_written_tokens(tokens) for tokens in streams], seconds)

        return asyncio.run(generate_all())

    def complete(self, texts, steers, new_tokens):
        """Does as `generate`, into one table. Answers with that."""
        options = {"vectors": self.vectors, "max_tokens": new_tokens, "ignore_eos": True, **_GREEDY}
        return timed(self.client.complete, _steered_prompts(texts, steers), **options)

    def small_calls_during_a_dump(self, seed, document_count):
        """Returns the seconds of each one-prompt score that arrives, at a random time, while a dump runs."""

        async def measure(out):
            async with self._connect() as client:
                texts = documents(document_count, seed)
                dump = asyncio.create_task(client.dump(texts, out, layers=[self.layers - 1], positions="all"))
                rng = np.random.default_rng(seed)
                seconds = []
                while True:
                    await asyncio.sleep(rng.exponential(_MEAN_SECONDS_BETWEEN_CALLS))
                    if dump.done():
                        break
                    call = len(seconds)
                    steer = sl.Steer("v0", [call % self.layers], alpha=0.1, scale="relative", positions="last")
                    began = time.perf_counter()
                    prompts = rating_prompts(1, 1000 * seed + call)
                    await client.score(prompts, CHOICES, steers=[steer], vectors=self.vectors)
                    seconds.append(time.perf_counter() - began)
                await dump
                return seconds

        with tempfile.TemporaryDirectory() as out:
            return asyncio.run(measure(out))

    def _connect(self):
        token = getattr(self.client, "token", None)  # only a launched server has one
        return sl.AsyncClient(self.client.address, token=token)


def _steered_prompts(texts, steers):
    prompts = []
    for text, steer in zip(texts, steers, strict=True):
        own_steers = [sl.Steer(**steer)] if steer else []
        prompts.append(sl.Prompt(text, steers=own_steers))
    return prompts


def _written_tokens(tokens):
    return WrittenTokens(ids=[token.token_id for token in tokens], logprobs=[token.logprob for token in tokens])
