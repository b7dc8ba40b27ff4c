"""The judges that a caller can choose."""

import asyncio
import hashlib
import inspect
import numbers
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Union

from steerline.judging.asking import Judge, Reply, Scores
from steerline.judging.default import DefaultJudge
from steerline.judging.openai_style import OpenAiStyleJudge
from steerline.judging.served import ServedJudge
from steerline.runner.runner import Runner
from steerline_data.errors import SteerlineError
from steerline_data.validation import unwrapped

if TYPE_CHECKING:
    from steerline.async_client import AsyncClient
    from steerline.client import Client

JudgeFunction = Callable[[str, str], float | Awaitable[float]]
JudgeLike = Union[JudgeFunction, "Client", "AsyncClient", str, None]
_MODEL_AT_ADDRESS = re.compile(r"(?P<model>(?!https?://).+?)@(?P<address>https?://.*)")
_STEERLINE_ADDRESS = re.compile(r"(tls://)?([\w.-]+|\[[\da-fA-F:]+\]):\d+")
_SOURCE_DIGITS = 8


@asynccontextmanager
async def open_judge(runner: Runner, given: JudgeLike) -> AsyncIterator[Judge]:
    """Gives the judge that the caller chose, or else the default one of the runner's server."""
    from steerline.async_client import AsyncClient  # these two import this module
    from steerline.client import Client

    if given is None:
        yield await DefaultJudge.of(runner)
    elif isinstance(given, AsyncClient | Client):
        yield await ServedJudge.of(given)
    elif callable(given):
        yield FunctionJudge(given)
    elif isinstance(given, str) and (named := _MODEL_AT_ADDRESS.fullmatch(given)):
        yield OpenAiStyleJudge(named["model"], named["address"])
    else:
        check_judge(given)
        async with AsyncClient(given) as client:
            yield await ServedJudge.of(client)


def check_judge(address: str) -> None:
    """Refuses what is neither form of a judge's address. It is not shown, as it may hold a key."""
    if not isinstance(address, str) or not (
        _MODEL_AT_ADDRESS.fullmatch(address) or _STEERLINE_ADDRESS.fullmatch(address)
    ):
        raise SteerlineError(
            "a judge is MODEL@URL for an OpenAI-style server, as in llama3@http://localhost:8000/v1; HOST:PORT for a "
            "Steerline server; or, in Python, a client or a function of a question and a reply"
        )


class FunctionJudge:
    """The caller's function. It runs on a thread, so that it may block, or call a client itself."""

    def __init__(self, function: JudgeFunction) -> None:
        self._function = function
        self.name = _name_of(function)
        try:
            with suppress(ValueError):  # some built-in functions have no signature
                inspect.signature(function).bind("question", "reply")
        except TypeError:
            raise SteerlineError(f"the judge {self.name} must take two arguments: a question and a reply") from None

    async def trait(self, replies: Sequence[Reply], description: str) -> Scores:
        scores = []
        for reply in replies:
            returned = await asyncio.to_thread(self._function, reply.question, reply.text)
            score = unwrapped(await returned if inspect.isawaitable(returned) else returned)
            if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
                raise SteerlineError(
                    f"the judge {self.name} must return a number from 0 to 1; it gave {score!r:.60} "
                    f"for the reply {reply.text!r:.60}"
                )
            scores.append(float(score))
        return scores


def _name_of(function: JudgeFunction) -> str:
    """Returns the function's name and, where its source can be read, a hash that changes when that is edited."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return f"function {name}"
    return f"function {name} ({hashlib.sha256(source.encode()).hexdigest()[:_SOURCE_DIGITS]})"
