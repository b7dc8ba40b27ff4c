"""A grid of shaded cells, as the page's lens, attention, patching and doses all are."""

from collections.abc import Sequence
from dataclasses import dataclass

import steerline as sl


@dataclass(frozen=True)
class Cell:
    value: float
    text: str  # what the cell shows
    detail: str  # what is said of it when it is pointed at
    is_noise: bool = False  # rounding in half precision could give the whole of its value


@dataclass(frozen=True)
class Map:
    row_title: str
    column_title: str
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Sequence[Sequence[Cell | None]]  # [rows, columns]; None where there is nothing, or nothing yet
    least_darkest: float = 1.0

    def darkest(self) -> float:
        """Returns the size of a value with the darkest shade: the largest, unless that is small."""
        sizes = [abs(cell.value) for row in self.cells for cell in row if cell]
        return max([self.least_darkest, *sizes])


def token_label(piece: str) -> str:
    """Returns a token so that its spaces and line breaks show."""
    return sl.visible(piece).replace("\n", "↵").replace("\t", "⇥").replace(" ", "·")
