"""Parquet and Arrow files, as Hugging Face's datasets keeps them."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.headers import FileRecords, header_of
from steerline_data.readers.formats.limits import MIB, UnpackLimits, measure

# A compressed Arrow buffer starts with its full length, as a little-endian int64, and then a zstd or LZ4 frame.
# This matches the length's three highest bytes, which are zero, and the frame's magic number.
_END_OF_LENGTH = re.compile(rb"\0\0\0(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")
_LOW_BYTES_OF_LENGTH = 5
_FILE_MAGIC = b"ARROW1"  # a stream, which is what datasets writes, has none
_MOST_ROWS_AT_ONCE = 4096


def read_parquet(path: Path, limits: UnpackLimits) -> FileRecords:
    return _records(_parquet_batches(path, limits), limits, "a Parquet file")


def read_arrow(path: Path, limits: UnpackLimits) -> FileRecords:
    return _records(_arrow_batches(path, limits), limits, "an Arrow file")


def _records(batches: Iterator[pa.RecordBatch], limits: UnpackLimits, kind_of_file: str) -> FileRecords:
    characters = 0
    cells = 0
    number = 0
    try:
        for batch in batches:
            header_of(batch.schema.names)  # refuses two columns of one name, of which a dict would keep one
            records = batch.to_pylist()
            size = measure(records)
            characters += size.characters
            cells += size.members
            limits.check(size=characters, cells=cells)
            for record in records:
                yield f"row {number}", record
                number += 1
    except MemoryError:  # pyarrow's own is an ArrowException too, and is no fault of the file
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SteerlineError(f"not {kind_of_file} that can be read ({error})") from None


def _parquet_batches(path: Path, limits: UnpackLimits) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file, buffer_size=MIB, pre_buffer=False)  # page by page, however large a row group is
        metadata = parquet.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        columns = [group.column(index) for group in groups for index in range(group.num_columns)]
        size = sum(column.total_uncompressed_size for column in columns)
        cells = sum(column.num_values for column in columns)
        limits.check(size=size, rows=metadata.num_rows, cells=cells)
        yield from parquet.iter_batches(_rows_at_once(size, limits), use_threads=False)


def _arrow_batches(path: Path, limits: UnpackLimits) -> Iterator[pa.RecordBatch]:
    if limits.checked_first:
        limits.check(size=_unpacked_size(path.read_bytes()))
    rows = 0
    with _SizeCheckedFile(path, limits) as file:
        for batch in _stored_batches(file):
            rows += len(batch)
            limits.check(rows=rows, cells=rows * batch.num_columns)
            batch.validate(full=True)
            step = _rows_at_once(batch.get_total_buffer_size(), limits)
            for start in range(0, len(batch), step):
                yield batch.slice(start, step)


def _stored_batches(file: io.BufferedReader) -> Iterable[pa.RecordBatch]:
    if file.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)
    else:
        yield from pa.ipc.open_stream(file)


class _SizeCheckedFile(io.BufferedReader):
    """Checks each batch as its bytes are read. pyarrow unpacks a batch in one go, and cannot give its size first."""

    def __init__(self, path: Path, limits: UnpackLimits) -> None:
        super().__init__(io.FileIO(path))
        self._limits = limits

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._limits.check(size=_unpacked_size(data))
        return data


def _unpacked_size(data: bytes) -> int:
    """Returns the bytes that the compressed buffers among `data` claim to unpack to."""
    size = 0
    for match in _END_OF_LENGTH.finditer(data):
        low_bytes = data[match.start() - _LOW_BYTES_OF_LENGTH : match.start()]
        size += int.from_bytes(low_bytes, "little")
    return size


def _rows_at_once(stored_bytes: int, limits: UnpackLimits) -> int:
    """Returns how many rows are sure to fit the limit, if each is as large as all that is stored.

    A value that is stored once may stand in every row.
    """
    rows = limits.bytes // max(stored_bytes, 1)
    return min(max(rows, 1), _MOST_ROWS_AT_ONCE)
