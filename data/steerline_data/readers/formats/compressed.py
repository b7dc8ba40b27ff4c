"""The bytes of a text file that may be compressed."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.limits import MIB, UnpackLimits

CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
# No format has more cells than it has of these marks. A parser would build all the cells before we could count them.
_CELL_MARKS = b",;\t[{"


def unpack(path: Path, limits: UnpackLimits) -> Iterator[bytes]:
    """Returns the file's bytes, unpacked if its ending names a codec, in chunks of one MiB."""
    codec = CODECS.get(path.suffix.lower())
    if codec is None:
        return _plain_chunks(path)
    if limits.checked_first:
        for _ in _unpacked_chunks(path, codec, limits):
            pass
    return _unpacked_chunks(path, codec, limits)


def _plain_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(MIB):
            yield chunk


def _unpacked_chunks(path: Path, codec: str, limits: UnpackLimits) -> Iterator[bytes]:
    size = 0
    lines = 0
    cell_marks = 0
    with path.open("rb") as file:
        try:
            stream = pa.input_stream(file, compression=codec)
            while chunk := stream.read(MIB):
                size += MIB
                lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
                cell_marks += len(chunk) - len(chunk.translate(None, delete=_CELL_MARKS))
                limits.check(size=size, rows=lines, cells=cell_marks)
                yield chunk
        except (pa.ArrowException, OSError) as error:
            raise SteerlineError(f"not a whole {codec} file ({error})") from None
