"""Standard input, which has no ending to name its format."""

import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.headers import TITLE_ROWS, column_name
from steerline_data.readers.formats.limits import MIB
from steerline_data.readers.formats.text import decode

FORMATS = ("txt", "csv", "tsv", "json", "jsonl")
_IN_WORDS = {"txt": "one prompt a line, with no header", "csv": "a table with a header", "json": "JSON"}
_START_OF_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
_LIST_OF_NUMBERS = re.compile(r"\s*\[[-0-9.,\s]+\]\s*")
_ONE_WORD = re.compile(r"[\w.-]*")
_USUAL_COLUMNS = ("id", "prompt", "question", "label", "sentence", "statement", "positive", "negative")


@dataclass(frozen=True)
class Piped:
    ending: str  # the ending that a file of its format has
    text: Iterator[str]  # in pieces of whole lines


def open_standard_input(expected: Collection[str], encoding: str | None, stdin_format: str | None) -> Piped:
    """Reads as far as it takes to know the format. `expected` are the columns by which a header is known."""
    if stdin_format is not None and stdin_format not in FORMATS:
        raise SteerlineError(f"--stdin-format must be one of {', '.join(FORMATS)}, not {stdin_format!r:.40}")
    pieces = decode(_chunks(), encoding)
    start = "".join(islice(pieces, 2))  # two, since a last line without a line feed comes as a piece of its own
    if stdin_format is None:
        stdin_format = _format_of(start, expected)
        print(f"Reading standard input as {_IN_WORDS[stdin_format]}; --stdin-format changes that.", file=sys.stderr)
    return Piped(f".{stdin_format}", chain([start], pieces))


def _chunks() -> Iterator[bytes]:
    while chunk := sys.stdin.buffer.read(MIB):
        yield chunk


def _format_of(start: str, expected: Collection[str]) -> str:
    """Takes text for one prompt a line only if nothing looks like a table, whose lines would pass for prompts."""
    if _START_OF_JSON.match(start):
        return "json"
    first_line, *later_lines = start.lstrip().split("\n", TITLE_ROWS)[:TITLE_ROWS]
    if _is_clearly_a_header(first_line, expected):
        return "csv"

    if _LIST_OF_NUMBERS.fullmatch(first_line):
        raise _doubt(first_line)
    for line in later_lines:
        if _START_OF_JSON.match(line):
            raise _doubt(line)
    if "text" not in expected:  # a flag names a column, which plain lines do not have
        return "csv"

    column_names = {*expected, *_USUAL_COLUMNS}
    lines_of_several_cells = [line for line in later_lines if len(_names(line)) > 1]
    for line in [first_line, *lines_of_several_cells]:
        if not column_names.isdisjoint(_names(line)):
            raise _doubt(line)
    return "txt"


def _is_clearly_a_header(line: str, expected: Collection[str]) -> bool:
    """Tells whether the line is several single words, one of which is an expected column."""
    names = _names(line)
    return len(names) > 1 and all(map(_ONE_WORD.fullmatch, names)) and not names.isdisjoint(expected)


def _names(line: str) -> set[str]:
    """Returns the line's cells, as a header would name its columns."""
    return {column_name(cell).strip('"') for cell in re.split("[,;\t]", line)}


def _doubt(line: str) -> SteerlineError:
    return SteerlineError(
        f"{line!r:.60} may be a prompt or part of a table; give --stdin-format txt for one prompt a line, "
        "or else csv, tsv, json or jsonl"
    )
