"""The load that `steerline bench` puts on a server."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

from steerline.async_client import AsyncClient
from steerline.records import Info
from steerline_data.errors import SteerlineError
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

_VECTOR = "steerline-bench"
_TOKEN_IDS = range(10, 256)  # which every vocabulary has
_LARGEST_ALPHA = 0.2


@dataclass(frozen=True, kw_only=True)
class Load:
    call: str  # score, capture or generate
    concurrency: int  # callers that each wait for a reply; not used with a `rate`
    rate: float | None  # calls a second, at random times
    seconds: float  # for which calls are started
    prompt_tokens: int
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class LoadFigures:
    """What a load test measured, on the calls that succeeded. `p50`, `p95` and `p99` are latencies in seconds."""

    model: str
    engine: str
    dtype: str
    device: str
    calls: int
    seconds: float
    calls_per_second: float
    tokens_per_second: float
    p50: float
    p95: float
    p99: float
    errors: dict[str, int]  # how many calls failed with each message


async def measure(address: str, load: Load) -> LoadFigures:
    # Without retries, so that refusals show as such.
    async with AsyncClient(address, retry_seconds=0) as client:
        info = await client.info()
        test = _LoadTest(client, info, load)
        await test.call()  # uploads the vectors, warms the server, and shows a mistake at once
        seconds = await test.run()
    if not test.latencies:
        [(commonest, _)] = test.errors.most_common(1)
        raise SteerlineError(f"every call failed: {commonest}")
    calls = len(test.latencies)
    tokens_per_call = load.max_tokens if load.call == "generate" else load.prompt_tokens
    p50, p95, p99 = np.percentile(test.latencies, [50, 95, 99]).tolist()
    return LoadFigures(
        model=info.model,
        engine=info.engine,
        dtype=info.dtype,
        device=info.device,
        calls=calls,
        seconds=seconds,
        calls_per_second=calls / seconds,
        tokens_per_second=calls * tokens_per_call / seconds,
        p50=p50,
        p95=p95,
        p99=p99,
        errors=dict(test.errors),
    )


class _LoadTest:
    """Makes a load's calls, and keeps their latencies and errors."""

    def __init__(self, client: AsyncClient, info: Info, load: Load) -> None:
        self.latencies: list[float] = []
        self.errors: Counter[str] = Counter()
        self._client = client
        self._load = load
        self._layers = info.layers
        self._rng = np.random.default_rng()  # unseeded, so that no run meets its prompts in a cache
        self._vectors = Vectors({_VECTOR: self._rng.normal(size=(info.layers, info.hidden))})

    async def run(self) -> float:
        """Starts calls for the load's time, and returns the seconds until the last of them had ended."""
        began = time.monotonic()
        deadline = began + self._load.seconds
        async with asyncio.TaskGroup() as calls:
            if self._load.rate:
                due = began
                while due < deadline:
                    calls.create_task(self._timed_call(due))
                    due += self._rng.exponential(1 / self._load.rate)
                    await asyncio.sleep(min(due, deadline) - time.monotonic())
            else:
                for _ in range(self._load.concurrency):
                    calls.create_task(self._call_until(deadline))
        return time.monotonic() - began

    async def call(self) -> None:
        """Makes one call, with a new random prompt and a steer of its own."""
        prompt = self._rng.integers(_TOKEN_IDS.start, _TOKEN_IDS.stop, self._load.prompt_tokens).tolist()
        layer = int(self._rng.integers(self._layers))
        steers = [Steer(_VECTOR, [layer], alpha=self._rng.uniform(0, _LARGEST_ALPHA), scale="relative")]
        if self._load.call == "score":
            await self._client.score([prompt], ["A", "B"], steers=steers, vectors=self._vectors)
        elif self._load.call == "capture":
            await self._client.capture([prompt], steers=steers, vectors=self._vectors)
        else:
            tokens = self._client.generate(
                prompt, max_tokens=self._load.max_tokens, ignore_eos=True, steers=steers, vectors=self._vectors
            )
            async for _ in tokens:
                pass

    async def _call_until(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            await self._timed_call(time.monotonic())

    async def _timed_call(self, due: float) -> None:
        """Times a call from when it was due, so that a backlog in this process is not hidden."""
        try:
            await self.call()
        except SteerlineError as error:
            self.errors[str(error)] += 1
        else:
            self.latencies.append(time.monotonic() - due)
