r"""Texts that spell a line break as \n, so that each fits on one line, as llama.cpp's prompt files do."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from steerline_data.readers.formats.cells import is_blank
from steerline_data.readers.formats.columns import UserTable

_MEANINGS = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "'": "'"}
_ESCAPE = re.compile(r"\\(.)")


def unescape(text: str) -> str:
    """Puts its character in place of each escape. Any other backslash stays."""
    return _ESCAPE.sub(lambda found: _MEANINGS.get(found[1], found[0]), text)


def warn_of_escapes(table: UserTable, cells: Sequence[object]) -> None:
    r"""Names the flag for a file in which every text has a \n. JSON and Parquet can hold real line breaks."""
    if not table.untyped or table.later:
        return
    has_one: dict[Path, list[bool]] = defaultdict(list)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and not is_blank(cell):
            path, _ = table.places[index]
            has_one[path].append("\\n" in cell and "\n" not in cell)
    for path, of_its_texts in has_one.items():
        if all(of_its_texts):
            warnings.warn(
                f"{path}: every text has a \\n, which is read as a backslash and an n; if it means a line break, "
                "give --escapes",
                stacklevel=1,
            )
