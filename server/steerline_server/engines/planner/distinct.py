"""Finding which of some records are equal, where each field of the records is an array."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.planner.indices import Entries


class Distinct(NamedTuple):
    """Equal records form a group. The groups are sorted by the first field, then by the second, and so on."""

    examples: Entries  # [groups]: one record of each
    group: Entries  # [records]: the group that each is in


def distinct(*fields: NDArray[np.int64]) -> Distinct:
    """Each field is [records]. The fields [5, 3, 5] and [0, 0, 0] give the examples [1, 0] and the groups [1, 0, 1]."""
    order = np.lexsort(fields[::-1])  # which sorts by its last key first
    starts_group = np.zeros(len(order), bool)  # for each record, in that order
    starts_group[:1] = True
    for field in fields:
        ordered = field[order]
        starts_group[1:] |= ordered[1:] != ordered[:-1]
    group = np.empty_like(order)
    group[order] = starts_group.cumsum() - 1
    return Distinct(examples=order[starts_group], group=group)
