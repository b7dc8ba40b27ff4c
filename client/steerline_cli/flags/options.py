"""The flags that choose a model and steer it."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Option

from steerline_data.errors import SteerlineError, error_context
from steerline_data.extras import require_extra

if TYPE_CHECKING:
    import steerline as sl

Model = Annotated[str | None, Option("--model", help="A hub name or a folder, loaded for this command.")]
Server = Annotated[
    list[str] | None,
    Option(
        "--server",
        metavar="HOST:PORT",
        help="A running `steerline serve`; tls://HOST:PORT for TLS. Repeat it to share the work among replicas.",
    ),
]
Dtype = Annotated[
    str | None,
    Option("--dtype", help="float32, bfloat16 or float16. Default: float32 on a CPU, else the checkpoint's."),
]
Engine = Annotated[str | None, Option("--engine", help="torch or vllm.")]
Device = Annotated[str | None, Option("--device", help="cpu, cuda, cuda:1, mps. Default: an accelerator, if any.")]
Revision = Annotated[str | None, Option("--revision", help="A hub model's branch, tag or commit. Default: main.")]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Run --model on this Ray cluster's workers.")]
RayWorkers = Annotated[int | None, Option("--ray-workers", min=1, help="Default: one for each GPU, or else each node.")]
SkipTooLong = Annotated[
    bool, Option("--skip-too-long", help="Leave out over-long prompts, and list them in the manifest.")
]
VectorFiles = Annotated[
    list[Path] | None, Option("--vectors", help="A vector set, or another tool's file. Repeatable.")
]
Saes = Annotated[
    list[str] | None,
    Option("--sae", metavar="NAME=PATH", help="An SAE of SAELens, sparsify or Gemma Scope. Repeatable."),
]
Site = Annotated[str, Option("--site", help="resid_pre, heads, attn_out, resid_mid, neurons, mlp_out or resid_post.")]
Heads = Annotated[str, Option("--heads", help="With --site heads: only these, such as 3,5-9.")]
OutFolder = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write. The same command resumes it.")]
Steers = Annotated[
    list[str] | None,
    Option("--steer", metavar="JSON", help='Such as \'{"vector": "v", "layers": [12], "alpha": 4}\'. May be repeated.'),
]


class LaunchFlags(TypedDict):
    """The keywords of `steerline.launch`."""

    dtype: str | None
    device: str | None
    engine: str | None
    revision: str | None


@dataclass(frozen=True)
class ModelFlags:
    """The flags that name a running server, or else a model to load for this command."""

    model: Model = None
    server: Server = None
    dtype: Dtype = None
    engine: Engine = None
    device: Device = None
    revision: Revision = None

    @property
    def launch_options(self) -> LaunchFlags:
        return LaunchFlags(dtype=self.dtype, device=self.device, engine=self.engine, revision=self.revision)

    def resuming(self, folder: Path | None) -> "ModelFlags":
        """Returns flags that load the commit which `folder` began with, unless --revision names another."""
        from steerline.revisions import revision_to_resume
        from steerline_data.store.manifest import begun_manifest

        stored = begun_manifest(folder) if folder else None
        if not stored or not self.model or self.revision:
            return self
        revision = revision_to_resume(self.model, stored_model=stored.model, stored_revision=stored.revision)
        return replace(self, revision=revision)

    def open(self, ray: str | None = None, ray_workers: int | None = None) -> AbstractContextManager["sl.Client"]:
        """Returns a client of the server, or of the model, which is loaded here or on a Ray cluster's workers."""
        import steerline as sl

        self._check()
        if (ray and not self.model) or (ray_workers and not ray):
            raise SteerlineError("--ray goes with --model, and --ray-workers with --ray")
        if not self.model:
            return sl.connect(self.server or ())
        if not ray:
            return sl.launch(self.model, **self.launch_options)
        require_extra("ray")
        from steerline.on_ray.cluster import open_cluster

        folder = Path(self.model)
        name = str(folder.resolve()) if folder.is_dir() else self.model  # workers start in other folders
        return open_cluster(ray, ray_workers, {"model": name, **self.launch_options})

    def client_or_name(self) -> AbstractContextManager["sl.Client | str"]:
        """Returns a client of --server, or else the name that --model gives, for a call that loads it itself."""
        self._check()
        return nullcontext(self.model) if self.model else self.open()

    def _check(self) -> None:
        if bool(self.model) == bool(self.server):
            raise SteerlineError("give either --model MODEL or --server HOST:PORT")
        if self.server and any(self.launch_options.values()):
            raise SteerlineError("--dtype, --engine, --device and --revision go with --model; a server has its own")


def load_vectors(files: list[Path] | None, saes: list[str] | None = None) -> list["sl.Vectors | sl.Sae"]:
    """Files of one space and width are joined into one set."""
    from steerline_data.vectors import Vectors

    sets: dict[tuple[str, int], Vectors] = {}
    for vectors in map(Vectors.load, files or ()):
        key = vectors.space, vectors.hidden
        sets[key] = sets[key] | vectors if key in sets else vectors
    return [*sets.values(), *map(_load_sae, saes or ())]


def _load_sae(text: str) -> "sl.Sae":
    from steerline_data.sae import Sae

    if not (match := re.fullmatch(r"([^=]+)=(.+?)(?:@(\w+):(\d{1,4})(:center)?)?", text)):
        raise SteerlineError(f"--sae takes NAME=PATH, or NAME=PATH@SITE:LAYER; not {text!r:.80}")
    name, path, site, layer, center = match.groups()
    return Sae.load(
        Path(path).expanduser(), name, site=site, layer=int(layer) if layer else None, center=bool(center) or None
    )


def parse_steers(texts: list[str] | None, flag: str = "--steer") -> list["sl.Steer"]:
    from steerline_data.steer import Steer

    with error_context(flag):
        return [Steer.from_json(text) for text in texts or ()]


def parse_numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")] if text else []
    except ValueError:
        raise SteerlineError(f"{flag} takes numbers with commas between, such as -1,0.5; not {text!r}") from None
