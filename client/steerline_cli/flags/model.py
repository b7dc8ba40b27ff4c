"""The flags that name a running server, or a model to load for one command."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from typer import Option

from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra

if TYPE_CHECKING:
    import steerline as sl
    from steerline.client import LaunchOptions

Dtype = Annotated[
    str | None,
    Option("--dtype", help="float32, bfloat16 or float16. Default: float32 on a CPU, else the checkpoint's."),
]
Engine = Annotated[str | None, Option("--engine", help="torch or vllm.")]
Device = Annotated[str | None, Option("--device", help="cpu, cuda, cuda:1, mps. Default: an accelerator, if any.")]
Revision = Annotated[str | None, Option("--revision", help="A hub model's branch, tag or commit. Default: main.")]


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str | None, Option(help="A hub name or a folder, loaded for this command.")] = None
    server: Annotated[
        list[str] | None,
        Option(
            metavar="HOST:PORT",
            help="A running `steerline serve`; tls://HOST:PORT for TLS. Repeat it to share the work among replicas.",
        ),
    ] = None
    dtype: Dtype = None
    engine: Engine = None
    device: Device = None
    revision: Revision = None

    @property
    def launch_keywords(self) -> "LaunchOptions":
        return {"dtype": self.dtype, "device": self.device, "engine": self.engine, "revision": self.revision}

    def resuming(self, folder: Path | None) -> Self:
        """Returns flags that load the commit which `folder` began with, unless --revision names another."""
        from steerline.revisions import revision_to_resume
        from steerline_data.store.manifest import begun_manifest

        stored = begun_manifest(folder) if folder else None
        if not stored or not self.model or self.revision:
            return self
        revision = revision_to_resume(self.model, stored_model=stored.model, stored_revision=stored.revision)
        return replace(self, revision=revision)

    def open(self) -> AbstractContextManager["sl.Client"]:
        """Returns a client of the server, or of the model, which is loaded now."""
        import steerline as sl

        self._check()
        if self.model:
            return sl.launch(self.model, **self.launch_keywords)
        return sl.connect(self.server or ())

    def client_or_name(self) -> AbstractContextManager["sl.Client | str"]:
        """Returns a client of --server, or else the name that --model gives, for a call that loads it itself."""
        self._check()
        return nullcontext(self.model) if self.model else self.open()

    def _check(self) -> None:
        if bool(self.model) == bool(self.server):
            raise SteerlineError("give either --model MODEL or --server HOST:PORT")
        if self.server and any(self.launch_keywords.values()):
            raise SteerlineError("--dtype, --engine, --device and --revision go with --model; a server has its own")


@dataclass(frozen=True)
class ModelOrRayFlags(ModelFlags):
    """The model's flags in a command that writes a folder, whose shards a Ray cluster's workers can fill."""

    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run --model on this Ray cluster's workers.")] = None
    ray_workers: Annotated[int | None, Option(min=1, help="The most. Default: one for each GPU, or else node.")] = None

    def open(self) -> AbstractContextManager["sl.Client"]:
        if not self.ray and not self.ray_workers:
            return super().open()
        self._check()
        if not self.ray or not self.model:
            raise SteerlineError("--ray goes with --model, and --ray-workers with --ray")
        require_extra("ray")
        from steerline.on_ray.cluster import open_cluster

        folder = Path(self.model)
        model = str(folder.resolve()) if folder.is_dir() else self.model  # workers start in other folders
        return open_cluster(self.ray, self.ray_workers, {"model": model, **self.launch_keywords})
