"""The load that `steerline bench` puts on a server."""

import asyncio
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

import steerline as sl


@dataclass(frozen=True)
class Load:
    call: str
    concurrency: int
    rate: float | None
    seconds: float
    prompt_tokens: int
    max_tokens: int


async def measure(address: str, load: Load) -> dict[str, Any]:
    warnings.simplefilter("ignore", sl.LowMassWarning)
    rng = np.random.default_rng()  # unseeded, so that no run meets its prompts in a cache
    latencies: list[float] = []
    errors: Counter[str] = Counter()
    # Without retries, so that refusals show as such.
    async with sl.AsyncClient(address, retry_seconds=0) as client:
        info = await client.info()
        vectors = sl.Vectors({"steerline-bench": rng.normal(size=(info.layers, info.hidden))})

        async def call() -> None:
            prompt = rng.integers(10, 256, load.prompt_tokens).tolist()  # ids that every vocabulary has
            layer = int(rng.integers(info.layers))
            steer = sl.Steer(next(iter(vectors)), [layer], alpha=rng.random() / 5, scale="relative")
            steered: dict[str, Any] = {"steers": [steer], "vectors": vectors}
            if load.call == "score":
                await client.score([prompt], ["A", "B"], **steered)
            elif load.call == "capture":
                await client.capture([prompt], **steered)
            else:
                async for _ in client.generate(prompt, max_tokens=load.max_tokens, ignore_eos=True, **steered):
                    pass

        async def timed(due: float) -> None:
            """From when the call was due, so that a backlog of ours is not hidden."""
            try:
                await call()
                latencies.append(time.monotonic() - due)
            except sl.SteerlineError as error:
                errors[str(error)] += 1

        async def caller() -> None:
            while time.monotonic() < began + load.seconds:
                await timed(time.monotonic())

        await call()  # uploads the vectors, warms the server, and shows a mistake at once
        began = due = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for _ in range(0 if load.rate else load.concurrency):
                group.create_task(caller())
            while load.rate and due < began + load.seconds:
                group.create_task(timed(due))
                due += rng.exponential(1 / load.rate)
                await asyncio.sleep(min(due, began + load.seconds) - time.monotonic())
        seconds = time.monotonic() - began
    if not latencies:
        raise sl.SteerlineError(f"every call failed: {errors.most_common(1)[0][0]}")
    tokens = load.max_tokens if load.call == "generate" else load.prompt_tokens
    return {
        **{name: getattr(info, name) for name in ("model", "engine", "dtype", "device")},
        "calls": len(latencies),
        "seconds": seconds,
        "calls_per_second": len(latencies) / seconds,
        "tokens_per_second": len(latencies) * tokens / seconds,
        **{f"p{share}": float(np.percentile(latencies, share)) for share in (50, 95, 99)},
        "errors": dict(errors),
    }
