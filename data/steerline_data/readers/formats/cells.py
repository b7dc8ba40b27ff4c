"""What one cell holds: a list, or nothing."""

import csv
import json
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.json_files import parse_cell


def is_blank(cell: object) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def list_cell(cell: object, column: str) -> Any:
    """A list, which a CSV cell holds as JSON, with or without the brackets."""
    if not isinstance(cell, str):
        return [] if cell is None else cell
    try:
        return parse_cell(cell if cell.lstrip().startswith("[") else f"[{cell}]")
    except ValueError:
        raise SteerlineError(f"{column} must be a JSON list, not {cell!r:.60}") from None


def split_row(text: str) -> list[str]:
    """One CSV row, with its spaces kept."""
    try:
        return next(csv.reader([text], strict=True), [])
    except csv.Error as error:
        raise SteerlineError(f"{text!r:.200} is not one CSV row ({error})") from None


def check_characters(cells: object) -> None:
    """JSON can hold half of an emoji, as when a text was cut in JavaScript. No tokenizer or file format takes that."""
    try:
        json.dumps(cells, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise SteerlineError(f"{error.object[error.start]!r} is half of a character; remove it") from None
