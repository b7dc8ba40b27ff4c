"""Characters that change a prompt's tokens, and that a spreadsheet or an editor does not show."""

import unicodedata
import warnings
from collections.abc import Callable, Sequence

from steerline_data.readers.formats.columns import UserTable

_KINDS: dict[str, Callable[[str], bool]] = {
    "a space at its start or end": lambda text: text.strip(" \t") != text,
    "a no-break space": lambda text: "\xa0" in text,
    "accents as separate characters": lambda text: not unicodedata.is_normalized("NFC", text),
}


def warn_of_unseen(table: UserTable, cells: Sequence[object]) -> None:
    """Warns once of each kind. The text is never changed: a researcher may mean every character of it."""
    if not table.untyped:  # JSON and Parquet are written by programs
        return
    texts = {index: cell for index, cell in enumerate(cells) if isinstance(cell, str) and cell.strip()}
    for kind, occurs_in in _KINDS.items():
        if indices := [index for index, text in texts.items() if occurs_in(text)]:
            first, *others = indices
            more = f", as {len(others):,} more do" if others else ""
            warnings.warn(f"{table.where(first)}: the text has {kind}{more}; it is read as it is", stacklevel=1)
