"""Standard input, which has no ending to name its format."""

import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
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
    ending: str  # that of a file of its format
    text: Iterator[str]  # in pieces of whole lines


def open_standard_input(expected: Collection[str], encoding: str | None, stdin_format: str | None) -> Piped:
    """Reads as far as it takes to know the format. `expected` are the columns by which a header is known."""
    if stdin_format is not None and stdin_format not in FORMATS:
        raise SteerlineError(f"--stdin-format must be one of {', '.join(FORMATS)}, not {stdin_format!r:.40}")
    pieces = decode(iter(partial(sys.stdin.buffer.read, MIB), b""), encoding)
    start = "".join(islice(pieces, 2))  # a last line without a line feed comes as a piece of its own
    if stdin_format is None:
        stdin_format = _format_of(start, expected)
        print(f"Reading standard input as {_IN_WORDS[stdin_format]}; --stdin-format changes that.", file=sys.stderr)
    return Piped(f".{stdin_format}", chain([start], pieces))


def _format_of(start: str, expected: Collection[str]) -> str:
    """Takes text for one prompt a line only if nothing looks like a table, whose lines would pass for prompts."""
    if _START_OF_JSON.match(start):
        return "json"
    first, *others = start.lstrip().split("\n", TITLE_ROWS)[:TITLE_ROWS]
    names = _names(first)
    has_only_words = all(map(_ONE_WORD.fullmatch, names))
    names_a_column = bool(names & set(expected))
    if len(names) > 1 and has_only_words and names_a_column:
        return "csv"
    doubtful = [line for line in others if _START_OF_JSON.match(line)]
    if _LIST_OF_NUMBERS.fullmatch(first):
        doubtful.insert(0, first)
    if "text" not in expected and not doubtful:  # a flag names a column, which lines do not have
        return "csv"
    headers = [first, *(line for line in others if len(_names(line)) > 1)]
    doubtful += [line for line in headers if _names(line) & {*expected, *_USUAL_COLUMNS}]
    if doubtful:
        raise SteerlineError(
            f"{doubtful[0]!r:.60} may be a prompt or part of a table; give --stdin-format txt for one prompt a line, "
            "or else csv, tsv, json or jsonl"
        )
    return "txt"


def _names(line: str) -> set[str]:
    """Returns the line's cells, as a header would name its columns."""
    return {column_name(cell).strip('"') for cell in re.split("[,;\t]", line)}
