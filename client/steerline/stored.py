"""Telling what Steerline has stored at a path, and opening it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from steerline_data.errors import SteerlineError
from steerline_data.store.links import check_inside
from steerline_data.store.manifest import MANIFEST
from steerline_data.store.results import Results, load
from steerline_data.store.shards import MANIFEST_KEY
from steerline_data.store.single_file import is_shard, load_file
from steerline_data.tuned import description as tuned_folder

if TYPE_CHECKING:
    from steerline_data.circuits.circuit import Circuit
    from steerline_data.tuned.record import Tuned

StoredKind = Literal["results", "tuned", "circuit", "study"]


class _Mark(NamedTuple):
    """The JSON file that marks a kind of folder."""

    name: str
    keys: set[str]  # that it has had in every release


# The modules that name a circuit's file and a study's are slow to import.
_MARKS: dict[StoredKind, _Mark] = {
    "circuit": _Mark("_circuit.json", {"format_version", "run"}),
    "tuned": _Mark(tuned_folder.DESCRIPTION, {"format_version", "outcome"}),
    "results": _Mark(MANIFEST, {"format_version", "kind", "model"}),
    "study": _Mark("manifest.json", {"format_version", "model", "data_hashes"}),
}
_LARGEST_MARK = 64 << 20  # bytes
# Every name that opening results, a tuned folder or a circuit may read.
_READ_NAMES = ("_*.json", "*.parquet", tuned_folder.VECTORS)


def stored_kind(path: str | os.PathLike[str]) -> StoredKind | None:
    """Tells which of Steerline's results the path holds, if any. It reads no table, and never raises.

    "results" is a folder of them, finished or not, or a .parquet file of them that is no shard of a folder.
    """
    try:
        path = Path(path)
        if path.is_file():
            return "results" if _is_file_of_results(path) else None
    except (OSError, ValueError, TypeError, pa.ArrowException):
        return None
    return next((kind for kind, mark in _MARKS.items() if _has_mark(path, mark)), None)


def _is_file_of_results(path: Path) -> bool:
    if path.suffix.lower() != ".parquet" or is_shard(path):
        return False
    with path.open("rb") as file:
        return MANIFEST_KEY in (pq.read_metadata(file).metadata or {})


def _has_mark(folder: Path, mark: _Mark) -> bool:
    path = folder / mark.name
    try:
        check_inside(folder, path)
        if path.stat().st_size > _LARGEST_MARK:
            return False
        stored = json.loads(path.read_bytes())
    except (SteerlineError, OSError, ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and mark.keys <= stored.keys()


def open_stored(path: Path, kind: StoredKind | None, partial: bool) -> "Results | Tuned | Circuit":
    """Opens anything but a study. Where the `kind` is unknown, the likeliest one's reader says what is wrong."""
    from steerline_data.circuits.circuit import Circuit
    from steerline_data.circuits.folder import DESCRIPTION
    from steerline_data.tuned.record import Tuned

    if path.is_file():
        return load_file(path)
    if kind != "results" and (path / DESCRIPTION).exists():
        return Circuit.load(path)
    if kind != "results" and tuned_folder.is_tuned_folder(path):
        return Tuned.load(path)
    return load(path, partial=partial)


def check_self_contained(folder: Path) -> None:
    """Refuses a folder from which `open_stored` would follow a link to somewhere else."""
    for path in _read_paths(folder):
        check_inside(folder, path)


def _read_paths(folder: Path) -> Iterator[Path]:
    for name in _READ_NAMES:
        yield from folder.glob(name)
    for inner in folder.glob("_verified-*"):
        if inner.is_symlink():
            raise SteerlineError(f"{inner} is a link; put the folder itself there")
        yield from _read_paths(inner)
