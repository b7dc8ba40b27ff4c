"""Ten minutes of 64 mixed clients, against a queue that is too short for them."""

import asyncio
import random
import subprocess
import time
from collections import Counter
from contextlib import aclosing, suppress

import numpy as np
import psutil
import pytest

import steerline as sl
from support.reference import assert_scores_equal, assert_states_equal, projection
from support.serving import metric, serve, until

SECONDS = 600
CLIENTS = 64
CHOICES = [" Yes", " No", " the dog"]
TEXTS = [f"the cat sat {number} times" + " on the mat" * number for number in range(12)]
STEERS = [sl.Steer("a", [layer], alpha=alpha) for layer in range(4) for alpha in (-1.0, 1.0)]
TEXTS_AND_STEERS = [(text, steer) for text in TEXTS for steer in STEERS]
# How often a client makes each of the `CheckedCalls`.
WEIGHTS = {"score": 20, "sweep": 3, "capture": 1, "generate": 3, "give_up": 1, "overflow": 1}


class CheckedCalls:
    """The calls that a client makes. Each compares its answer with the reference's, which are computed beforehand."""

    def __init__(self, reference, vectors):
        self.vectors = vectors
        self.logprobs = {}
        self.last_states = {}  # each [layers, hidden]
        for text, steer in TEXTS_AND_STEERS:
            self.logprobs[text, steer] = reference.logprobs(text, CHOICES, [steer], vectors)
            self.last_states[text, steer] = reference.states(text, [steer], vectors)[:, -1]

    async def score(self, client, text, steer, rng):
        # A set of its own, so that the server keeps having to forget some.
        new_set = self.vectors | sl.Vectors({"unused": np.full((4, 64), rng.random() + 1)})
        table = await client.score([text], CHOICES, steers=[steer], vectors=new_set)
        assert_scores_equal(table.row(0, named=True), self.logprobs[text, steer])

    async def sweep(self, client, text, steer, rng):
        table = await client.sweep([text], CHOICES, self.vectors, alphas=[-1, 1])
        [row] = table.filter(vector="a", layer=steer.layers[0], alpha=steer.alpha).to_dicts()
        assert_scores_equal(row, self.logprobs[text, steer])

    async def capture(self, client, text, steer, rng):
        prompts = TEXTS * 8
        captured = await client.capture(prompts, steers=[steer], vectors=self.vectors)
        assert_states_equal(captured.to_numpy(), np.array([self.last_states[prompt, steer] for prompt in prompts]))

    async def generate(self, client, text, steer, rng):
        """Leaves after the first token of a long generation."""
        monitors = [sl.Monitor("b", 3)]
        generation = client.generate(text, max_tokens=500, monitors=monitors, steers=[steer], vectors=self.vectors)
        async with aclosing(generation) as tokens:
            first_token = await anext(tokens)
        state = self.last_states[text, steer][3]
        expected = projection(state, self.vectors["b"][3])
        assert abs(first_token.readings[0] - expected) < 1e-4 * np.linalg.norm(state)

    async def give_up(self, client, text, steer, rng):
        with suppress(TimeoutError):
            await asyncio.wait_for(client.capture(TEXTS * 40), rng.uniform(0, 0.5))

    async def overflow(self, client, text, steer, rng):
        with pytest.raises(sl.SteerlineError):
            await client.score([text], CHOICES, steers=[sl.Steer("a", [0], alpha=3e38)], vectors=self.vectors)


def test_no_answer_is_wrong_and_memory_stays_flat(tiny_model, reference, vectors):
    calls = CheckedCalls(reference, vectors)
    done = Counter()
    resident_bytes = []  # the server's, once a second

    async def one_client(address, seed, end):
        rng = random.Random(seed)
        async with sl.AsyncClient(address) as client:
            while time.monotonic() < end:
                [name] = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
                text, steer = rng.choice(TEXTS_AND_STEERS)
                await getattr(calls, name)(client, text, steer, rng)
                done[name] += 1

    async def main(server):
        end = time.monotonic() + SECONDS
        clients = asyncio.gather(*(one_client(server.address, seed, end) for seed in range(CLIENTS)))
        while not clients.done():
            resident_bytes.append(psutil.Process(server.pid).memory_info().rss)
            await asyncio.wait([clients], timeout=1)
        await clients

    flags = ["--metrics-port", 0, "--limit", "queued_calls=16", "--limit", "vector_bytes=1000000"]
    with serve(tiny_model(), *flags, stderr=subprocess.DEVNULL) as server:
        asyncio.run(main(server))
        until(lambda: metric(server, "active_calls") == metric(server, "queued_tokens") == 0)
        refused = metric(server, "requests_total", outcome="RESOURCE_EXHAUSTED")
        assert refused > 0
        assert metric(server, "requests_total", outcome="INTERNAL") == 0
    megabytes = [float(np.median(quarter)) / 1e6 for quarter in np.array_split(resident_bytes, 4)]
    print(f"calls {dict(done)}, refused {refused:.0f}, median MB by quarter {np.round(megabytes)}")
    assert done.keys() == WEIGHTS.keys()
    _, second_quarter, _, last_quarter = megabytes
    assert last_quarter < second_quarter + 50
