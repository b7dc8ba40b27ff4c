"""From the records of any format to rows with named cells, and from those to tables of a bounded size."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.columns import RowPlace, TableRow, UserTable
from steerline_data.readers.formats.headers import FileRecords, header_of

PlacedRows = Iterator[tuple[RowPlace, TableRow]]


def table_rows(path: Path, records: FileRecords) -> PlacedRows:
    for within_file, record in records:
        yield RowPlace(path, within_file), _as_row(record, within_file)


def in_blocks(placed_rows: PlacedRows, paths: list[Path], untyped: bool, size: int | None) -> Iterator[UserTable]:
    """Yields tables of `size` rows, or for None one table. Each has the columns of those before it too."""
    columns: dict[str, None] = {}  # a set that keeps its order
    first_number = 0
    upcoming = next(placed_rows, None)  # one row is read ahead, so that a block knows whether it is the last
    if upcoming is None:
        raise SteerlineError(f"{paths[0]} has no rows")
    while upcoming is not None:
        try:
            places, rows = _next_block(chain([upcoming], placed_rows), size)
            upcoming = next(placed_rows, None)
        except MemoryError:
            raise SteerlineError(
                f"{paths[0]}: it does not fit in memory; split it, and give the parts one at a time"
            ) from None
        columns |= dict.fromkeys(chain.from_iterable(rows))
        yield UserTable(
            paths=paths,
            columns=list(columns),
            rows=rows,
            places=places,
            numbers=range(first_number, first_number + len(rows)),
            untyped=untyped,
            more=upcoming is not None,
            later=first_number > 0,
        )
        first_number += len(rows)


def _next_block(placed_rows: PlacedRows, size: int | None) -> tuple[list[RowPlace], list[TableRow]]:
    block = list(islice(placed_rows, size))
    return [place for place, _ in block], [row for _, row in block]


def _as_row(record: object, within_file: str) -> TableRow:
    """Returns an object as it is, and puts any other record into the columns that its form suggests."""
    if isinstance(record, dict):
        return TableRow(zip(_cached_header(tuple(record)), record.values(), strict=True))
    if isinstance(record, str | None):
        return TableRow(text=record)
    if isinstance(record, list):
        if len(record) == 2 and all(map(_may_be_a_side, record)):
            positive, negative = record
            return TableRow(positive=positive, negative=negative)
        if all(isinstance(message, dict) for message in record):
            return TableRow(messages=record)
    raise SteerlineError(
        f"{within_file} is not an object, a string, a list of messages, or a list of a pair's two sides"
    )


@lru_cache(maxsize=8)
def _cached_header(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Spares most records the check of their keys, which are those of the record before."""
    return tuple(header_of(keys))


def _may_be_a_side(member: object) -> bool:
    """Tells a side of a pair from a message, and from a token id."""
    if isinstance(member, dict):
        is_message = "role" in member or "from" in member
        return "response" in member and not is_message
    return isinstance(member, str | list | None)
