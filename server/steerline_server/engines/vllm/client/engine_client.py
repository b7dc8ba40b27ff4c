"""Our line to vLLM: its async engine on an event loop of its own, and the way back from its workers."""

import asyncio
import atexit
import itertools
import os
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM

from steerline_data.errors import SteerlineError
from steerline_server.engines.vllm.options import KEY
from steerline_server.engines.vllm.payloads import Instructions, WorkerReport
from vllm import SamplingParams

T = TypeVar("T")
# The service itself makes the text and decides where to stop.
_FIXED_SAMPLING = {"detokenize": False, "ignore_eos": True, "skip_clone": True}


class EngineClient:
    """Sends requests to vLLM, and fetches what its workers read for them.

    vLLM returns only the last pipeline stage's output, so each worker's reports wait there until they are fetched.
    """

    def __init__(self, config: VllmConfig) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._llm = self.submit(_start(config)).result()
        self._watching = self.submit(self._end_with_engine())
        atexit.register(self.close)
        self._ticket_numbers = itertools.count(1)
        self._inboxes: dict[int, list[WorkerReport]] = {}
        self._fetching = asyncio.Lock()
        self._next_fetch: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._watching.cancel()
        self._llm.shutdown()

    def submit(self, work: Coroutine[object, None, T]) -> "Future[T]":
        """Runs `work` on vLLM's loop, from any thread. The methods below are for `work` to use."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    @asynccontextmanager
    async def tickets(self, inboxes: Sequence[list[WorkerReport]]) -> AsyncIterator[list[int]]:
        """Yields a new ticket for each list, to which `fetch` adds. Their requests must end inside the block."""
        tickets = [next(self._ticket_numbers) for _ in inboxes]
        self._inboxes.update(zip(tickets, inboxes, strict=True))
        try:
            yield tickets
        except BaseException:
            if not self._llm.errored:
                await self.fetch()  # or the workers would keep what they read for the aborted requests
            raise
        finally:
            for ticket in tickets:
                del self._inboxes[ticket]

    def request(
        self, ids: Sequence[int], instructions: Instructions, **sampling: object
    ) -> AsyncGenerator[RequestOutput]:
        """Returns the stream of a new request's outputs. Cancelling or closing it aborts the request."""
        try:
            params = SamplingParams(**sampling, **_FIXED_SAMPLING, extra_args={KEY: instructions})
        except VLLMValidationError as error:
            raise SteerlineError(f"on the vllm engine, {error}") from None
        outputs: AsyncGenerator[RequestOutput] = self._llm.generate(
            tokens_input(list(ids)), params, str(instructions.ticket)
        )
        return outputs

    async def fetch(self) -> None:
        """Brings everything that was read before this call. Callers that wait together share one round trip."""
        if self._next_fetch is None:
            self._next_fetch = asyncio.create_task(self._fetch())
        await asyncio.shield(self._next_fetch)

    async def ask_workers(self, method: str, *packed: bytes) -> list[bytes]:
        """Calls a method of `WorkerMixin` on every worker, between two steps. Returns the replies that are not None."""
        replies = await self._llm.collective_rpc(method, args=packed)
        return [reply for reply in replies if reply is not None]

    async def _fetch(self) -> None:
        async with self._fetching:
            self._next_fetch = None
            for packed in await self.ask_workers("take_steerline_reports"):
                for report in msgspec.msgpack.decode(packed, type=list[WorkerReport]):
                    if report.ticket in self._inboxes:  # otherwise its caller has gone
                        self._inboxes[report.ticket].append(report)

    async def _end_with_engine(self) -> None:
        """Ends the server once vLLM has stopped. It cannot be restarted, and our health checks would still pass."""
        while not self._llm.errored:
            await asyncio.sleep(1)
        print("Error: vLLM's engine has stopped, and its log above says why", file=sys.stderr, flush=True)
        self._llm.shutdown()
        os._exit(1)


async def _start(config: VllmConfig) -> AsyncLLM:
    try:
        return AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    except RuntimeError as error:
        raise SteerlineError(f"vLLM did not start, and its log above says why ({error})") from None
