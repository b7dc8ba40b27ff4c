"""The one reader of users' tables: CSV, TSV, JSON, JSON Lines, Parquet and plain lines."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from steerline_data.errors import SteerlineError, about

Row = dict[str, Any]
_Placed = Iterator[tuple[str, object]]  # where a record stands in its file, and the record


@dataclass(frozen=True)
class UserTable:
    """Column names are trimmed and lower-case. Cells are as they were written: in a CSV, always strings."""

    path: Path
    columns: list[str]
    rows: list[Row]  # each has every column; None where a record left one out
    places: list[str]

    def where(self, index: int) -> str:
        return f"{self.path}, {self.places[index]}"

    def require(self, *columns: str, hint: str = "") -> None:
        for column in columns:
            if column not in self.columns:
                raise SteerlineError(
                    f"{self.path} has no column {column!r}; its columns are {', '.join(map(repr, self.columns))}{hint}"
                )


def column_name(name: str) -> str:
    return name.strip().lower()


def read_table(path: str | os.PathLike[str]) -> UserTable:
    """Reads by the file's ending. Plain lines, and JSON's bare strings, go into a column `text`."""
    path = Path(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise SteerlineError(f"{path}: cannot read {path.suffix} files; use one of {' '.join(_READERS).strip()}")
    places, records = [], []
    with about(str(path)):
        try:
            for place, record in reader(path):
                if isinstance(record, str):
                    record = {"text": record}
                if not isinstance(record, dict):
                    raise SteerlineError(f"{place} is neither an object nor a string")
                places.append(place)
                records.append(dict(zip(_header(record), record.values(), strict=True)))
        except UnicodeError as error:
            raise SteerlineError(f"not UTF-8 text ({error}); save it as UTF-8") from None
        except pa.ArrowInvalid as error:
            raise SteerlineError(f"not a Parquet file ({error})") from None
        except OSError as error:
            raise SteerlineError(error.strerror or str(error)) from None
        if not records:
            raise SteerlineError("the file has no rows")
    columns = list(dict.fromkeys(name for record in records for name in record))
    return UserTable(path, columns, [{name: record.get(name) for name in columns} for record in records], places)


def _header(names: Iterable[str]) -> list[str]:
    header = [column_name(name) for name in names]
    if len(set(header)) < len(header):
        raise SteerlineError(f"two columns are named {max(header, key=header.count)!r}")
    return header


def _text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text


def _lines(path: Path) -> _Placed:
    for number, line in enumerate(_text(path).split("\n"), 1):
        if line.strip():
            yield f"line {number}", line


def _delimited(path: Path) -> _Placed:
    text = _text(path)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    # The header alone decides the delimiter: prose in the cells is full of commas and semicolons.
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"line {line}", reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not header:
                header = _header(cell if cell.strip() else f"column {i}" for i, cell in enumerate(cells, 1))
            elif len(cells) != len(header):
                raise SteerlineError(
                    f"{place} has {len(cells)} cells and the header has {len(header)}; the header must come first, "
                    f"and a cell that holds {delimiter!r} needs double quotes"
                )
            else:
                yield place, dict(zip(header, cells, strict=True))
    except csv.Error as error:
        raise SteerlineError(f"line {line} has unbalanced double quotes ({error})") from None


def _parse_json(text: str, place: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise SteerlineError(f"{place} is not valid JSON ({error})") from None


def _json(path: Path) -> _Placed:
    records = _parse_json(_text(path), "the file")
    if not isinstance(records, list):
        raise SteerlineError("a JSON file must be an array of objects or of strings")
    return ((f"item {number}", record) for number, record in enumerate(records, 1))


def _json_lines(path: Path) -> _Placed:
    return ((place, _parse_json(str(line), place)) for place, line in _lines(path))


def _parquet(path: Path) -> _Placed:
    with path.open("rb") as file:
        records = pq.ParquetFile(file).read().to_pylist()
    return ((f"row {number}", record) for number, record in enumerate(records))


_READERS = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
    ".txt": _lines,
    "": _lines,
}
