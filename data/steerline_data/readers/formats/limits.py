"""How much a table file may unpack to, so that a small file cannot take all of the memory or time."""

from pathlib import Path
from typing import NamedTuple

from steerline_data.errors import SteerlineError

MIB = 1 << 20
MAX_DEPTH = 64  # of lists and objects inside each other
_MIB_OF_A_PIPE = 1024.0  # a pipe has no size, and counts as a file of this one
_MOST_MIB_CHECKED_FIRST = 4


class UnpackLimits:
    """The limits grow with the file's size, and a file under one MiB counts as one. Plain text never reaches them."""

    def __init__(self, path: Path) -> None:
        file_mib = max(1.0, path.stat().st_size / MIB) if path.is_file() else _MIB_OF_A_PIPE
        # A larger file is checked only as it is read, so that its job starts at once.
        self.checked_first = file_mib <= _MOST_MIB_CHECKED_FIRST
        self.bytes = int(128 * MIB * file_mib)
        self.xml_bytes = int(32 * MIB * file_mib)  # a workbook's XML is far slower to parse
        self.rows = int(1_100_000 * file_mib)
        self.cells = int(10_000_000 * file_mib)  # the members of a list count too

    def check(self, *, size: int = 0, xml_size: int = 0, rows: int = 0, cells: int = 0) -> None:
        """Refuses a file that has reached any of these totals. The sizes are in bytes."""
        _check_limit(size // MIB, self.bytes // MIB, "MiB")
        _check_limit(xml_size // MIB, self.xml_bytes // MIB, "MiB of XML")
        _check_limit(rows, self.rows, "rows")
        _check_limit(cells, self.cells, "cells")


class NestedSize(NamedTuple):
    characters: int  # in all of its texts
    members: int  # of all of its lists and objects


def measure(value: object) -> NestedSize:
    """Returns how much a value holds at every depth, and refuses one that is nested too deeply."""
    characters = 0
    members = 0
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        next_level: list[object] = []
        for member in level:
            if isinstance(member, str | bytes):
                characters += len(member)
            elif isinstance(member, dict):
                next_level.extend(member.values())
            elif isinstance(member, list | tuple):
                next_level.extend(member)
        if not next_level:
            return NestedSize(characters, members)
        members += len(next_level)
        level = next_level
    raise too_deep()


def too_deep() -> SteerlineError:
    return SteerlineError(f"lists and objects are nested more than {MAX_DEPTH} deep")


def _check_limit(total: int, limit: int, unit: str) -> None:
    if total >= limit:
        raise SteerlineError(
            f"it unpacks to {limit:,} {unit} or more, which is the limit for a file of its size; "
            "if it is sound, save it as uncompressed CSV or JSON Lines"
        )
