"""A run's folder: its manifest, its copy of the study, and which of the model's work it holds."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pydantic

from steerline_analysis.run.jobs import CasesJob, Job, LensJob, SweepJob
from steerline_analysis.study.data import STUDY_FILE, Study, load_study
from steerline_data.errors import SteerlineError, check_format
from steerline_data.files import atomic_write
from steerline_data.store import results
from steerline_data.store.earlier_formats import check_rows_are_todays
from steerline_data.store.manifest import MANIFEST as TABLE_MANIFEST
from steerline_data.store.manifest import begun_manifest, read_manifest, shard_path
from steerline_data.vectors import Vectors

FORMAT = 2
MANIFEST = "manifest.json"
SUMMARY, REPORT, DIRECTIONS, TABLES, FIGURES = (
    "summary.json",
    "report.html",
    "directions.safetensors",
    "tables",
    "figures",
)
_SUPERSEDED = "superseded"
_ROUNDING = 1e-5
"""Unit vectors nearer than this differ by arithmetic alone. One pair more among 10,000 moves a direction further."""


class ModelIdentity(pydantic.BaseModel, frozen=True):
    name: str
    revision: str
    dtype: str
    layers: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, revision {self.revision[:12] or 'unknown'})"


class RunManifest(pydantic.BaseModel):
    format_version: int = FORMAT
    model: ModelIdentity
    engine: str
    architecture: str = ""  # of the model, for its directions to record. Earlier runs lack it.
    template_options: dict[str, Any] = {}
    seed: int
    versions: dict[str, str]
    data_hashes: dict[str, str]
    requests: dict[str, str] = {}
    """For each table with a fixed path, the hash of the job that it holds."""

    def check_same(self, path: Path, model: ModelIdentity, engine: str, template_options: Mapping[str, Any]) -> None:
        """These decide every row, so no job's hash holds them."""
        if self.model != model:
            raise SteerlineError(f"{path} holds a run of {self.model}, not of {model}; choose another --out")
        if self.engine != engine:
            raise SteerlineError(f"{path} holds a run on the {self.engine} engine; use that, or choose another --out")
        # As text, since a template tells 1 from true, and writes a tool's keys in their own order.
        old, new = (json.dumps(dict(sorted(one.items()))) for one in (self.template_options, template_options))
        if old != new:
            raise SteerlineError(
                f"{path} holds a run with the template options {old}, not {new}; give those, or choose another --out"
            )


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = _read_manifest(self.path)
        self.study = load_study(self.path / STUDY_FILE)

    @classmethod
    def begin(
        cls,
        path: Path,
        study: Study,
        model: ModelIdentity,
        engine: str,
        template_options: Mapping[str, Any],
        architecture: str,
    ) -> "RunFolder":
        """Starts a run, or continues one. An earlier study's files and findings are moved aside, not overwritten."""
        if earlier := earlier_run(path):
            _check_tables_are_todays(path)
            earlier.check_same(path, model, engine, template_options)
        files = {name: text.encode() for name, text in study.files().items()}
        manifest = RunManifest(
            model=model,
            engine=engine,
            architecture=architecture,
            template_options=dict(template_options),
            seed=study.spec.settings.seed,
            versions={name: metadata.version(name) for name in ("steerline", "numpy", "polars", "statsmodels")},
            data_hashes={name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name != STUDY_FILE},
            requests=earlier.requests if earlier else {},
        )
        write_text(path / MANIFEST, manifest.model_dump_json(indent=2))
        if any(not (path / name).is_file() or (path / name).read_bytes() != data for name, data in files.items()):
            aside = next(_unused(path / _SUPERSEDED / "study"))
            for name in (SUMMARY, REPORT, DIRECTIONS, TABLES, FIGURES, STUDY_FILE, "data"):
                _move(path / name, aside / name)
            for name, data in files.items():
                write_text(path / name, data.decode())
        return cls(path)

    def prepare(self, job: Job) -> None:
        """Makes the job's folders its own. Another request's table is moved aside, and returns when asked for."""
        if isinstance(job, SweepJob | CasesJob | LensJob):
            if not (stored := self.path / "vectors" / f"{job.vectors.hash[:16]}.safetensors").exists():
                job.vectors.save(stored)
            return
        for folder in job.folders:
            if (held := self.manifest.requests.get(folder)) != job.hash:
                _move(self.path / folder, next(_unused(self.path / _SUPERSEDED / f"{folder}-{held}")))
                self.manifest.requests[folder] = job.hash
                write_text(self.path / MANIFEST, self.manifest.model_dump_json(indent=2))
            if not (self.path / folder).exists():
                _move(self.path / _SUPERSEDED / f"{folder}-{job.hash}", self.path / folder)

    def holds(self, job: Job) -> bool:
        """Whether the job's tables are here, whole, and made for this very request."""
        if isinstance(job, LensJob):
            return (self.path / job.file).is_file()
        for folder in job.folders:
            path = self.path / folder
            ours = isinstance(job, SweepJob | CasesJob) or self.manifest.requests.get(folder) == job.hash
            if not ours or not (path / TABLE_MANIFEST).exists():
                return False
            table = read_manifest(path)
            if not table.complete or not all(shard_path(path, rows).exists() for rows in table.shards()):
                return False
        return True

    def require(self, jobs: Iterable[Job]) -> None:
        if lacking := [job.name for job in jobs if not self.holds(job)]:
            model = self.manifest.model
            command = ["steerline", "study", "run", str(self.path / STUDY_FILE), "--model", model.name]
            dtype, _, _quantisation = model.dtype.partition("+")  # as in "bfloat16+bitsandbytes"
            command += ["--dtype", dtype, "--out", str(self.path)]
            if self.manifest.engine != "torch":
                command += ["--engine", self.manifest.engine]
            for key, value in self.manifest.template_options.items():
                command += ["--template-option", f"{key}={json.dumps(value)}"]
            raise SteerlineError(
                f"{self.path} lacks model work for its present data, settings and directions: {', '.join(lacking)}. "
                f"Use `study run` again, which repeats only what is missing:\n{shlex.join(command)}"
            )

    def open(self, job: Job) -> list[results.Results]:
        """The job's tables, in the order of its `folders`."""
        self.require([job])
        tables = [results.load(self.path / folder) for folder in job.folders]
        model = self.manifest.model
        for folder, table in zip(job.folders, tables, strict=True):
            found = table.manifest
            if (found.model, found.dtype, found.rows) != (model.name, model.dtype, len(job.prompts)):
                raise SteerlineError(
                    f"{self.path / folder} comes from another run; delete it and use `study run` again"
                )
        return tables

    def read_lens(self, job: LensJob) -> pl.DataFrame:
        self.require([job])
        try:
            return pl.read_parquet(self.path / job.file, glob=False)
        except (pl.exceptions.PolarsError, OSError):
            raise SteerlineError(f"{self.path / job.file} is damaged; delete it and use `study run` again") from None

    def write_lens(self, job: LensJob, table: pl.DataFrame) -> None:
        with atomic_write(self.path / job.file) as partial:
            table.write_parquet(partial)

    def settle(self, vectors: Vectors) -> Vectors:
        """The set that was swept, if one equals `vectors` but for rounding, as on another machine; else `vectors`."""
        for path in sorted(self.path.glob("vectors/*.safetensors")):
            stored = Vectors.load(path)
            if stored.keys() == vectors.keys() and all(
                stored[name].shape == rows.shape and np.linalg.norm(stored[name] - rows, axis=1).max() < _ROUNDING
                for name, rows in vectors.items()
            ):
                return stored
        return vectors


def earlier_run(path: Path) -> RunManifest | None:
    """The run that `path` holds, or None if the folder is free. Anything else there is refused."""
    if (path / MANIFEST).exists():
        return _read_manifest(path)
    if path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*")):
        raise SteerlineError(f"{path} exists and is not a study's run; choose a new or empty folder for --out")
    return None


def _check_tables_are_todays(run: Path) -> None:
    """Those that were moved aside count too, since they return when they are asked for."""
    for path in sorted(run.rglob(TABLE_MANIFEST)):
        if stored := begun_manifest(path.parent):
            check_rows_are_todays(run, stored)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(text.encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        check_format(stored["format_version"], newest, path)
    except (FileNotFoundError, NotADirectoryError):
        raise SteerlineError(f"{path.parent} is not a finished run of `study run`: it has no {path.name}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SteerlineError(f"{path} is damaged, or not Steerline's ({error!r})") from None
    return stored


def _read_manifest(folder: Path) -> RunManifest:
    try:
        return RunManifest.model_validate(read_versioned(folder / MANIFEST, FORMAT))
    except pydantic.ValidationError as error:
        raise SteerlineError(f"{folder / MANIFEST} is damaged ({error})") from None


def _unused(path: Path) -> Iterator[Path]:
    names = (path.with_name(f"{path.name}-{n}") if n > 1 else path for n in count(1))
    return (name for name in names if not name.exists())


def _move(source: Path, target: Path) -> None:
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
