"""From a user's file to text."""

import codecs
import io
import re
import warnings
from pathlib import Path

from bs4.dammit import UnicodeDammit

from steerline_data.errors import SteerlineError


def read_text(path: Path, encoding: str | None = None) -> str:
    """By its byte-order mark, else as UTF-8, else as Windows-1252 with a warning. Every line ends in a line feed."""
    remedy = "save it as UTF-8, or name its encoding with --encoding"
    try:
        data = path.read_bytes()
        text = data.decode(encoding) if encoding else _decoded(data, path)
    except OSError as error:
        raise SteerlineError(f"{path}: {error.strerror}") from None
    except LookupError:
        raise SteerlineError(f"the encoding {encoding!r} is unknown; try utf-8, utf-16 or windows-1252") from None
    except UnicodeError as error:
        raise SteerlineError(f"{path} cannot be decoded ({error}); {remedy}") from None
    if "\0" in text:
        raise SteerlineError(f"{path} cannot be decoded (it holds NUL bytes); {remedy}")
    return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()


def _decoded(data: bytes, path: Path) -> str:
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""  # which the decoder would take for a failure
    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    if encoding == "windows-1252" and not found.detector.sniffed_encoding and "\0" not in text:
        sample = re.findall(r".{0,15}[^\0-\x7f].{0,15}", text)[0]
        warnings.warn(
            f"{path} is not UTF-8, and was read as Windows-1252; if {sample!r} is wrong, give --encoding", stacklevel=1
        )
    elif found.contains_replacement_characters or encoding != (found.detector.sniffed_encoding or "utf-8"):
        raise UnicodeError(f"it is not {found.detector.sniffed_encoding or 'UTF-8, UTF-16 or Windows-1252'}")
    return text
