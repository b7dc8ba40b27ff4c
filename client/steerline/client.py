"""The blocking client. It runs an AsyncClient on a thread of its own, so it works where a loop is running already."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Concatenate, NamedTuple, ParamSpec, Self, TypedDict, TypeVar, Unpack

from steerline.async_client import AsyncClient
from steerline.connection import RETRY_SECONDS, Addresses
from steerline.generation import Generation
from steerline_data.errors import SteerlineError
from steerline_data.generating import Token

P = ParamSpec("P")
T = TypeVar("T")
_WAITING_SECONDS = 0.25  # at a time
_CANCELLING_SECONDS = 15  # for interrupted work to withdraw its calls and release its folder


class _Background(NamedTuple):
    loop: asyncio.AbstractEventLoop
    thread: threading.Thread  # which runs that loop


@functools.cache
def _background() -> _Background:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=_keep_running, args=[loop], name="steerline", daemon=True)
    thread.start()
    return _Background(loop, thread)


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A callback that raises one of these stops the loop. It must go on, to hand that error to the waiting caller."""
    while True:
        with suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()


def wait(work: Coroutine[object, object, T]) -> T:
    """Runs the coroutine on the clients' own thread, and returns its result. An interrupt cancels it."""
    loop, thread = _background()
    if thread is threading.current_thread():
        work.close()
        raise SteerlineError("the client cannot be called from a progress callback or a lazy argument; pass a list")
    if not thread.is_alive():
        work.close()
        raise SteerlineError("a client does not survive a fork; use threads, or multiprocessing's spawn method")
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future: Future[T] = asyncio.run_coroutine_threadsafe(watched(), loop)
    try:
        # Once polars is loaded, the system resumes a wait that Ctrl-C has broken, unless it has a time limit.
        while not future.done():
            concurrent.futures.wait([future], _WAITING_SECONDS)
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        ended.wait(_CANCELLING_SECONDS)
        raise


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[object, object, T]],
) -> Callable[Concatenate["Client", P], T]:
    """Returns the method of `Client` that waits for this one of `AsyncClient`."""

    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait(method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def _generating(
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[Token]],
) -> Callable[Concatenate["Client", P], Generation]:
    """Returns the method of `Client` that waits for each token that this one of `AsyncClient` yields."""

    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generation:
        given = kwargs.get("monitors")
        monitors = given if isinstance(given, Sequence) else ()  # an iterator is left for the call to read
        return Generation(_waited_for(method(self._inner, *args, **kwargs)), monitors)

    functools.update_wrapper(call, method)
    return call


def _waited_for(stream: AsyncGenerator[Token]) -> Generator[Token]:
    try:
        while True:
            yield wait(stream.asend(None))
    except StopAsyncIteration:
        return
    finally:  # not awaited, as the garbage collector may run this on the loop's own thread
        asyncio.run_coroutine_threadsafe(_awaited(stream.aclose()), _background().loop)


async def _awaited(work: Awaitable[None]) -> None:
    """Makes a coroutine, which is all that `run_coroutine_threadsafe` takes, of any awaitable."""
    await work


class Client:
    """A served model, from `connect` or `launch`. Threads may share it."""

    def __init__(self, inner: AsyncClient) -> None:
        self._inner = inner
        self.address = inner.address
        self.token = inner.token
        self.runner = inner.runner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    info = _blocking(AsyncClient.info)
    tokenize = _blocking(AsyncClient.tokenize)
    score = _blocking(AsyncClient.score)
    sweep = _blocking(AsyncClient.sweep)
    loss = _blocking(AsyncClient.loss)
    patch = _blocking(AsyncClient.patch)
    attention = _blocking(AsyncClient.attention)
    logit_attribution = _blocking(AsyncClient.logit_attribution)
    circuit = _blocking(AsyncClient.circuit)
    capture = _blocking(AsyncClient.capture)
    dump = _blocking(AsyncClient.dump)
    dump_scores = _blocking(AsyncClient.dump_scores)
    dump_sweep = _blocking(AsyncClient.dump_sweep)
    dump_on_server = _blocking(AsyncClient.dump_on_server)
    generate = _generating(AsyncClient.generate)
    complete = _blocking(AsyncClient.complete)
    extract = _blocking(AsyncClient.extract)
    lens = _blocking(AsyncClient.lens)
    features = _blocking(AsyncClient.features)
    calibrate = _blocking(AsyncClient.calibrate)
    train = _blocking(AsyncClient.train)
    judge = _blocking(AsyncClient.judge)
    tune = _blocking(AsyncClient.tune)


def connect(
    address: Addresses = "127.0.0.1:50051",
    *,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    retry_seconds: float = RETRY_SECONDS,
) -> Client:
    """Returns a client of the server at `host:port` or `tls://host:port`, or of a list of replicas.

    `token` and `tls_ca` default to STEERLINE_TOKEN and STEERLINE_TLS_CA. A server that is busy, or has gone away, is
    given `retry_seconds` to return.
    """

    async def make() -> AsyncClient:
        return AsyncClient(address, token=token, tls_ca=tls_ca, retry_seconds=retry_seconds)

    return Client(wait(make()))


def launch(
    model: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    device: str | None = None,
    engine: str | None = None,
    revision: str | None = None,
) -> Client:
    """Serves `model`, a hub name or a folder, from a subprocess that ends when the client closes or we die."""
    return Client(wait(AsyncClient.launch(model, dtype=dtype, device=device, engine=engine, revision=revision)))


class LaunchOptions(TypedDict, total=False):
    """The keywords of `launch`."""

    dtype: str | None
    device: str | None
    engine: str | None
    revision: str | None


def client_of(
    model: Client | str | os.PathLike[str], **options: Unpack[LaunchOptions]
) -> AbstractContextManager[Client]:
    """Returns a context that gives a client of `model`, and closes it only if it was launched here."""
    if isinstance(model, Client):
        if any(options.values()):
            raise SteerlineError("dtype, device, engine and revision go with a model's name; a client has its own")
        return nullcontext(model)
    if not isinstance(model, str | os.PathLike):
        raise SteerlineError(
            f"model must be a hub name, a folder, or a client from `connect` or `launch`; not {type(model).__name__}"
        )
    return launch(model, **options)
