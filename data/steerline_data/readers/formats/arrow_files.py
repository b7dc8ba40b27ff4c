"""Parquet and Arrow files, as Hugging Face's datasets keeps them."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.headers import Placed, header_of
from steerline_data.readers.formats.limits import MIB, Limits, measure

# A compressed Arrow buffer starts with its full length, as a little-endian int64, and then a zstd or LZ4 frame.
_LENGTH_BEFORE_FRAME = re.compile(rb"\0\0\0(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")


def read_parquet(path: Path, limits: Limits) -> Placed:
    return _records(_parquet_batches(path, limits), limits, "a Parquet")


def read_arrow(path: Path, limits: Limits) -> Placed:
    return _records(_arrow_batches(path, limits), limits, "an Arrow")


def _parquet_batches(path: Path, limits: Limits) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file, buffer_size=MIB, pre_buffer=False)  # page by page, however large a row group is
        groups = [parquet.metadata.row_group(at) for at in range(parquet.metadata.num_row_groups)]
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        limits.check(size=size, rows=parquet.metadata.num_rows, cells=sum(chunk.num_values for chunk in chunks))
        yield from parquet.iter_batches(_rows_at_once(size, limits), use_threads=False)


def _arrow_batches(path: Path, limits: Limits) -> Iterator[pa.RecordBatch]:
    if limits.checked_first:
        limits.check(size=_unpacked_size(path.read_bytes()))
    rows = 0
    with _Checked(path, limits) as file:
        batches: Iterable[pa.RecordBatch]
        if file.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            limits.check(rows=(rows := rows + len(batch)), cells=rows * batch.num_columns)
            batch.validate(full=True)
            step = _rows_at_once(batch.get_total_buffer_size(), limits)
            yield from (batch.slice(at, step) for at in range(0, len(batch), step))


class _Checked(io.BufferedReader):
    """pyarrow reads a batch and unpacks it in one go, and has no way to ask for its size first."""

    def __init__(self, path: Path, limits: Limits) -> None:
        super().__init__(io.FileIO(path))
        self._limits = limits

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._limits.check(size=_unpacked_size(data))
        return data


def _unpacked_size(data: bytes) -> int:
    lengths = (data[found.start() - 5 : found.start()] for found in _LENGTH_BEFORE_FRAME.finditer(data))
    return sum(int.from_bytes(length, "little") for length in lengths)


def _rows_at_once(stored: int, limits: Limits) -> int:
    """A value that is stored once may stand in every row, so any row may be as large as all that is stored."""
    return min(max(limits.bytes // max(stored, 1), 1), 4096)


def _records(batches: Iterator[pa.RecordBatch], limits: Limits, kind: str) -> Placed:
    size = cells = number = 0
    try:
        for batch in batches:
            header_of(batch.schema.names)
            rows = batch.to_pylist()
            characters, members = measure(rows)
            limits.check(size=(size := size + characters), cells=(cells := cells + members))
            for row in rows:
                yield f"row {number}", row
                number += 1
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SteerlineError(f"not {kind} file that can be read ({error})") from None
