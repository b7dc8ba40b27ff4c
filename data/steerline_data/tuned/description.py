"""The names of a tuned folder's files, and its description. A server reads these, so polars stays out of here."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from steerline_data.errors import SteerlineError, check_format, error_context
from steerline_data.files import atomic_write
from steerline_data.steer import Steer, steer_from_fields
from steerline_data.vectors import Vectors

FORMAT = 1
DESCRIPTION = "_tuned.json"
UNFINISHED = "UNFINISHED.txt"  # is there while the folder is being saved
SEARCH = "search"  # the subfolder in which `tune` keeps what it resumes from
VECTORS = "vectors.safetensors"
TRIALS = "trials.parquet"
HELD_OUT = "held_out.parquet"
REPLIES = "replies.parquet"
PICTURE = "tuned.png"
REPLIES_TO_READ = "replies.md"

Outcome = Literal["works", "no steer works", "cannot act", "judge cannot tell"]

_REPAIR = "restore the folder from a copy, or run the same command again"


class Description(pydantic.BaseModel, frozen=True):
    """All of a `Tuned` but its vectors and its tables."""

    format_version: int = FORMAT
    outcome: Outcome
    reason: str
    model: str
    judge: str
    judge_auroc: float | None
    steers: list[dict[str, object]]  # each as `--steer` takes it
    trait: dict[str, object]  # as a trait file has it
    hashes: dict[str, str]  # the SHA-256 of each file that is read back, by its name


class TunedSteer(NamedTuple):
    """What is needed to use a tuned folder. `name` is that of its vector."""

    name: str
    steers: tuple[Steer, ...]
    vectors: Vectors


def read_tuned_steer(folder: Path) -> TunedSteer:
    """Reads a folder's steers and vectors. It refuses a folder with none, and warns of a steer that did not work."""
    description = read_description(folder)
    steers = read_steers(folder, description)
    vectors = read_vectors(folder, description)
    if not steers or vectors is None:
        raise SteerlineError(f"{folder} holds no steer ({description.outcome}): {description.reason}")
    if description.outcome != "works":
        warnings.warn(f"the steer in {folder} was not shown to work: {description.reason}", stacklevel=1)
    return TunedSteer(next(iter(vectors)), steers, vectors)


def is_tuned_folder(path: Path) -> bool:
    """Tells whether `tune` or `Tuned.save` has begun to fill the folder."""
    return (path / DESCRIPTION).exists() or (path / UNFINISHED).exists() or (path / SEARCH).is_dir()


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION
    with _reading(path):
        if not folder.exists():
            raise SteerlineError(f"there is no folder {folder}; `steerline tune TRAIT --out DIR` makes one")
        if not folder.is_dir():
            raise SteerlineError(f"{folder} is a file; give the whole folder that `tune` made")
        if not is_tuned_folder(folder):
            raise SteerlineError(f"{folder} is not a folder that `tune` made: it has no {DESCRIPTION}")
        if not path.exists():
            raise SteerlineError(f"{folder} is unfinished: run the same command again")
        try:
            stored = json.loads(path.read_bytes())
            check_format(stored["format_version"], FORMAT, path)
            return Description.model_validate(stored)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise _damaged(path, f"{first['loc'][0]}: {first['msg']}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise _damaged(path, "it is not a JSON object with a format_version") from None


def write_description(folder: Path, description: Description) -> None:
    with atomic_write(folder / DESCRIPTION) as partial:
        partial.write_text(description.model_dump_json(indent=2), encoding="utf-8")


def read_steers(folder: Path, description: Description) -> tuple[Steer, ...]:
    with error_context(f"{folder / DESCRIPTION} is damaged"):
        return tuple(steer_from_fields(fields) for fields in description.steers)


def read_vectors(folder: Path, description: Description) -> Vectors | None:
    if not description.steers:
        return None
    return Vectors.load(checked_file(folder, VECTORS, description))


def checked_file(folder: Path, name: str, description: Description) -> Path:
    """Returns the path of one of the folder's files, if it is as it was saved."""
    path = folder / name
    with _reading(path):
        if not path.exists():
            raise _damaged(folder, f"it has no {name}")
        if file_hash(path) != description.hashes.get(name):
            raise _damaged(path, "it has changed since it was saved")
    return path


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _damaged(path: Path, cause: str) -> SteerlineError:
    return SteerlineError(f"{path} is damaged ({cause}); {_REPAIR}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteerlineError(f"cannot read {path}: {error.strerror}") from None
