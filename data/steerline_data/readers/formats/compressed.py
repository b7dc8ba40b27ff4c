"""The bytes of a text file that may be compressed."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.limits import MIB, Limits

CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}


def unpack(path: Path, limits: Limits) -> Iterator[bytes]:
    codec = CODECS.get(path.suffix.lower())
    if codec and limits.checked_first:
        deque(_chunks(path, codec, limits), 0)
    return _chunks(path, codec, limits)


def _chunks(path: Path, codec: str | None, limits: Limits) -> Iterator[bytes]:
    size = lines = separators = 0
    with path.open("rb") as file:
        if not codec:
            yield from iter(partial(file.read, MIB), b"")
            return
        try:
            stream = pa.input_stream(file, compression=codec)
            while chunk := stream.read(MIB):
                lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
                # No format has more cells than these marks, and a parser would build them all before we could count.
                separators += len(chunk) - len(chunk.translate(None, b",;\t[{"))
                limits.check(size=(size := size + MIB), rows=lines, cells=separators)
                yield chunk
        except (pa.ArrowException, OSError) as error:
            raise SteerlineError(f"not a whole {codec} file ({error})") from None
