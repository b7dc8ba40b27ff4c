"""A server's life: listen, load the model, serve, and stop on a signal."""

import asyncio
import signal
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from steerline.v1 import steerline_pb2, steerline_pb2_grpc
from steerline_data.errors import SteerlineError
from steerline_server.backend import load_backend
from steerline_server.engines.base import ModelInfo
from steerline_server.settings import Settings
from steerline_server.transport.admission import Admission, where_it_failed
from steerline_server.transport.grpc.listening import listen, serve_metrics
from steerline_server.transport.grpc.service import Service
from steerline_server.transport.http.listening import HttpServer

_SERVICE = steerline_pb2.DESCRIPTOR.services_by_name["SteerlineService"].full_name
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_OPTIONS = {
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
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # loading cannot be interrupted more gently
    server = grpc.aio.server(options=list(_OPTIONS.items()))
    admission, status = Admission(settings), health.aio.HealthServicer()
    steerline_pb2_grpc.add_SteerlineServiceServicer_to_server(Service(admission), server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def set_health(value: int) -> None:
        for name in ("", _SERVICE):
            await status.set(name, value)

    if settings.presets and settings.http_port is None:
        raise SteerlineError("--presets are models for HTTP; add --http-port")
    address, urls = listen(server, settings), {"Metrics": serve_metrics(settings)}
    http = None if settings.http_port is None else HttpServer(admission, settings, settings.http_port)
    await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.start()
    if http:
        http.start()
        urls["OpenAI's API"] = http.url
    try:
        backend = await asyncio.to_thread(load_backend, settings)
        await backend.vector_sets.fit_preloaded()
        if http:
            http.models.check(backend)
    except BaseException:
        await server.stop(None)
        raise
    admission.backend.set_result(backend)
    stopping, died = asyncio.Event(), asyncio.wrap_future(backend.scheduler.died)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    died.add_done_callback(lambda _: stopping.set())
    await set_health(health_pb2.HealthCheckResponse.SERVING)
    on_ready(address, backend.model, {name: url for name, url in urls.items() if url})

    await stopping.wait()
    for number in _SIGNALS:  # a second one ends us at once
        signal.signal(number, signal.SIG_DFL)
    await status.enter_graceful_shutdown()
    drained = asyncio.create_task(admission.drain())
    endings: list[asyncio.Future[Any]] = [drained, died]
    await asyncio.wait(endings, timeout=settings.grace_seconds, return_when=asyncio.FIRST_COMPLETED)
    await server.stop(2 if drained.done() else None)  # the last replies may still be on their way
    if http:
        await http.stop()
    backend.scheduler.close()
    if died.done():
        raise SteerlineError(f"the engine can run nothing more, after {where_it_failed(died.result())}")
