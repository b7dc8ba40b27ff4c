"""Tables that a program has in hand: polars frames, lazy or not, and the data sets of `datasets`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steerline_data.readers.formats.columns import UserTable

_ROWS_AT_ONCE = 4096
_KINDS = {"polars": ("DataFrame", "LazyFrame"), "datasets": ("Dataset", "IterableDataset")}


def is_frame(given: object) -> bool:
    """By name, so that neither library has to be imported."""
    return any(kind.__name__ in _KINDS.get(kind.__module__.partition(".")[0], ()) for kind in type(given).__mro__)


def frame_tables(frame: Any, size: int | None) -> Iterator["UserTable"]:
    from steerline_data.readers.formats.tables import as_row, in_blocks

    name = Path("the frame" if hasattr(frame, "lazy") else "the data set")
    rows = ((name, f"row {number}", as_row(f"row {number}", record)) for number, record in enumerate(_records(frame)))
    return in_blocks(rows, [name], False, size)


def _records(frame: Any) -> Iterator[dict[str, Any]]:
    if hasattr(frame, "lazy"):
        for batch in frame.lazy().collect_batches(chunk_size=_ROWS_AT_ONCE):
            yield from batch.iter_rows(named=True)
    else:
        for columns in frame.with_format(None).iter(_ROWS_AT_ONCE):
            yield from (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
