"""The order in which a map's layers are measured."""

import math
from collections.abc import Sequence

_LAYERS_AT_A_TIME = 2


def coarse_to_fine(layers: Sequence[int]) -> list[list[int]]:
    """Deals the layers into calls that each span the model's depth, so that a map's shape shows early.

    Eight layers give [0, 4], [2, 6], [1, 5] and [3, 7].
    """
    calls = math.ceil(len(layers) / _LAYERS_AT_A_TIME)
    offsets = sorted(range(calls), key=_bits_reversed)
    return [list(layers[offset::calls]) for offset in offsets]


def _bits_reversed(number: int) -> str:
    """Sorted by this, each number falls between those before it: 0, 4, 2, 6, 1, 5, 3, 7."""
    return f"{number:b}"[::-1]
