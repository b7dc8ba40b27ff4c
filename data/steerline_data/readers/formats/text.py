"""From a user's file to text."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from steerline_data.errors import SteerlineError, error_context

_REMEDY = "save it as UTF-8, or name its encoding, as in --encoding windows-1252 for Excel's CSV in western Europe"
_SHOWN_BYTES = 15  # before those that cannot be decoded
_LINE = re.compile(r".*\n|.+")


def read_text(path: Path, encoding: str | None = None) -> str:
    with error_context(str(path)):
        try:
            return "".join(decode([path.read_bytes()], encoding))
        except OSError as error:
            raise SteerlineError(error.strerror) from None


def decode(chunks: Iterable[bytes], encoding: str | None = None) -> Iterator[str]:
    """Returns the text in pieces of whole lines, with a line feed for every kind of line end.

    It goes by the byte-order mark, and without one by `encoding` or UTF-8. Nothing is guessed: the same bytes are `é`
    in Windows-1252 and `й` in Windows-1251.
    """
    return _in_whole_lines(_decoded(chunks, encoding or "utf-8"))


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yields each line with its end. Only a line feed ends one, where `str.splitlines` knows many characters."""
    for piece in pieces:
        yield from _LINE.findall(piece)


def _decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Yields the text of each chunk, and names the line at which the bytes are not text."""
    line = 1
    try:
        texts, _ = webencodings.iter_decode(chunks, _named_encoding(encoding), errors="strict")
        for text in _with_line_feeds(texts):
            _refuse_nul(text, line)
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        around = error.object[max(error.start - _SHOWN_BYTES, 0) : error.end]
        name = encoding if error.encoding == "charmap" else error.encoding  # Python's name for every code page
        raise SteerlineError(f"it cannot be decoded: line {line} is not {name} at {around!r}; {_REMEDY}") from None
    except UnicodeError as error:  # names no bytes, as when utf-16 finds no byte-order mark
        raise SteerlineError(
            f"it cannot be decoded as {encoding} ({error}); name another encoding, as in --encoding utf-16-le"
        ) from None


def _named_encoding(name: str) -> webencodings.Encoding:
    """Takes Python's names for encodings, of which the web knows only some."""
    try:
        "".encode(name)  # refuses codecs that are not for text, such as base64
        codec = codecs.lookup(name)
    except (LookupError, UnicodeError):
        raise SteerlineError(f"the encoding {name!r} is unknown; try utf-8, utf-16 or windows-1252") from None
    return webencodings.Encoding(codec.name, codec)


def _with_line_feeds(texts: Iterable[str]) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in texts:
        yield newlines.decode(text)
    yield newlines.decode("", final=True)  # a carriage return at the very end was held back


def _refuse_nul(text: str, first_line: int) -> None:
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise SteerlineError(
            f"it cannot be decoded: line {line} holds a NUL byte; remove it or, if the file is UTF-16 without a "
            "byte-order mark, give --encoding utf-16-le"
        )


def _in_whole_lines(texts: Iterable[str]) -> Iterator[str]:
    """Cuts the text after line feeds only. What follows the last line feed is the last piece, even if it is empty."""
    unfinished_line: list[str] = []
    for text in texts:
        whole_lines, line_feed, rest = text.rpartition("\n")
        if line_feed:
            yield "".join([*unfinished_line, whole_lines, line_feed])
            unfinished_line = []
        unfinished_line.append(rest)
    yield "".join(unfinished_line)
