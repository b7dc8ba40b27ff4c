"""Opening the server's ports."""

import ssl
import warnings
from pathlib import Path

import grpc
import prometheus_client

from steerline_data.errors import SteerlineError
from steerline_server import metrics
from steerline_server.settings import Settings


def listen(server: grpc.aio.Server, settings: Settings) -> str:
    """Opens the gRPC port, and returns the address for clients."""
    host = settings.bracketed_host
    credentials = _credentials(settings.tls_cert, settings.tls_key)
    if not settings.on_loopback:
        if not settings.token and not settings.allow_unauthenticated:
            raise SteerlineError(
                f"on {host}, anyone who can reach the port could use the server; give it a token with --token-file or "
                "STEERLINE_TOKEN, or say --allow-unauthenticated"
            )
        if settings.token and not credentials:
            warnings.warn("without --tls-cert, the token and the prompts cross the network in the clear", stacklevel=1)
    address = f"{host}:{settings.port}"
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise SteerlineError(
            f"cannot listen on {address}: the port is taken, or the host is not this machine's; choose another --port"
        ) from None
    return f"tls://{host}:{port}" if credentials else f"{host}:{port}"


def serve_metrics(settings: Settings) -> str | None:
    """Starts the metrics' server if the settings ask for one, and returns its URL."""
    if settings.metrics_port is None:
        return None
    try:
        server, _ = prometheus_client.start_http_server(settings.metrics_port, settings.host, metrics.REGISTRY)
    except OSError as error:
        raise SteerlineError(f"cannot use --metrics-port {settings.metrics_port}: {error.strerror}") from None
    return f"http://{settings.bracketed_host}:{server.server_port}/metrics"


def _credentials(cert: Path | None, key: Path | None) -> grpc.ServerCredentials | None:
    if not cert and not key:
        return None
    if not cert or not key:
        raise SteerlineError("--tls-cert and --tls-key go together")
    key_and_chain = (key.read_bytes(), cert.read_bytes())
    try:  # gRPC would only say that it cannot listen
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise SteerlineError(f"{cert} and {key} must be a PEM certificate and its unencrypted key ({error})") from None
    return grpc.ssl_server_credentials([key_and_chain])
