"""What one cell may hold, apart from a text or a number: a list, a formula's error, or nothing."""

import csv
import json

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.json_files import parse_cell


class FormulaError(str):
    """What a workbook's cell shows in place of a value, such as #NAME?."""


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == []


def is_text_or_integer(cell: object) -> bool:
    """Tells whether `str(cell)` is what the user wrote. That of a bool or a float may not be."""
    return type(cell) in (str, int)


def list_cell(cell: object, column: str) -> object:
    """Returns the list that a text holds as JSON, with or without the brackets, and an empty one for no cell.

    Any other cell is returned as it is, so the caller checks that it has a list.
    """
    if cell is None:
        return []
    if not isinstance(cell, str):
        return cell
    bracketed = cell if cell.lstrip().startswith("[") else f"[{cell}]"
    try:
        return parse_cell(bracketed)
    except ValueError:
        raise SteerlineError(f"{column} must be a JSON list, not {cell!r:.60}") from None


def split_row(text: str) -> list[str]:
    """Returns the cells of one CSV row, with their spaces kept."""
    try:
        return next(csv.reader([text], strict=True), [])
    except csv.Error as error:
        raise SteerlineError(f"{text!r:.200} is not one CSV row ({error})") from None


def check_characters(cells: object) -> None:
    """Refuses half of an emoji, which JSON holds where JavaScript cut a text, and no tokenizer or format takes."""
    try:
        json.dumps(cells, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise SteerlineError(f"{error.object[error.start]!r} is half of a character; remove it") from None
