"""Standard input, which has no ending to name its format."""

import re
import sys
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain

from steerline_data.errors import SteerlineError
from steerline_data.readers.headers import column_name
from steerline_data.readers.limits import MIB
from steerline_data.readers.text import decode

FORMATS = ("txt", "csv", "tsv", "json", "jsonl")
_START_OF_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
_USUAL_COLUMNS = ("id", "prompt", "question", "label", "sentence", "statement", "positive", "negative")


def ending_for(stdin_format: str | None) -> str:
    """Returns the ending of a file of that format. The default is one prompt a line."""
    if stdin_format is not None and stdin_format not in FORMATS:
        raise SteerlineError(f"--stdin-format must be one of {', '.join(FORMATS)}, not {stdin_format!r:.40}")
    return f".{stdin_format or 'txt'}"


def read_standard_input(expected: Collection[str], encoding: str | None, stdin_format: str | None) -> Iterator[str]:
    """Returns its text in pieces. Unless a format is named, a table is refused: its lines would pass for prompts."""
    pieces = decode(iter(partial(sys.stdin.buffer.read, MIB), b""), encoding)
    first_piece = next(pieces)
    if stdin_format is None and (kind := _kind_of_table(first_piece, expected)):
        raise SteerlineError(
            f"it begins like {kind}; say what it is with --stdin-format: {', '.join(FORMATS)}, "
            "of which txt is one prompt a line"
        )
    return chain([first_piece], pieces)


def _kind_of_table(text: str, expected: Collection[str]) -> str:
    if _START_OF_JSON.match(text):
        return "JSON"
    first_line = text.lstrip().partition("\n")[0]
    names = {column_name(cell).strip('"') for cell in re.split("[,;\t]", first_line)}
    return "a header" if names & {*expected, *_USUAL_COLUMNS} else ""
