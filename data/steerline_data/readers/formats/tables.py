"""The one reader of users' tables: it finds the files, and picks each one's format by its ending."""

import glob
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.arrow_files import read_arrow, read_parquet
from steerline_data.readers.formats.columns import Row, UserTable, starts_of
from steerline_data.readers.formats.compressed import CODECS, unpack
from steerline_data.readers.formats.delimited import read_delimited
from steerline_data.readers.formats.headers import Placed, header_of
from steerline_data.readers.formats.inputs import STANDARD_INPUT, Input, Typed
from steerline_data.readers.formats.json_files import read_json
from steerline_data.readers.formats.limits import Limits
from steerline_data.readers.formats.standard_input import open_standard_input
from steerline_data.readers.formats.text import decode, split_lines
from steerline_data.readers.formats.workbooks import read_workbook

_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (".csv", ".tsv", *_JSON, ".txt", "")
_BINARY = (".xlsx", ".parquet", ".arrow", ".feather")
_UNTYPED = (".csv", ".tsv", ".xlsx", ".txt", "")
Given = TypeVar("Given", bound=Input)


@dataclass(frozen=True)
class _Reading:
    expected: Collection[str]
    encoding: str | None
    field: str | None
    stdin_format: str | None


@dataclass(frozen=True)
class _Opened:
    name: Path  # what a message calls it
    ending: str
    records: Placed  # which are read only as they are asked for


def read_table(
    paths: Sequence[Path], expected: Collection[str], encoding: str | None = None, field: str | None = None
) -> UserTable:
    """Reads files or globs by their endings, one after another. A header is known by one of the `expected` names.

    Plain lines, and JSON's bare strings, go into a column `text`; a list of messages goes into `messages`, and any
    other list of two into `positive` and `negative`.
    """
    [table] = read_tables(paths, expected, encoding, field, None)
    return table


def read_tables(
    inputs: Sequence[Input],
    expected: Collection[str],
    encoding: str | None,
    field: str | None,
    size: int | None,
    stdin_format: str | None = None,
) -> Iterator[UserTable]:
    """`read_table` as it goes, in blocks of `size` rows."""
    reading = _Reading({start for name in expected for start in starts_of(name)}, encoding, field, stdin_format)
    opened = [_open(given, reading) for given in expand(inputs)]
    untyped = all(one.ending in _UNTYPED for one in opened)
    return in_blocks(chain.from_iterable(map(_rows, opened)), [one.name for one in opened], untyped, size)


def in_blocks(
    placed: Iterator[tuple[Path, str, Row]], paths: list[Path], untyped: bool, size: int | None
) -> Iterator[UserTable]:
    """Each has the columns of those before it too."""
    columns, done, following = dict[str, None](), 0, list(islice(placed, 1))
    if not following:
        raise SteerlineError(f"{paths[0]} has no rows")
    while following:
        try:
            block, following = following + list(islice(placed, size and size - 1)), list(islice(placed, 1))
            places, rows = [(path, place) for path, place, _ in block], [row for *_, row in block]
        except MemoryError:
            raise SteerlineError(
                f"{paths[0]}: it does not fit in memory; split it, and give the parts one at a time"
            ) from None
        del block
        columns |= dict.fromkeys(name for row in rows for name in row)
        numbers = range(done, done + len(rows))
        done = numbers.stop
        yield UserTable(paths, list(columns), rows, places, numbers, untyped, bool(following), bool(numbers.start))


def as_row(place: str, record: object) -> Row:
    if isinstance(record, str | None):
        return Row(text=record)
    if isinstance(record, list) and len(record) == 2 and all(map(_may_be_a_side, record)):
        return Row(positive=record[0], negative=record[1])
    if isinstance(record, list) and all(isinstance(message, dict) for message in record):
        return Row(messages=record)
    if isinstance(record, dict):
        return Row(zip(header_of(record), record.values(), strict=True))
    raise SteerlineError(f"{place} is not an object, a string, a list of messages, or a list of a pair's two sides")


def _may_be_a_side(member: object) -> bool:
    """Tells a side of a pair from a message, and from a token id."""
    if isinstance(member, dict):
        return "response" in member and not member.keys() & {"role", "from"}
    return isinstance(member, str | list | None)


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
    # Excel keeps a file named ~$NAME beside an open workbook.
    return [file for file in matches if len(matches) == 1 or not file.name.startswith("~$")]


def _ending(path: Path) -> str:
    """`.jsonl` for corpus.jsonl.gz."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in CODECS and inner in _TEXT and inner else path.suffix.lower()


def _open(given: Input, reading: _Reading) -> _Opened:
    if isinstance(given, Typed):
        return _Opened(Path(given.name), ".txt", _typed_records(given, reading))
    if given != STANDARD_INPUT:
        return _Opened(given, _ending(given), _file_records(given, reading))
    name = Path("standard input")
    with error_context(str(name)):
        piped = open_standard_input(reading.expected, reading.encoding, reading.stdin_format)
        return _Opened(name, piped.ending, _text_records(piped.text, name, piped.ending, reading))


def _rows(opened: _Opened) -> Iterator[tuple[Path, str, Row]]:
    with error_context(str(opened.name)):
        is_empty = True
        try:
            for place, record in opened.records:
                is_empty = False
                yield opened.name, place, as_row(place, record)
        except OSError as error:
            raise SteerlineError(error.strerror) from None
        if is_empty:
            raise SteerlineError("it has no rows")


def _typed_records(typed: Typed, reading: _Reading) -> Placed:
    _check_field(".txt", reading)
    for number, cells in enumerate(zip(*typed.columns.values(), strict=True), 1):
        yield f"text {number}", dict(zip(typed.columns, cells, strict=True))


def _file_records(path: Path, reading: _Reading) -> Placed:
    limits = Limits(path)
    for count, placed in enumerate(_parse_file(path, reading, limits)):
        if count >= limits.rows:
            limits.check(rows=count)
        yield placed


def _parse_file(path: Path, reading: _Reading, limits: Limits) -> Placed:
    ending = _ending(path)
    if ending in _TEXT:
        return _text_records(decode(unpack(path, limits), reading.encoding), path, ending, reading)
    if ending not in _BINARY:
        raise SteerlineError(
            f"cannot read {''.join(path.suffixes[-2:]) if ending in CODECS else path.suffix} files; use one of "
            f"{' '.join(_BINARY)}, or of {' '.join(_TEXT).strip()}, which may be followed by {' '.join(CODECS)}"
        )
    _check_field(ending, reading)
    if ending == ".xlsx":
        return read_workbook(path, reading.expected, limits)
    return read_parquet(path, limits) if ending == ".parquet" else read_arrow(path, limits)


def _text_records(text: Iterator[str], name: Path, ending: str, reading: _Reading) -> Placed:
    _check_field(ending, reading)
    if ending in (".csv", ".tsv"):
        return read_delimited(split_lines(text), name, reading.expected, tabs=ending == ".tsv")
    if ending in _JSON:
        return read_json(text, reading.expected, reading.field, lines=ending != ".json")
    return (
        (f"line {number}", line.removesuffix("\n")) for number, line in enumerate(split_lines(text), 1) if line.strip()
    )


def _check_field(ending: str, reading: _Reading) -> None:
    if reading.field and ending not in _JSON:
        raise SteerlineError("--field picks a list from a JSON file; name a column with --text-column")
