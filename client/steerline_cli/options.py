"""The flags that choose a model and steer it."""

import functools
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.convert import read_vectors
from steerline_data.errors import SteerlineError, about
from steerline_data.extras import require_extra

if TYPE_CHECKING:
    import steerline as sl

Model = Annotated[str | None, Option("--model", help="A hub name or a folder, loaded for this command.")]
Server = Annotated[
    str | None, Option("--server", metavar="HOST:PORT", help="A running `steerline serve`; tls://HOST:PORT for TLS.")
]
Dtype = Annotated[
    str | None, Option("--dtype", help="float32, bfloat16 or float16. Default: the checkpoint's, where it is native.")
]
Engine = Annotated[str | None, Option("--engine", help="torch or vllm.")]
Device = Annotated[str | None, Option("--device", help="cpu, cuda, cuda:1, mps. Default: an accelerator, if any.")]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Run --model on this Ray cluster's workers.")]
RayWorkers = Annotated[int | None, Option("--ray-workers", min=1, help="Default: one for each GPU, or else each node.")]
SkipTooLong = Annotated[
    bool, Option("--skip-too-long", help="Leave out over-long prompts, and list them in the manifest.")
]
VectorFiles = Annotated[list[Path] | None, Option("--vectors", help=".safetensors, .gguf, .npy or .pt. Repeatable.")]
Steers = Annotated[
    list[str] | None,
    Option("--steer", metavar="JSON", help='Such as \'{"vector": "v", "layers": [12], "alpha": 4}\'. May be repeated.'),
]
Choices = Annotated[str, Option("--choices", help="One CSV row, spaces kept: ' Yes, No'. Rows may have their own.")]
Values = Annotated[str, Option("--values", help="A number for each choice, for `expected`.")]


@contextmanager
def open_model(
    model: str | None,
    server: str | None,
    dtype: str | None,
    engine: str | None,
    device: str | None,
    ray: str | None = None,
    ray_workers: int | None = None,
) -> Iterator["sl.Client"]:
    import steerline as sl

    if bool(model) == bool(server):
        raise SteerlineError("give either --model MODEL or --server HOST:PORT")
    if server and (dtype or engine or device):
        raise SteerlineError("--dtype, --engine and --device go with --model; a server has its own")
    if (ray and not model) or (ray_workers and not ray):
        raise SteerlineError("--ray goes with --model, and --ray-workers with --ray")
    opened: AbstractContextManager[sl.Client]
    if ray and model:
        require_extra("ray")
        from steerline_cli.on_ray import open_cluster

        name = str(Path(model).resolve()) if Path(model).is_dir() else model  # workers start in other folders
        opened = open_cluster(ray, ray_workers, {"model": name, "dtype": dtype, "device": device, "engine": engine})
    else:
        opened = sl.launch(model, dtype=dtype, device=device, engine=engine) if model else sl.connect(str(server))
    with opened as client:
        yield client


def load_vectors(files: list[Path] | None) -> "sl.Vectors | None":
    return functools.reduce(operator.or_, map(read_vectors, files)) if files else None


def parse_steers(texts: list[str] | None) -> list["sl.Steer"]:
    from steerline_data.steer import Steer

    with about("--steer"):
        return [Steer.from_json(text) for text in texts or ()]


def parse_numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")] if text else []
    except ValueError:
        raise SteerlineError(f"{flag} takes numbers with commas between, such as -1,0.5; not {text!r}") from None
