"""A server's life: listen, load the model, serve, and stop on a signal."""

import asyncio
import signal
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from steerline.v1 import steerline_pb2, steerline_pb2_grpc
from steerline_data.errors import SteerlineError
from steerline_server.backend import load_backend
from steerline_server.calls.common import Backend
from steerline_server.engines.base import ModelInfo
from steerline_server.rpc.service import Service
from steerline_server.settings import Settings

_SERVICE = steerline_pb2.DESCRIPTOR.services_by_name["SteerlineService"].full_name
_GRACE_SECONDS = 10


async def serve(settings: Settings, on_ready: Callable[[str, ModelInfo], None]) -> None:
    """Runs until SIGINT or SIGTERM. While the model loads, health says NOT_SERVING and calls wait."""
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # loading cannot be interrupted more gently
    # gRPC would otherwise share a taken port, and calls would reach two models at random.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    loaded: asyncio.Future[Backend] = loop.create_future()
    steerline_pb2_grpc.add_SteerlineServiceServicer_to_server(Service(loaded), server)
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def set_health(value: int) -> None:
        for name in ("", _SERVICE):
            await status.set(name, value)

    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    try:
        port = server.add_insecure_port(f"{host}:{settings.port}")
    except RuntimeError:
        raise SteerlineError(
            f"cannot listen on {host}:{settings.port}; if it is taken, choose another --port"
        ) from None
    await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.start()
    try:
        backend = await asyncio.to_thread(load_backend, settings)
    except BaseException:
        await server.stop(None)
        raise
    loaded.set_result(backend)
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    await set_health(health_pb2.HealthCheckResponse.SERVING)
    on_ready(f"{host}:{port}", backend.model)
    await stopping.wait()
    await status.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)
    backend.scheduler.close()
