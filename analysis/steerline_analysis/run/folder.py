"""A run's folder: its manifest, its copy of the study, and which of the model's work it holds."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import numpy as np
import polars as pl
import pydantic
from pydantic import JsonValue

from steerline_analysis.run.jobs import CasesJob, LensJob, ReadJob, StatesJob, StudyJob, SweepJob
from steerline_analysis.statistics.inference import Floats
from steerline_analysis.study.data import STUDY_FILE, Study, load_study
from steerline_data.errors import SteerlineError, check_format
from steerline_data.files import atomic_write
from steerline_data.store import results
from steerline_data.store.earlier_formats import check_rows_are_todays
from steerline_data.store.manifest import MANIFEST as TABLE_MANIFEST
from steerline_data.store.manifest import begun_manifest, read_manifest, shard_path
from steerline_data.vectors import Vectors

FORMAT = 3
"""Format 3 adds the interchange, and the least effect with which a layer of phase IV qualifies."""
MANIFEST = "manifest.json"
SUMMARY = "summary.json"
REPORT = "report.html"
DIRECTIONS = "directions.safetensors"
TABLES = "tables"
FIGURES = "figures"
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
    template_options: dict[str, object] = {}
    span_fault: str | None = None
    """Why the model cannot be steered on a span of the study's prompts, which the interchange needs."""
    seed: int
    versions: dict[str, str]
    data_hashes: dict[str, str]
    requests: dict[str, str] = {}
    """For each table with a fixed path, the hash of the job that it holds."""

    def check_same(self, path: Path, model: ModelIdentity, engine: str, template_options: Mapping[str, object]) -> None:
        """Refuses another model, engine or template options. These decide every result, so no job's hash has them."""
        if self.model != model:
            raise SteerlineError(f"{path} holds a run of {self.model}, not of {model}; choose another --out")
        if self.engine != engine:
            raise SteerlineError(f"{path} holds a run on the {self.engine} engine; use that, or choose another --out")
        # As text, since a template tells 1 from true, and writes a tool's keys in their own order.
        old = json.dumps(dict(sorted(self.template_options.items())))
        new = json.dumps(dict(sorted(template_options.items())))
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
        template_options: Mapping[str, object],
        architecture: str,
        span_fault: str | None = None,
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
            span_fault=span_fault,
            seed=study.spec.settings.seed,
            versions={name: metadata.version(name) for name in ("steerline", "numpy", "polars", "statsmodels")},
            data_hashes={name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name != STUDY_FILE},
            requests=earlier.requests if earlier else {},
        )
        write_text(path / MANIFEST, manifest.model_dump_json(indent=2))
        if not all(_has_bytes(path / name, data) for name, data in files.items()):
            aside = _unused_name(path / _SUPERSEDED / "study")
            for name in (SUMMARY, REPORT, DIRECTIONS, TABLES, FIGURES, STUDY_FILE, "data"):
                _move(path / name, aside / name)
            for name, data in files.items():
                write_text(path / name, data.decode())
        return cls(path)

    def prepare(self, job: StudyJob) -> None:
        """Makes the job's folders its own. Another request's table is moved aside, and returns when asked for."""
        if isinstance(job, SweepJob | CasesJob | LensJob):
            stored = self.path / "vectors" / f"{job.vectors.hash[:16]}.safetensors"
            if not stored.exists():
                job.vectors.save(stored)
            return
        for folder in job.folders:
            held_hash = self.manifest.requests.get(folder)
            if held_hash != job.hash:
                _move(self.path / folder, _unused_name(self.path / _SUPERSEDED / f"{folder}-{held_hash}"))
                self.manifest.requests[folder] = job.hash
                write_text(self.path / MANIFEST, self.manifest.model_dump_json(indent=2))
            if not (self.path / folder).exists():
                _move(self.path / _SUPERSEDED / f"{folder}-{job.hash}", self.path / folder)

    def holds(self, job: StudyJob) -> bool:
        """Returns whether the job's tables are here, whole, and made for this very request."""
        if isinstance(job, LensJob):
            return (self.path / job.file).is_file()
        hash_is_in_path = isinstance(job, SweepJob | CasesJob)
        if not hash_is_in_path and any(self.manifest.requests.get(folder) != job.hash for folder in job.folders):
            return False
        return all(_is_whole_table(self.path / folder) for folder in job.folders)

    def require(self, jobs: Iterable[StudyJob]) -> None:
        """Refuses to go on without the jobs' results, and names the command that makes them."""
        lacking = [job.name for job in jobs if not self.holds(job)]
        if lacking:
            raise SteerlineError(
                f"{self.path} lacks model work for its present data, settings and directions: {', '.join(lacking)}. "
                f"Use `study run` again, which repeats only what is missing:\n{self._command_to_continue()}"
            )

    def open(self, job: StudyJob) -> list[results.Results]:
        """Returns the job's tables, in the order of its `folders`."""
        self.require([job])
        tables = [results.load(self.path / folder) for folder in job.folders]
        model = self.manifest.model
        for folder, table in zip(job.folders, tables, strict=True):
            stored = table.manifest
            if stored.model != model.name or stored.dtype != model.dtype or stored.rows != len(job.prompts):
                raise SteerlineError(
                    f"{self.path / folder} comes from another run; delete it and use `study run` again"
                )
        return tables

    def differences(self, job: ReadJob | StatesJob) -> Floats:
        """Returns the first side's state less the second's [pairs, layers, hidden], of prompts that alternate sides."""
        activations, *_scores = self.open(job)
        states = activations.to_numpy()
        return states[0::2] - states[1::2]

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
        """Returns a swept set that equals `vectors` but for rounding, as on another machine, or else `vectors`."""
        for path in sorted(self.path.glob("vectors/*.safetensors")):
            stored = Vectors.load(path)
            if _equal_but_for_rounding(stored, vectors):
                return stored
        return vectors

    def _command_to_continue(self) -> str:
        model = self.manifest.model
        command = ["steerline", "study", "run", str(self.path / STUDY_FILE), "--model", model.name]
        dtype, _, _quantisation = model.dtype.partition("+")  # as in "bfloat16+bitsandbytes"
        command += ["--dtype", dtype, "--out", str(self.path)]
        if self.manifest.engine != "torch":
            command += ["--engine", self.manifest.engine]
        for key, value in self.manifest.template_options.items():
            command += ["--template-option", f"{key}={json.dumps(value)}"]
        return shlex.join(command)


def earlier_run(path: Path) -> RunManifest | None:
    """Returns the run that `path` holds, or None if the folder is free. Anything else there is refused."""
    if (path / MANIFEST).exists():
        return _read_manifest(path)
    if path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*")):
        raise SteerlineError(f"{path} exists and is not a study's run; choose a new or empty folder for --out")
    return None


def _check_tables_are_todays(run: Path) -> None:
    """Refuses tables whose rows this release would compute otherwise. Those moved aside count, as they may return."""
    for path in sorted(run.rglob(TABLE_MANIFEST)):
        if stored := begun_manifest(path.parent):
            check_rows_are_todays(path.parent, stored, out=run)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(text.encode())


def read_versioned(path: Path, newest: int) -> dict[str, JsonValue]:
    """Returns a JSON file's object, unless its `format_version` is above `newest`."""
    try:
        stored: dict[str, JsonValue] = json.loads(path.read_bytes())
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


def _has_bytes(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def _is_whole_table(folder: Path) -> bool:
    if not (folder / TABLE_MANIFEST).exists():
        return False
    manifest = read_manifest(folder)
    return manifest.complete and all(shard_path(folder, rows).exists() for rows in manifest.shards())


def _equal_but_for_rounding(first: Vectors, second: Vectors) -> bool:
    if first.keys() != second.keys() or any(first[name].shape != second[name].shape for name in first):
        return False
    return all(np.linalg.norm(first[name] - second[name], axis=1).max() < _ROUNDING for name in first)


def _unused_name(path: Path) -> Path:
    """Returns `path` or, if that exists, the first free one of `path`-2, `path`-3 and so on."""
    candidate = path
    number = 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def _move(old: Path, new: Path) -> None:
    """Moves a file or a folder, if it exists."""
    if old.exists():
        new.parent.mkdir(parents=True, exist_ok=True)
        old.rename(new)
