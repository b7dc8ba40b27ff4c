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
    """The text is never changed: a researcher may mean every character of it. Programs write JSON and Parquet."""
    for kind, is_in in _KINDS.items() if table.untyped else ():
        if found := [at for at, cell in enumerate(cells) if isinstance(cell, str) and cell.strip() and is_in(cell)]:
            more = f", as {len(found) - 1:,} more do" * (len(found) > 1)
            warnings.warn(f"{table.where(found[0])}: the text has {kind}{more}; it is read as it is", stacklevel=1)
