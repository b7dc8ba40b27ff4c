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
    return _ESCAPE.sub(lambda match: _MEANINGS.get(match[1], match[0]), text)


def warn_of_escapes(table: UserTable, cells: Sequence[object]) -> None:
    r"""Names the flag for a file in which every text has a \n. JSON and Parquet can hold real line breaks."""
    if not table.untyped or table.later:
        return
    texts_by_file: dict[Path, list[str]] = defaultdict(list)
    for place, cell in zip(table.places, cells, strict=True):
        if isinstance(cell, str) and not is_blank(cell):
            texts_by_file[place.path].append(cell)
    for path, texts in texts_by_file.items():
        if all("\\n" in text and "\n" not in text for text in texts):
            warnings.warn(
                f"{path}: every text has a \\n, which is read as a backslash and an n; if it means a line break, "
                "give --escapes",
                stacklevel=1,
            )
