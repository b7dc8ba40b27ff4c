"""A judge that Steerline serves, whose probability of answering Yes is the score."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar

from steerline.judging.asking import Reply, Scores, inquiry
from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import Prompt

if TYPE_CHECKING:
    from steerline.async_client import AsyncClient
    from steerline.client import Client

T = TypeVar("T")
_FORM_OF_ANSWER = "Answer Yes or No."
_LEAST_MASS = 0.01  # under which the model would have said something else


@dataclass(frozen=True)
class ServedJudge:
    client: "AsyncClient | Client"
    name: str

    @classmethod
    async def of(cls, client: "AsyncClient | Client") -> Self:
        try:
            with error_context("the judge"):
                info = await _result_of(client.info)
        except RuntimeError as error:  # asyncio's, for a call that belongs to another loop
            raise SteerlineError(
                "an AsyncClient judges only for another on its own event loop; give a blocking client, or its address"
            ) from error
        return cls(client, f"{info.model} ({info.revision[:15]}, {info.dtype})")

    async def trait(self, replies: Sequence[Reply], description: str) -> Scores:
        if not replies:
            return []
        messages = [inquiry(reply, description, _FORM_OF_ANSWER) for reply in replies]
        prompts = [Prompt(messages=[{"role": "user", "content": message}], prefill="Answer:") for message in messages]
        with error_context(f"the judge {self.name}"):
            table = await _result_of(self.client.score, prompts, [" Yes", " No"])
        return [probs[0] if mass >= _LEAST_MASS else None for probs, mass in table.select("probs", "mass").rows()]


async def _result_of(method: Callable[..., T | Awaitable[T]], *arguments: object) -> T:
    """Calls a method of either kind of client. A blocking one waits on a thread."""
    if inspect.iscoroutinefunction(method):
        result: T = await method(*arguments)
        return result
    return await asyncio.to_thread(partial(method, *arguments))  # type: ignore[arg-type]
