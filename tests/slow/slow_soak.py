"""Ten minutes of 64 mixed clients, against a queue that is too short for them."""

import asyncio
import random
import subprocess
import time
from collections import Counter
from contextlib import aclosing, suppress

import numpy as np
import psutil

import steerline as sl
from support.reference import assert_scores_equal, assert_states_equal
from support.serving import metric, serve, until

SECONDS, CLIENTS, CHOICES = 600, 64, [" Yes", " No", " the dog"]


def test_no_answer_is_wrong_and_memory_stays_flat(tiny_model, reference, vectors):
    texts = [f"the cat sat {number} times" + " on the mat" * number for number in range(12)]
    steers = [sl.Steer("a", [layer], alpha=alpha) for layer in range(4) for alpha in (-1.0, 1.0)]
    cases = [(text, steer) for text in texts for steer in steers]
    logprobs = {case: reference.logprobs(case[0], CHOICES, [case[1]], vectors) for case in cases}
    states = {case: reference.states(case[0], [case[1]], vectors)[:, -1] for case in cases}
    done, resident = Counter(), []

    async def score(client, text, steer, rng):
        # A set of its own, so that the server keeps having to forget some.
        own = vectors | sl.Vectors({"unused": np.full((4, 64), rng.random() + 1)})
        table = await client.score([text], CHOICES, steers=[steer], vectors=own)
        assert_scores_equal(table.row(0, named=True), logprobs[text, steer])

    async def sweep(client, text, steer, rng):
        table = await client.sweep([text], CHOICES, vectors, alphas=[-1, 1])
        [row] = table.filter(vector="a", layer=steer.layers[0], alpha=steer.alpha).to_dicts()
        assert_scores_equal(row, logprobs[text, steer])

    async def capture(client, text, steer, rng):
        found = await client.capture(texts * 8, steers=[steer], vectors=vectors)
        assert_states_equal(found.to_numpy(), np.array([states[one, steer] for one in texts * 8]))

    async def generate(client, text, steer, rng):
        asked = {"max_tokens": 500, "monitors": [sl.Monitor("b", 3)], "steers": [steer], "vectors": vectors}
        async with aclosing(client.generate(text, **asked)) as tokens:  # and leaves after the first
            expected = states[text, steer][3] @ vectors["b"][3] / np.linalg.norm(vectors["b"][3])
            assert abs((await anext(tokens)).readings[0] - expected) < 1e-4 * np.linalg.norm(states[text, steer][3])

    async def give_up(client, text, steer, rng):
        with suppress(TimeoutError):
            await asyncio.wait_for(client.capture(texts * 40), rng.uniform(0, 0.5))

    async def overflow(client, text, steer, rng):
        with suppress(sl.SteerlineError):
            await client.score([text], CHOICES, steers=[sl.Steer("a", [0], alpha=3e38)], vectors=vectors)
            raise AssertionError("an overflow was answered")

    async def one_client(address, seed, end):
        rng = random.Random(seed)
        async with sl.AsyncClient(address) as client:
            while time.monotonic() < end:
                [call] = rng.choices([score, sweep, capture, generate, give_up, overflow], [20, 3, 1, 3, 1, 1])
                await call(client, *rng.choice(cases), rng)
                done[call.__name__] += 1

    async def main(server):
        end = time.monotonic() + SECONDS
        clients = asyncio.gather(*(one_client(server.address, seed, end) for seed in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=1))[0]:
            resident.append(psutil.Process(server.pid).memory_info().rss)
        await clients

    flags = ["--metrics-port", 0, "--limit", "queued_calls=16", "--limit", "vector_bytes=1000000"]
    with serve(tiny_model(), *flags, stderr=subprocess.DEVNULL) as server:
        asyncio.run(main(server))
        until(lambda: metric(server, "active_calls") == metric(server, "queued_tokens") == 0)
        refused = metric(server, "requests_total", outcome="RESOURCE_EXHAUSTED")
        assert refused and not metric(server, "requests_total", outcome="INTERNAL")
    quarters = [float(np.median(part)) / 1e6 for part in np.array_split(resident, 4)]
    print(f"calls {dict(done)}, refused {refused:.0f}, median MB by quarter {np.round(quarters)}")
    assert len(done) == 6
    assert quarters[3] < quarters[1] + 50
