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
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 50051,
    vectors: options.VectorFiles = None,
    data_dir: Annotated[Path | None, Option(help="Where `dump --server-out` may write.")] = None,
    batch_tokens: Annotated[int | None, Option(min=1, help="The token budget. Default: by the device.")] = None,
    max_steers: Annotated[int, Option(min=1, help="Steers allowed on one layer of one prompt.")] = 4,
) -> None:
    """Serve a model over gRPC."""
    require_extra("server")
    import asyncio

    from steerline_server.engines.base import ModelInfo
    from steerline_server.rpc.server import serve
    from steerline_server.settings import Settings

    def ready(address: str, info: ModelInfo) -> None:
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
        max_steers=max_steers,
        vllm_flags=tuple(vllm_flags or ()),
    )
    asyncio.run(serve(settings, ready))
