"""JSON and JSON Lines, whichever of the two endings a file has, and JSON inside a cell."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.headers import Placed, column_name
from steerline_data.readers.formats.limits import MAX_DEPTH, measure, too_deep

LIST_COLUMNS = ("messages", "conversations", "token_ids", "input_ids")
_NOT_SPACE = re.compile(r"\S")


def read_json(text: Iterator[str], expected: Collection[str], field: str | None, lines: bool) -> Placed:
    """An array's items, one value after another, or the array at `field` of an object."""
    values = _values(text)
    first, second = next(values, None), next(values, None)
    if first is None:
        return
    if second is not None:
        if field:
            raise SteerlineError("--field picks a list from one JSON object, and this file is JSON Lines")
        yield from (first, second)
        yield from values
    elif isinstance(items := _at_field(first[1], field) if field else first[1], list):
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
    elif not field and (lines or not isinstance(items, dict) or _is_one_row(items, expected)):
        yield first
    else:
        raise SteerlineError(f"say with --field which list holds the rows; {_fields(first[1])}")


def parse_cell(text: str) -> Any:
    """Raises ValueError if it is not JSON."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    measure(value)
    return value


def member(value: object, key: str) -> Any:
    """One step of a dotted path: an object's key, in any case, or a list's index. Raises LookupError."""
    if isinstance(value, dict):
        return value[key] if key in value else {column_name(k): v for k, v in value.items()}[column_name(key)]
    if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key):
        return value[int(key)]
    raise KeyError(key)


def _values(pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """From pieces of whole lines. No string holds a line feed, so a value that is cut short fails at the very end."""
    decoder, text, start, end, line, count = json.JSONDecoder(), "", 0, 0, 1, 0
    while True:
        if not (found := _NOT_SPACE.search(text, end)):
            if (piece := next(pieces, None)) is None:
                return
            line, text, start, end = line + text.count("\n", start), piece, 0, 0
            continue
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise SteerlineError(f"line {line}: {too_deep()}") from None
        except ValueError as error:
            at = getattr(error, "pos", start)
            if at == len(text) and (more := _at_least(pieces, 4 * (len(text) - start))):
                text, start, end = text[start:] + more, 0, 0
                continue
            place = "the file" if text[start] == "[" and not count else f"line {line}"
            cause = f"{error.msg}: line {line + text.count(chr(10), start, at)}" if hasattr(error, "msg") else error
            raise SteerlineError(
                f"{place} is not valid JSON ({cause}), near {text[at : at + 20].split(chr(10))[0]!r}"
            ) from None
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            with error_context(f"line {line}"):
                measure(value)
        count += 1
        yield f"line {line}", value


def _at_least(pieces: Iterator[str], size: int) -> str:
    taken = []
    while size > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size -= len(piece)
    return "".join(taken)


def _at_field(document: object, field: str) -> object:
    if isinstance(document, dict) and field in document:
        return document[field]
    found = document
    try:
        for key in field.split("."):
            found = member(found, key)
    except LookupError:
        raise SteerlineError(f"it has no field {field!r}; {_fields(document)}") from None
    return found


def _is_one_row(record: dict[str, Any], expected: Collection[str]) -> bool:
    cells = {column_name(key): value for key, value in record.items()}
    if named := cells.keys() & expected:
        return any(name in LIST_COLUMNS or not isinstance(cells[name], list) for name in named)
    return not any(isinstance(value, list | dict) for value in cells.values())


def _fields(document: object) -> str:
    names = ", ".join(map(repr, _lists(document))) if isinstance(document, dict) else ""
    if isinstance(document, list):
        return "the file is itself a list, so leave --field out"
    return f"its lists are {names:.400}" if names else "it holds no list; save the rows as an array of objects"


def _lists(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, list):
            yield prefix + key
        elif isinstance(value, dict):
            yield from _lists(value, f"{prefix}{key:.80}.")
