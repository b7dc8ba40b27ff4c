"""From a user's file to text."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from steerline_data.errors import SteerlineError, error_context

_REMEDY = "save it as UTF-8, or name its encoding, as in --encoding windows-1252 for Excel's CSV in western Europe"


def read_text(path: Path, encoding: str | None = None) -> str:
    with error_context(str(path)):
        try:
            return "".join(decode([path.read_bytes()], encoding))
        except OSError as error:
            raise SteerlineError(error.strerror) from None


def decode(chunks: Iterable[bytes], encoding: str | None = None) -> Iterator[str]:
    """By the byte-order mark, else as `encoding` or UTF-8, in pieces of whole lines that each end in a line feed.

    Nothing is guessed: the same bytes are `é` in Windows-1252 and `й` in Windows-1251.
    """
    import webencodings

    codec, line, begun = _codec(encoding or "utf-8"), 1, list[str]()
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors="strict")
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    for chunk in chain(filter(None, chunks), [b""]):
        try:
            text = lines.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            around = error.object[max(error.start - 15, 0) : error.end]
            name = encoding if error.encoding == "charmap" else error.encoding
            raise SteerlineError(f"it cannot be decoded: line {line} is not {name} at {around!r}; {_REMEDY}") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise SteerlineError(
                f"it cannot be decoded: line {line} holds a NUL byte; remove it or, if the file is UTF-16 without a "
                "byte-order mark, give --encoding utf-16-le"
            )
        line, end = line + text.count("\n"), text.rfind("\n") + 1 if chunk else len(text)
        if end or not chunk:
            yield "".join([*begun, text[:end]])
            begun = []
        begun.append(text[end:])


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """With their ends. Only a line feed ends one."""
    return (line for piece in pieces for line in re.findall(r".*\n|.+", piece))


def _codec(encoding: str) -> codecs.CodecInfo:
    """Python's names for encodings, of which the web knows only some."""
    try:
        "".encode(encoding)  # refuses codecs that are not for text, such as base64
        return codecs.lookup(encoding)
    except (LookupError, UnicodeError):
        raise SteerlineError(f"the encoding {encoding!r} is unknown; try utf-8, utf-16 or windows-1252") from None
