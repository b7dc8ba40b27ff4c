"""`steerline serve`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.flags.model import Device, Dtype, Engine, Revision
from steerline_cli.flags.steers import Saes, VectorFiles, load_sets, read_tuned
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra


def serve(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    vllm_flags: Annotated[
        list[str] | None, Argument(metavar="[-- VLLM_OPTIONS]", help="Passed on, such as --tensor-parallel-size 2.")
    ] = None,
    engine: Engine = "torch",
    dtype: Dtype = None,
    device: Device = None,
    revision: Revision = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 50051,
    http_port: Annotated[int | None, Option(min=0, max=65535, help="Serve OpenAI's HTTP API here too.")] = None,
    presets: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="Cases, which may have monitors. Over HTTP, each is a model's name."),
    ] = None,
    tuned: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A folder of `steerline tune`, as a preset with its vector's name. Repeatable."),
    ] = None,
    vectors: VectorFiles = None,
    sae: Saes = None,
    data_dir: Annotated[Path | None, Option(help="Where `dump --server-out` may write.")] = None,
    token_file: Annotated[Path | None, Option(help="The token that callers need. Default: STEERLINE_TOKEN.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen beyond loopback without a token.")
    ] = False,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.")] = None,
    metrics_port: Annotated[int | None, Option(min=0, max=65535, help="Serve Prometheus metrics here.")] = None,
    batch_tokens: Annotated[int | None, Option(min=1, help="The token budget. Default: by the device.")] = None,
    kv_cache_bytes: Annotated[
        int | None, Option(min=1, help="The budget for all keys and values. Default: by the model and free memory.")
    ] = None,
    prefix_cache_bytes: Annotated[
        int | None, Option(min=0, help="How much of it finished calls may keep for later ones. 0 turns that off.")
    ] = None,
    limit: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Such as prompt_tokens=4096. May be repeated.")
    ] = None,
    grace_seconds: Annotated[float, Option(min=0, help="How long accepted calls may take after SIGTERM.")] = 25,
) -> None:
    """Serve a model over gRPC, and with --http-port over OpenAI's HTTP API."""
    require_extra("server")
    from importlib.metadata import entry_points

    from steerline.replica import checked_token
    from steerline_data.cases import Preset
    from steerline_data.readers.cases import read_presets
    from steerline_data.readers.formats.text import read_text

    limits = {}
    for text in limit or ():
        name, _, value = text.partition("=")
        limits[name] = value
    presets_by_name = read_presets(presets) if presets else {}
    tuned_by_name = read_tuned(tuned)
    for name, found in tuned_by_name.items():
        if name in presets_by_name:
            raise SteerlineError(f"{presets} has a preset {name!r}, which is the name of a --tuned vector; rename it")
        if http_port is None:
            echo(f"Without --http-port, {name!r} is no preset: it steers only the calls that give its steer", err=True)
        else:
            presets_by_name[name] = Preset(found.steers)
    run_server = entry_points(group="steerline")["serve"].load()  # the command itself imports nothing of the server
    run_server(
        model=model,
        engine=engine or "torch",
        dtype=dtype,
        device=device,
        revision=revision,
        host=host,
        port=port,
        http_port=http_port,
        presets=presets_by_name,
        vectors=load_sets(vectors, sae, tuned_by_name.values()),
        data_dir=data_dir,
        batch_tokens=batch_tokens,
        kv_cache_bytes=kv_cache_bytes,
        prefix_cache_bytes=prefix_cache_bytes,
        limits=limits,
        vllm_flags=tuple(vllm_flags or ()),
        trust_remote_code=trust_remote_code,
        metrics_port=metrics_port,
        token=checked_token(read_text(token_file) if token_file else None),
        allow_unauthenticated=allow_unauthenticated,
        tls_cert=tls_cert,
        tls_key=tls_key,
        grace_seconds=grace_seconds,
    )
