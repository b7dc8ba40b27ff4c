"""A grid of shaded cells, as the page's lens, attention, patching and doses all are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import steerline as sl

_LAYERS_AT_A_TIME = 2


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
    full_value: float | None = None  # the value with the darkest shade; by default the largest in size

    def darkest(self) -> float:
        if self.full_value is not None:
            return self.full_value
        return max((abs(cell.value) for row in self.cells for cell in row if cell), default=0.0)


def token_label(piece: str) -> str:
    """Returns a token so that its spaces and line breaks show."""
    return sl.visible(piece).replace("\n", "↵").replace("\t", "⇥").replace(" ", "·")


def coarse_to_fine(layers: Sequence[int]) -> list[list[int]]:
    """Deals the layers into calls that each span the model's depth, so that a map's shape shows early.

    Eight layers give [0, 4], [2, 6], [1, 5] and [3, 7].
    """
    calls = math.ceil(len(layers) / _LAYERS_AT_A_TIME)
    offsets = sorted(range(calls), key=lambda offset: f"{offset:b}"[::-1])  # halves, then quarters, and so on
    return [list(layers[offset::calls]) for offset in offsets]
