"""`--template`: a prompt's text, made of a row's cells."""

import re
import string
from collections.abc import Callable

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import is_blank
from steerline_data.readers.formats.columns import UserTable


class Template:
    """Python's braces with a column in each, and nothing else of `str.format`."""

    def __init__(self, text: str) -> None:
        advice = "put a column's name in braces, as in 'Q: {question}', and double a brace that is meant as text"
        # A shell passes '\n' on as two characters.
        text = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", text)
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise SteerlineError(f"--template: {error}; {advice}") from None
        self._parts = [(literal, column) for literal, column, _, _ in parts]
        self.columns = [column for _, column in self._parts if column is not None]
        if not self.columns or not all(self.columns) or any(spec or conversion for _, _, spec, conversion in parts):
            raise SteerlineError(f"--template {text!r:.80} is not understood; {advice}")

    def fill(self, table: UserTable, as_text: Callable[[str], str]) -> list[str | None]:
        """None for a row that lacks one of the cells, or whose cells are all blank. `as_text` reads each cell."""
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
            if any(cell is None for cell in cells.values()) or all(map(is_blank, cells.values())):
                texts.append(None)
            else:
                texts.append(
                    "".join(literal + (as_text(str(cells[name])) if name else "") for literal, name in self._parts)
                )
        return texts
