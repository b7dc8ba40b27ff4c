"""JSON and JSON Lines, whichever of the two endings a file has, and JSON inside a cell."""

import json
import re
from collections.abc import Collection, Iterator, Mapping

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.formats.headers import FileRecords, column_name
from steerline_data.readers.formats.limits import MAX_DEPTH, measure, too_deep

LIST_COLUMNS = ("messages", "conversations", "token_ids", "input_ids")  # a list in one of these is a single prompt
_NOT_SPACE = re.compile(r"\S")
_LIST_INDEX = re.compile(r"-?[0-9]{1,9}")
_GROWTH = 4  # a value that is cut short gets this many times as much more text, so that it is parsed only a few times
_SHOWN_CHARACTERS = 20  # of the text at a fault


def read_json(pieces: Iterator[str], expected: Collection[str], field: str | None, lines: bool) -> FileRecords:
    """Yields one value after another, an array's items, or those of the array at `field` of an object.

    `pieces` are of whole lines. `lines` says that the ending is one of JSON Lines, so that a lone object is a row.
    """
    values = _values(pieces)
    first = next(values, None)
    if first is None:
        return
    second = next(values, None)
    if second is not None:
        if field:
            raise SteerlineError("--field picks a list from one JSON object, and this file is JSON Lines")
        yield first
        yield second
        yield from values
        return

    _, document = first
    items = _at_field(document, field) if field else document
    if isinstance(items, list):
        for number, item in enumerate(items, 1):
            yield f"item {number}", item
    elif not field and (lines or _is_one_row(document, expected)):
        yield first
    else:
        raise SteerlineError(f"say with --field which list holds the rows; {_advice_on_fields(document)}")


def parse_cell(text: str) -> object:
    """Returns the value that a cell holds as JSON, and raises ValueError if it holds none."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    measure(value)  # refuses a value that is nested too deeply
    return value


def member(value: object, key: str) -> object:
    """Takes one step of a dotted path: an object's key, in any case, or a list's index. Raises LookupError."""
    if isinstance(value, dict):
        if key in value:
            return value[key]
        by_column_name = {column_name(name): inner for name, inner in value.items()}
        return by_column_name[column_name(key)]
    if isinstance(value, list) and _LIST_INDEX.fullmatch(key):
        return value[int(key)]
    raise KeyError(key)


def _values(pieces: Iterator[str]) -> FileRecords:
    """Yields each value at the top of the text, with the line on which it begins.

    The pieces are of whole lines, and no JSON string holds a line feed. So a value that goes on in the next piece
    fails at the very end of the text in hand, and any other failure is a fault of the file.
    """
    decoder = json.JSONDecoder()
    text = ""
    start = 0  # of the latest value, in `text`
    end = 0  # of the latest value that was whole
    line = 1  # of `start`, in the file
    is_first = True
    while True:
        match = _NOT_SPACE.search(text, end)
        if not match:
            piece = next(pieces, None)
            if piece is None:
                return
            line += text.count("\n", start)
            text = piece
            start, end = 0, 0
            continue
        line += text.count("\n", start, match.start())
        start = match.start()

        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise SteerlineError(f"line {line}: {too_deep()}") from None
        except ValueError as error:
            is_cut_short = isinstance(error, json.JSONDecodeError) and error.pos == len(text)
            more = _take_at_least(pieces, _GROWTH * (len(text) - start)) if is_cut_short else ""
            if not more:
                raise _invalid_json(error, text, start, line, is_first) from None
            text = text[start:] + more
            start, end = 0, 0
            continue

        brackets = text.count("[", start, end) + text.count("{", start, end)
        if brackets > MAX_DEPTH:  # with fewer, it cannot be nested too deeply
            with error_context(f"line {line}"):
                measure(value)
        is_first = False
        yield f"line {line}", value


def _invalid_json(error: ValueError, text: str, start: int, line: int, is_first: bool) -> SteerlineError:
    """Describes the fault in the value that begins at `text[start]`, on `line` of the file."""
    if isinstance(error, json.JSONDecodeError):
        position = error.pos
        line_of_fault = line + text.count("\n", start, position)
        cause = f"{error.msg}: line {line_of_fault}"
    else:  # such as a number of too many digits
        position = start
        cause = str(error)
    subject = "the file" if is_first and text[start] == "[" else f"line {line}"
    near, _, _ = text[position : position + _SHOWN_CHARACTERS].partition("\n")
    return SteerlineError(f"{subject} is not valid JSON ({cause}), near {near!r}")


def _take_at_least(pieces: Iterator[str], characters: int) -> str:
    """Returns the next pieces, joined, until they have so many characters or there are no more."""
    taken = []
    length = 0
    for piece in pieces:
        taken.append(piece)
        length += len(piece)
        if length >= characters:
            break
    return "".join(taken)


def _at_field(document: object, field: str) -> object:
    if isinstance(document, dict) and field in document:  # a key may itself hold a dot
        return document[field]
    part = document
    try:
        for key in field.split("."):
            part = member(part, key)
    except LookupError:
        raise SteerlineError(f"it has no field {field!r}; {_advice_on_fields(document)}") from None
    return part


def _is_one_row(document: object, expected: Collection[str]) -> bool:
    """Tells whether a file's only value is a row, and not an object that holds lists of rows."""
    if not isinstance(document, dict):
        return True
    cells = {column_name(key): value for key, value in document.items()}
    if expected_names := cells.keys() & expected:
        return any(name in LIST_COLUMNS or not isinstance(cells[name], list) for name in expected_names)
    return not any(isinstance(value, list | dict) for value in cells.values())


def _advice_on_fields(document: object) -> str:
    if isinstance(document, list):
        return "the file is itself a list, so leave --field out"
    if isinstance(document, dict) and (paths := list(_paths_of_lists(document))):
        return f"its lists are {', '.join(map(repr, paths)):.400}"
    return "it holds no list; save the rows as an array of objects"


def _paths_of_lists(record: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, list):
            yield prefix + key
        elif isinstance(value, dict):
            yield from _paths_of_lists(value, f"{prefix}{key:.80}.")
