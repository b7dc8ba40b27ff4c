"""The one reader of users' tables: CSV, TSV, Excel, JSON, JSON Lines, Parquet and plain lines."""

import glob
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from steerline_data import grids
from steerline_data.errors import SteerlineError, about
from steerline_data.grids import Placed
from steerline_data.text_files import read_text

Row = dict[str, Any]
_GRIDS = (".csv", ".tsv", ".xlsx")
_ENDINGS = (*_GRIDS, ".json", ".jsonl", ".ndjson", ".parquet", ".txt", "")


@dataclass(frozen=True)
class UserTable:
    """Column names are trimmed and lower-case. Cells are as they were written."""

    paths: list[Path]
    columns: list[str]
    rows: list[Row]  # each has every column; None where a record left one out
    places: list[tuple[Path, str]]

    @property
    def untyped(self) -> bool:
        """Whether numbers, too, are strings."""
        return all(path.suffix.lower() in _GRIDS for path in self.paths)

    def where(self, index: int) -> str:
        return "{}, {}".format(*self.places[index])

    def require(self, *columns: str, hint: str = "") -> None:
        """The columns exist, and hold no formula's error."""
        for column in columns:
            if column not in self.columns:
                known = ", ".join(map(repr, self.columns))
                raise SteerlineError(f"{self.paths[0]} has no column {column!r}; its columns are {known:.400}{hint}")
            for index, row in enumerate(self.rows):
                if isinstance(row[column], grids.FormulaError):
                    raise SteerlineError(
                        f"{self.where(index)}: its {column!r} is the error {row[column]}; if it is meant as text, "
                        "put an apostrophe before it"
                    )


def read_table(paths: Sequence[Path], expected: Collection[str], encoding: str | None = None) -> UserTable:
    """Reads files or globs by their endings, one after another. A header is known by one of the `expected` names.

    Plain lines, and JSON's bare strings, go into a column `text`.
    """
    files = expand(paths)
    places: list[tuple[Path, str]] = []
    records: list[Row] = []
    for path in files:
        before = len(records)
        for place, record in _read(path, expected, encoding):
            places.append((path, place))
            records.append(record)
        if len(records) == before:
            raise SteerlineError(f"{path}: the file has no rows")
    columns = list(dict.fromkeys(name for record in records for name in record))
    return UserTable(files, columns, [{name: record.get(name) for name in columns} for record in records], places)


def expand(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise SteerlineError(f"{path}: no such file")
        for file in matches:
            if file.resolve() in files:
                raise SteerlineError(f"{file} is given twice")
            if len(matches) == 1 or not file.name.startswith("~$"):  # Excel keeps one beside an open workbook
                files[file.resolve()] = file
    return list(files.values())


def _read(path: Path, expected: Collection[str], encoding: str | None) -> Iterator[tuple[str, Row]]:
    ending = path.suffix.lower()
    if ending not in _ENDINGS:
        raise SteerlineError(f"{path}: cannot read {path.suffix} files; use one of {' '.join(_ENDINGS).strip()}")
    text = "" if ending in (".xlsx", ".parquet") else read_text(path, encoding)
    with about(str(path)):
        match ending:
            case ".csv" | ".tsv":
                records = grids.delimited(text, path, expected)
            case ".xlsx":
                records = grids.workbook(path, expected)
            case ".parquet":
                records = _parquet(path)
            case ".json":
                records = _json(text)
            case ".jsonl" | ".ndjson":
                records = ((place, _parse_json(line, place)) for place, line in _lines(text))
            case _:
                records = _lines(text)
        for place, record in records:
            if isinstance(record, str):
                record = {"text": record}
            if not isinstance(record, dict):
                raise SteerlineError(f"{place} is neither an object nor a string")
            yield place, dict(zip(grids.header_of(record), record.values(), strict=True))


def _lines(text: str) -> Placed:
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _parse_json(text: str, place: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SteerlineError(f"{place} is not valid JSON ({error})") from None


def _json(text: str) -> Placed:
    records = _parse_json(text, "the file")
    if not isinstance(records, list):
        raise SteerlineError("a JSON file must be an array of objects or of strings")
    return ((f"item {number}", record) for number, record in enumerate(records, 1))


def _parquet(path: Path) -> Placed:
    with path.open("rb") as file:
        try:
            records = pq.ParquetFile(file).read().to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise SteerlineError(f"not a Parquet file ({error})") from None
    return ((f"row {number}", record) for number, record in enumerate(records))
