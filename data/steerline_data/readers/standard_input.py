"""Standard input, which has no ending to name its format."""

import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from steerline_data.errors import SteerlineError
from steerline_data.readers.headers import TITLE_ROWS, column_name
from steerline_data.readers.limits import MIB
from steerline_data.readers.text import decode

FORMATS = ("txt", "csv", "tsv", "json", "jsonl")
_START_OF_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
_USUAL_COLUMNS = ("id", "prompt", "question", "label", "sentence", "statement", "positive", "negative")


@dataclass(frozen=True)
class Piped:
    ending: str  # that of a file of its format
    text: Iterator[str]  # in pieces of whole lines


def open_standard_input(expected: Collection[str], encoding: str | None, stdin_format: str | None) -> Piped:
    """Reads as far as it takes to know the format. `expected` are the columns by which a header is known."""
    if stdin_format is not None and stdin_format not in FORMATS:
        raise SteerlineError(f"--stdin-format must be one of {', '.join(FORMATS)}, not {stdin_format!r:.40}")
    pieces = decode(iter(partial(sys.stdin.buffer.read, MIB), b""), encoding)
    start = next(pieces)
    return Piped(f".{stdin_format or _format_of(start, expected)}", chain([start], pieces))


def _format_of(start: str, expected: Collection[str]) -> str:
    """Takes text for one prompt a line only if nothing looks like a header: a table's lines would pass for prompts."""
    if _START_OF_JSON.match(start):
        return "json"
    if "text" not in expected:  # a flag names a column, which lines do not have
        return "csv"
    lines = start.lstrip().split("\n", TITLE_ROWS)[:TITLE_ROWS]
    for index, line in enumerate(lines):
        cells = [cell.strip('"') for cell in re.split("[,;\t]", line.lower())]
        if index == 0 and len(cells) > 1 and set(cells) & set(expected):
            return "csv"
        if (index == 0 or len(cells) > 1) and set(map(column_name, cells)) & {*expected, *_USUAL_COLUMNS}:
            raise SteerlineError(
                f"{line!r:.60} may be a header or a prompt; give --stdin-format csv for a table, or "
                "--stdin-format txt for one prompt a line"
            )
    return "txt"
