"""`steerline serve`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steerline_cli import options
from steerline_data.extras import require_extra


def serve(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    vllm_flags: Annotated[
        list[str] | None, Argument(metavar="[-- VLLM_OPTIONS]", help="Passed on, such as --tensor-parallel-size 2.")
    ] = None,
    engine: options.Engine = "torch",
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 50051,
    vectors: options.VectorFiles = None,
    data_dir: Annotated[Path | None, Option(help="Where `dump --server-out` may write.")] = None,
    token_file: Annotated[Path | None, Option(help="The token that callers need. Default: STEERLINE_TOKEN.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen beyond loopback without a token.")
    ] = False,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.")] = None,
    metrics_port: Annotated[int | None, Option(min=0, max=65535, help="Serve Prometheus metrics here.")] = None,
    batch_tokens: Annotated[int | None, Option(min=1, help="The token budget. Default: by the device.")] = None,
    limit: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Such as prompt_tokens=4096. May be repeated.")
    ] = None,
    grace_seconds: Annotated[float, Option(min=0, help="How long accepted calls may take after SIGTERM.")] = 25,
) -> None:
    """Serve a model over gRPC."""
    require_extra("server")
    import asyncio

    from steerline.connection import checked_token
    from steerline_data.text_files import read_text
    from steerline_server.engines.base import ModelInfo
    from steerline_server.limits import Limits
    from steerline_server.rpc.server import serve
    from steerline_server.settings import Settings

    def ready(address: str, info: ModelInfo, metrics_url: str | None) -> None:
        if metrics_url:
            typer.echo(f"Metrics at {metrics_url}")
        how = f"{info.engine} engine, {info.path} path, {info.dtype}, {info.device}"
        typer.echo(f"Serving {info.model} ({how}) on {address}")

    settings = Settings(
        model=model,
        engine=engine or "torch",
        dtype=dtype,
        device=device,
        host=host,
        port=port,
        vectors=options.load_vectors(vectors),
        data_dir=data_dir,
        batch_tokens=batch_tokens,
        limits=Limits.of(dict(text.partition("=")[::2] for text in limit or ())),
        vllm_flags=tuple(vllm_flags or ()),
        trust_remote_code=trust_remote_code,
        metrics_port=metrics_port,
        token=checked_token(read_text(token_file) if token_file else None),
        allow_unauthenticated=allow_unauthenticated,
        tls_cert=tls_cert,
        tls_key=tls_key,
        grace_seconds=grace_seconds,
    )
    asyncio.run(serve(settings, ready))
