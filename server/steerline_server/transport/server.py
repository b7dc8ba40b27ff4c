"""A server's life: listen, load the model, serve, and stop on a signal."""

import asyncio
import signal
import sys
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from steerline.v1 import steerline_pb2, steerline_pb2_grpc
from steerline_data.errors import SteerlineError
from steerline_server.backend import load_backend
from steerline_server.calls.common import Backend
from steerline_server.engines.base import ModelInfo
from steerline_server.settings import Settings
from steerline_server.transport.admission import Admission, where_it_failed
from steerline_server.transport.grpc.listening import listen, serve_metrics
from steerline_server.transport.grpc.service import Service
from steerline_server.transport.http.listening import HttpServer

_SERVICE = steerline_pb2.DESCRIPTOR.services_by_name["SteerlineService"].full_name
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LAST_REPLIES_SECONDS = 2  # for the replies of finished calls to reach their clients
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or gRPC would share a taken port, and calls would reach two models at random
    # A call that waits for the model is silent, and load balancers drop silent connections.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    # A client that is only suspended, as in a debugger, keeps its calls.
    "grpc.keepalive_timeout_ms": 3_600_000,
    "grpc.http2.ping_timeout_ms": 3_600_000,
}


async def serve(settings: Settings, on_ready: Callable[[str, ModelInfo, dict[str, str]], None]) -> None:
    """Runs until SIGINT or SIGTERM. `on_ready` gets the address, the model, and the other URLs by name."""
    if settings.presets and settings.http_port is None:
        raise SteerlineError("--presets are models for HTTP; add --http-port")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # loading cannot be interrupted more gently
    admission = Admission(settings)
    health_service = health.aio.HealthServicer()
    grpc_server = _grpc_server(admission, health_service)

    # The ports open before the model loads, so that a taken one fails at once and early calls can wait.
    address = listen(grpc_server, settings)
    urls = {}
    if metrics_url := serve_metrics(settings):
        urls["Metrics"] = metrics_url
    http = None if settings.http_port is None else HttpServer(admission, settings, settings.http_port)
    await _set_health(health_service, health_pb2.HealthCheckResponse.NOT_SERVING)
    await grpc_server.start()
    if http:
        http.start()
        urls["OpenAI's API"] = http.url

    try:
        backend = await _load(settings, http)
    except BaseException:
        await grpc_server.stop(None)
        raise
    admission.backend.set_result(backend)
    engine_died = asyncio.wrap_future(backend.scheduler.died)
    stopping = _event_set_by_signals()
    engine_died.add_done_callback(lambda _: stopping.set())
    await _set_health(health_service, health_pb2.HealthCheckResponse.SERVING)
    on_ready(address, backend.model, urls)

    await stopping.wait()
    for number in _SIGNALS:  # a second one ends us at once
        signal.signal(number, signal.SIG_DFL)
    await health_service.enter_graceful_shutdown()
    drained = asyncio.create_task(admission.drain())
    endings: list[asyncio.Future[None] | asyncio.Future[BaseException]] = [drained, engine_died]
    await asyncio.wait(endings, timeout=settings.grace_seconds, return_when=asyncio.FIRST_COMPLETED)
    await grpc_server.stop(_LAST_REPLIES_SECONDS if drained.done() else None)
    if http:
        await http.stop()
    backend.scheduler.close()
    if engine_died.done():
        raise SteerlineError(f"the engine can run nothing more, after {where_it_failed(engine_died.result())}")


def _grpc_server(admission: Admission, health_service: health.aio.HealthServicer) -> grpc.aio.Server:
    server = grpc.aio.server(options=list(_GRPC_OPTIONS.items()))
    steerline_pb2_grpc.add_SteerlineServiceServicer_to_server(Service(admission), server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server


async def _set_health(health_service: health.aio.HealthServicer, status: int) -> None:
    for name in ("", _SERVICE):  # the empty name stands for the whole server
        await health_service.set(name, status)


async def _load(settings: Settings, http: HttpServer | None) -> Backend:
    """Returns the backend, once its vectors and presets are known to suit the model."""
    backend = await asyncio.to_thread(load_backend, settings)
    await backend.vector_sets.fit_preloaded()
    if http:
        http.models.check(backend)
    return backend


def _event_set_by_signals() -> asyncio.Event:
    loop = asyncio.get_running_loop()
    event = asyncio.Event()
    for number in _SIGNALS:
        if sys.platform == "win32":  # whose loop has no `add_signal_handler`, and wakes for any signal
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(event.set))
        else:  # a plain handler would not wake an idle loop when the signal reaches another thread
            loop.add_signal_handler(number, event.set)
    return event
