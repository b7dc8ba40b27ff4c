"""Workloads with many callers at once."""

import asyncio
import tempfile
import time

import numpy as np

import steerline as sl
from contests import Round, timed
from workloads import CHOICES, documents, rating_prompts, story_prompts

CLIENTS, CALLS_EACH = 32, 6
REQUESTS, TOKENS, MONITORS = 16, 64, 8


def concurrent_scores(on, seed):
    """Each call has a prompt and a steer of its own. The peer is one call with as many such items."""
    count, done = CLIENTS * CALLS_EACH, Round()
    steered, others = (_steered(on, rating_prompts(count, base + seed)) for base in (400, 500))

    async def caller(client, prompts):
        for prompt in prompts:
            await client.score([prompt], CHOICES, vectors=on.vectors)

    async def callers():
        clients = [sl.AsyncClient(on.client.address) for _ in range(CLIENTS)]
        await asyncio.gather(*(client.info() for client in clients))
        began = time.perf_counter()
        await asyncio.gather(*(caller(client, steered[at::CLIENTS]) for at, client in enumerate(clients)))
        done.rates["steerline"] = count / (time.perf_counter() - began)
        await asyncio.gather(*(client.close() for client in clients))

    asyncio.run(callers())
    done.rates["one call"] = count / timed(on.client.score, others, CHOICES, vectors=on.vectors)[1]
    return done


def generation(on, seed):
    """Requests that run one after another each take the same time, so the peer does one."""
    monitors = [sl.Monitor("v0", index * on.layers // MONITORS) for index in range(MONITORS)]
    asked = {"vectors": on.vectors, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}

    async def rate(prompts, monitors):
        async with sl.AsyncClient(on.client.address) as client:

            async def one(prompt):
                return len([token async for token in client.generate(prompt, monitors=monitors, **asked)])

            began = time.perf_counter()
            return sum(await asyncio.gather(*map(one, prompts))) / (time.perf_counter() - began)

    done, turns = Round(), [("steerline", [], 600), ("8 monitors", monitors, 700)]
    for name, watching, base in turns[:: (-1) ** seed]:
        done.rates[name] = asyncio.run(rate(_steered(on, story_prompts(REQUESTS, base + seed), "all"), watching))
    cell = on.cell(on.layers // 2, "all")
    done.rates["hooks"] = TOKENS / timed(on.hooks.generate, story_prompts(1, 800 + seed)[0], cell, TOKENS)[1]
    return done


def small_calls_during_a_dump(on):
    """Seconds for each of the one-prompt scores that arrive, at random times, while a dump runs."""

    async def measure(out):
        async with sl.AsyncClient(on.client.address) as client:
            dump = asyncio.create_task(
                client.dump(documents(160 * on.scale, 900), out, layers=[on.layers - 1], positions="all")
            )
            rng, seconds = np.random.default_rng(0), []
            for prompt in _steered(on, rating_prompts(1000, 901)):
                await asyncio.sleep(rng.exponential(0.4))
                if dump.done():
                    break
                began = time.perf_counter()
                await client.score([prompt], CHOICES, vectors=on.vectors)
                seconds.append(time.perf_counter() - began)
            await dump
            return seconds

    with tempfile.TemporaryDirectory() as out:
        seconds = asyncio.run(measure(out))
    return {"calls": len(seconds), **{f"p{share}": float(np.percentile(seconds, share)) for share in (50, 95)}}


def _steered(on, texts, positions="last"):
    names = list(on.vectors)
    return [
        sl.Prompt(
            text,
            steers=[
                sl.Steer(
                    names[at % len(names)],
                    [at % on.layers],
                    alpha=0.1 + at / 1e4,
                    scale="relative",
                    positions=positions,
                )
            ],
        )
        for at, text in enumerate(texts)
    ]
