"""Workloads with many callers at once."""

import asyncio
import tempfile
import time
from functools import partial

import numpy as np

import steerline as sl
from contests import Round, timed
from workloads import CHOICES, Cell, documents, rating_prompts, story_prompts

CLIENTS, CALLS_EACH, CHECKED = 32, 6, 128
REQUESTS, TOKENS, MONITORS = 16, 64, 8


def concurrent_scores(on, seed):
    """Each call has a prompt and a steer of its own. The peers are one call with as many such items, and hooks."""
    count, done, probs = CLIENTS * CALLS_EACH, Round(), {}
    steered, others = (_steered(on, rating_prompts(count, base + seed)) for base in (400, 500))

    async def caller(client, first):
        for at in range(first, count, CLIENTS):
            probs[at] = (await client.score([steered[at]], CHOICES, vectors=on.vectors))["probs"][0]

    async def callers():
        clients = [sl.AsyncClient(on.client.address) for _ in range(CLIENTS)]
        await asyncio.gather(*(client.info() for client in clients))
        began = time.perf_counter()
        await asyncio.gather(*(caller(client, first) for first, client in enumerate(clients)))
        done.rates["steerline"] = count / (time.perf_counter() - began)
        await asyncio.gather(*(client.close() for client in clients))

    def by_hooks(prompts, hooks):
        batches = (prompts[at : at + CLIENTS] for at in range(0, CHECKED, CLIENTS))
        return np.concatenate([hooks.score_each([p.text for p in b], [_cell(on, p) for p in b]) for b in batches])

    asyncio.run(callers())
    table, seconds = timed(on.client.score, others, CHOICES, vectors=on.vectors)
    done.rates["one call"], done.answers["one call"] = count / seconds, np.stack(table["probs"][:CHECKED])
    done.answers["steerline"] = np.stack([probs[at] for at in range(CHECKED)])
    done.answers["hooks"], seconds = timed(by_hooks, steered, on.hooks)
    done.rates["hooks"] = CHECKED / seconds
    done.truth, done.own_truths["one call"] = partial(by_hooks, steered), partial(by_hooks, others)
    return done


def generation(on, seed):
    """Requests that run one after another each take the same time, so the peer does one.

    In bfloat16 greedy texts part ways, so the answers are the logprobs of the tokens that Steerline wrote.
    """
    monitors = [sl.Monitor("v0", index * on.layers // MONITORS) for index in range(MONITORS)]
    asked = {"vectors": on.vectors, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}

    async def write(prompts, monitors):
        async with sl.AsyncClient(on.client.address) as client:

            async def one(prompt):
                return [token async for token in client.generate(prompt, monitors=monitors, **asked)]

            began = time.perf_counter()
            return await asyncio.gather(*map(one, prompts)), time.perf_counter() - began

    def by_hooks(prompts, texts, hooks):
        each = zip(prompts, texts, strict=True)
        return np.array([hooks.logprobs(p.text, _cell(on, p), [t.token_id for t in tokens]) for p, tokens in each])

    done, turns = Round(), [("steerline", [], 600), ("8 monitors", monitors, 700)]
    for name, watching, base in turns[:: (-1) ** seed]:
        prompts = _steered(on, story_prompts(REQUESTS, base + seed), "all")
        texts, seconds = asyncio.run(write(prompts, watching))
        done.answers[name] = np.array([[token.logprob for token in tokens] for tokens in texts])
        done.rates[name], done.own_truths[name] = done.answers[name].size / seconds, partial(by_hooks, prompts, texts)
    cell = on.cell(on.layers // 2, "all")
    done.rates["hooks"] = TOKENS / timed(on.hooks.generate, story_prompts(1, 800 + seed)[0], cell, TOKENS)[1]
    done.truth = done.own_truths["steerline"]
    done.answers["hooks"] = done.truth(on.hooks)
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


def _cell(on, prompt):
    [steer] = prompt.steers
    row = on.vectors[steer.vector][steer.layers[0]]
    return Cell(row / np.linalg.norm(row), steer.layers[0], steer.alpha, steer.positions)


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
