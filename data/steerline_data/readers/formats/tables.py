"""The one reader of users' tables: it finds the files, and picks each one's format by its ending."""

import glob
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.arrow_files import read_arrow, read_parquet
from steerline_data.readers.formats.blocks import PlacedRows, in_blocks, table_rows
from steerline_data.readers.formats.columns import UserTable, starts_of
from steerline_data.readers.formats.compressed import CODECS, unpack
from steerline_data.readers.formats.delimited import read_delimited
from steerline_data.readers.formats.frames import generated_records
from steerline_data.readers.formats.headers import FileRecords
from steerline_data.readers.formats.inputs import STANDARD_INPUT, Input, Typed
from steerline_data.readers.formats.json_files import read_json
from steerline_data.readers.formats.limits import UnpackLimits
from steerline_data.readers.formats.standard_input import open_standard_input
from steerline_data.readers.formats.text import decode, split_lines
from steerline_data.readers.formats.workbooks import read_workbook
from steerline_data.store.manifest import MANIFEST
from steerline_data.store.results import load

# Endings. A file without one has a prompt on each line.
_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (".csv", ".tsv", *_JSON, ".txt", "")
_BINARY = (".xlsx", ".parquet", ".arrow", ".feather")
_UNTYPED = (".csv", ".tsv", ".xlsx", ".txt", "")  # every cell is read as text
_EXCEL_LOCK_PREFIX = "~$"  # Excel keeps a file named ~$NAME beside an open workbook
Given = TypeVar("Given", bound=Input)


@dataclass(frozen=True)
class _ReadOptions:
    expected: Collection[str]  # the column names by which a header is known
    encoding: str | None
    field: str | None
    stdin_format: str | None


@dataclass(frozen=True)
class _OpenedInput:
    name: Path  # what a message calls it
    ending: str
    records: FileRecords  # read only as they are asked for


def read_table(
    paths: Sequence[Path], expected: Collection[str], encoding: str | None = None, field: str | None = None
) -> UserTable:
    """Reads files or globs by their endings, one after another. A header is known by one of the `expected` names.

    Plain lines, and JSON's bare strings, go into a column `text`; a list of messages goes into `messages`, and any
    other list of two into `positive` and `negative`.
    """
    [table] = read_tables(paths, expected, encoding, field, size=None)
    return table


def read_tables(
    inputs: Sequence[Input],
    expected: Collection[str],
    encoding: str | None,
    field: str | None,
    size: int | None,
    stdin_format: str | None = None,
) -> Iterator[UserTable]:
    """Reads as `read_table` does, but in blocks of `size` rows, each of which is read only when it is asked for."""
    expected_columns = {start for name in expected for start in starts_of(name)}
    options = _ReadOptions(expected_columns, encoding, field, stdin_format)
    opened_inputs = [_open(given, options) for given in expand(inputs)]
    names = [opened.name for opened in opened_inputs]
    untyped = all(opened.ending in _UNTYPED for opened in opened_inputs)
    return in_blocks(chain.from_iterable(map(_rows, opened_inputs)), names, untyped, size)


def expand(inputs: Sequence[Given]) -> list[Given | Path]:
    """Puts its files in place of each glob, and refuses an input that is given twice."""
    expanded: list[Given | Path] = []
    seen: set[Path] = set()
    for given in inputs:
        if not isinstance(given, Path):
            expanded.append(given)
            continue
        for file in _matches(given):
            if file.resolve() in seen:
                raise SteerlineError(f"{file} is given twice")
            seen.add(file.resolve())
            expanded.append(file)
    return expanded


def _matches(path: Path) -> list[Path]:
    if path == STANDARD_INPUT or path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise SteerlineError(f"{path}: no such file")
    if len(matches) == 1:
        return matches
    return [file for file in matches if not file.name.startswith(_EXCEL_LOCK_PREFIX)]


def _ending(path: Path) -> str:
    """Returns the ending that names the format, which is `.jsonl` for corpus.jsonl.gz."""
    outer = path.suffix.lower()
    inner = Path(path.stem).suffix.lower()
    is_compressed_text = outer in CODECS and inner != "" and inner in _TEXT
    return inner if is_compressed_text else outer


def _open(given: Input, options: _ReadOptions) -> _OpenedInput:
    if isinstance(given, Typed):
        return _OpenedInput(Path(given.name), ".txt", _typed_records(given, options))
    if (given / MANIFEST).is_file():
        return _OpenedInput(given, ".parquet", _folder_records(given, options))
    if given != STANDARD_INPUT:
        return _OpenedInput(given, _ending(given), _file_records(given, options))
    name = Path("standard input")
    with error_context(str(name)):
        piped = open_standard_input(options.expected, options.encoding, options.stdin_format)
        return _OpenedInput(name, piped.ending, _text_records(piped.text, name, piped.ending, options))


def _rows(opened: _OpenedInput) -> PlacedRows:
    """Yields an input's rows, and puts its name in front of any error."""
    with error_context(str(opened.name)):
        rows = table_rows(opened.name, opened.records)
        try:
            first = next(rows, None)
            if first is None:
                raise SteerlineError("it has no rows")
            yield first
            yield from rows
        except OSError as error:
            raise SteerlineError(error.strerror) from None


def _typed_records(typed: Typed, options: _ReadOptions) -> FileRecords:
    _check_field(".txt", options)
    for number, cells in enumerate(zip(*typed.columns.values(), strict=True), 1):
        yield f"text {number}", dict(zip(typed.columns, cells, strict=True))


def _folder_records(folder: Path, options: _ReadOptions) -> FileRecords:
    _check_field(".parquet", options)
    for number, record in enumerate(generated_records(load(folder))):
        yield f"row {number}", record


def _file_records(path: Path, options: _ReadOptions) -> FileRecords:
    limits = UnpackLimits(path)
    for count, record in enumerate(_parse_file(path, options, limits)):
        if count >= limits.rows:  # spares the other rows a call
            limits.check(rows=count)
        yield record


def _parse_file(path: Path, options: _ReadOptions, limits: UnpackLimits) -> FileRecords:
    ending = _ending(path)
    if ending in _TEXT:
        pieces = decode(unpack(path, limits), options.encoding)
        return _text_records(pieces, path, ending, options)
    if ending not in _BINARY:
        unknown = "".join(path.suffixes[-2:]) if ending in CODECS else path.suffix  # such as .tar.gz, or .docx
        raise SteerlineError(
            f"cannot read {unknown} files; use one of {' '.join(_BINARY)}, or of {' '.join(_TEXT).strip()}, "
            f"which may be followed by {' '.join(CODECS)}"
        )
    _check_field(ending, options)
    if ending == ".xlsx":
        return read_workbook(path, options.expected, limits)
    if ending == ".parquet":
        return read_parquet(path, limits)
    return read_arrow(path, limits)


def _text_records(pieces: Iterator[str], name: Path, ending: str, options: _ReadOptions) -> FileRecords:
    _check_field(ending, options)
    if ending in (".csv", ".tsv"):
        return read_delimited(split_lines(pieces), name, options.expected, tabs=ending == ".tsv")
    if ending in _JSON:
        return read_json(pieces, options.expected, options.field, lines=ending != ".json")
    return _line_records(pieces)


def _line_records(pieces: Iterator[str]) -> FileRecords:
    for number, line in enumerate(split_lines(pieces), 1):
        if line.strip():
            yield f"line {number}", line.removesuffix("\n")


def _check_field(ending: str, options: _ReadOptions) -> None:
    if options.field and ending not in _JSON:
        raise SteerlineError("--field picks a list from a JSON file; name a column with --text-column")
