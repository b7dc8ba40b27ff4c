"""`--template`: a prompt's text, made of a row's cells."""

import re
import string
from collections.abc import Callable, Mapping
from typing import NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import is_blank
from steerline_data.readers.formats.columns import UserTable

_ADVICE = "put a column's name in braces, as in 'Q: {question}', and double a brace that is meant as text"
# A shell passes '\n' on as two characters. With its backslash doubled, it stands for just those two.
_ESCAPES = {r"\n": "\n", r"\\n": r"\n"}
_ESCAPE = re.compile(r"\\\\?n")


class _TemplatePiece(NamedTuple):
    """What `string.Formatter.parse` gives: some text, and then `{column!conversion:format_spec}` or nothing."""

    literal: str
    column: str | None
    format_spec: str | None
    conversion: str | None


class Template:
    """Has Python's braces with a column in each, and nothing else of `str.format`."""

    def __init__(self, text: str) -> None:
        text = _ESCAPE.sub(lambda match: _ESCAPES[match[0]], text)
        try:
            self._pieces = [_TemplatePiece(*piece) for piece in string.Formatter().parse(text)]
        except ValueError as error:
            raise SteerlineError(f"--template: {error}; {_ADVICE}") from None
        self.columns = [piece.column for piece in self._pieces if piece.column is not None]
        formats_a_cell = any(piece.format_spec or piece.conversion for piece in self._pieces)
        if not self.columns or "" in self.columns or formats_a_cell:
            raise SteerlineError(f"--template {text!r:.80} is not understood; {_ADVICE}")

    def fill(self, table: UserTable, unescaped: Callable[[str], str]) -> list[str | None]:
        """Returns each row's text, or None if it lacks one of the cells or all are blank. `unescaped` reads a cell."""
        columns = {name: table.column(name, "; --template names it") for name in self.columns}
        texts: list[str | None] = []
        for index in range(len(table.rows)):
            cells = {name: column[index] for name, column in columns.items()}
            for name, cell in cells.items():
                if isinstance(cell, list | dict | bytes):
                    raise SteerlineError(
                        f"{table.where(index)}: its {name!r} is not text but {cell!r:.60}; "
                        f"name a part of it in --template, as in {{{name}.0}} or {{{name}.key}}"
                    )
            is_empty = None in cells.values() or all(map(is_blank, cells.values()))
            texts.append(None if is_empty else self._text(cells, unescaped))
        return texts

    def _text(self, cells: Mapping[str, object], unescaped: Callable[[str], str]) -> str:
        parts = []
        for piece in self._pieces:
            parts.append(piece.literal)
            if piece.column is not None:
                parts.append(unescaped(str(cells[piece.column])))
        return "".join(parts)
