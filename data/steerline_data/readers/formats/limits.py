"""How much a table file may unpack to, so that a small file cannot take all of the memory or time."""

from pathlib import Path

from steerline_data.errors import SteerlineError

MIB = 1 << 20
MAX_DEPTH = 64  # of lists and objects inside each other


class Limits:
    """Each is for one MiB of the file, and a smaller file counts as one. Uncompressed text never reaches them."""

    def __init__(self, path: Path) -> None:
        scale = max(1.0, path.stat().st_size / MIB) if path.is_file() else 1024.0  # a pipe has no size
        self.checked_first = scale <= 4  # a larger file is checked only as it is read, so that its job starts at once
        self.bytes = int(128 * MIB * scale)
        self.xml_bytes = int(32 * MIB * scale)  # a workbook's, which is far slower to parse
        self.rows = int(1_100_000 * scale)
        self.cells = int(10_000_000 * scale)  # the members of a list count too

    def check(self, *, size: int = 0, xml_size: int = 0, rows: int = 0, cells: int = 0) -> None:
        for found, most, unit in (
            (size // MIB, self.bytes // MIB, "MiB"),
            (xml_size // MIB, self.xml_bytes // MIB, "MiB of XML"),
            (rows, self.rows, "rows"),
            (cells, self.cells, "cells"),
        ):
            if found >= most:
                raise SteerlineError(
                    f"it unpacks to {most:,} {unit} or more, which is the limit for a file of its size; "
                    "if it is sound, save it as uncompressed CSV or JSON Lines"
                )


def measure(value: object) -> tuple[int, int]:
    """The characters and the members in a cell's lists and objects. Refuses a cell that is nested too deeply."""
    size, members, level = 0, 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for member in level:
            if isinstance(member, str | bytes):
                size += len(member)
            elif isinstance(member, list | tuple | dict):
                below.extend(member.values() if isinstance(member, dict) else member)
        if not below:
            return size, members
        members, level = members + len(below), below
    raise too_deep()


def too_deep() -> SteerlineError:
    return SteerlineError(f"lists and objects are nested more than {MAX_DEPTH} deep")
