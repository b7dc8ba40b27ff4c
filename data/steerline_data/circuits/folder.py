"""The files of a circuit's folder. docs/edges.md describes them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import polars as pl
import pydantic

from steerline_data.errors import SteerlineError, check_format

FORMAT = 1
DESCRIPTION = "_circuit.json"
EDGES = "edges.parquet"
RUNS = "runs.parquet"
FAITHFULNESS = "faithfulness.parquet"  # this and the picture are for people and other tools, and are not read back
PICTURE = "circuit.png"


class Description(pydantic.BaseModel, frozen=True):
    """What was run."""

    model: str
    revision: str
    architecture: str
    dtype: str
    layers: int
    heads: int
    kv_heads: int
    method: str | None  # by which these pairs scored the edges; None if the edges were given
    choices: list[str]
    values: list[float]
    template_options: dict[str, object]
    bos: bool
    input_hash: str  # of the pairs
    skipped: dict[int, str]  # the ids of the pairs that were empty or too long, by row


class Record(pydantic.BaseModel, frozen=True):
    """What the folder's JSON file holds."""

    format_version: int = FORMAT
    run: Description
    hashes: dict[str, str]  # the SHA-256 of each table, by its file's name


def write_tables(folder: Path, tables: Mapping[str, pl.DataFrame], description: Description) -> None:
    """Writes each table under its name, and the record of them."""
    hashes = {}
    for name, table in tables.items():
        with (folder / name).open("wb") as file:
            table.write_parquet(file)
        hashes[name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    record = Record(run=description, hashes=hashes)
    (folder / DESCRIPTION).write_text(record.model_dump_json(indent=2), encoding="utf-8")


def read_record(folder: Path) -> Record:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise SteerlineError(f"{folder} is not a folder that `circuit` made: there is no {path}")
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format_version"], FORMAT, path)
        return Record.model_validate(stored)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(path, "it is not the JSON that `circuit` writes") from None


def read_table(folder: Path, name: str, record: Record) -> pl.DataFrame:
    """Reads a table that is as it was saved. Edges in another order would not be those that were measured."""
    path = folder / name
    if not path.is_file():
        raise _damaged(folder, f"it has no {name}")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != record.hashes.get(name):
        raise _damaged(path, "it has changed since it was saved")
    return pl.read_parquet(content)


def _damaged(path: Path, cause: str) -> SteerlineError:
    return SteerlineError(f"{path} is damaged ({cause}); restore the folder from a copy, or find the circuit again")
