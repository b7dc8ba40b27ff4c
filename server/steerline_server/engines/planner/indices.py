"""The kinds of integer that the planner, the cache and the executors keep in arrays.

All but `Mask` are arrays of int64. A name says what the entries are, and a comment beside each array gives its shape.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]  # ids in the vocabulary
Positions = NDArray[np.int64]  # places in a sequence of tokens, from 0
Layers = NDArray[np.int64]
Rows = NDArray[np.int64]  # rows of a batch: each is one token, with one history and one steering
Slots = NDArray[np.int64]  # places in the KV pool
Places = NDArray[np.int64]  # places along the first axis of a tensor, which holds only some of a batch's rows
Entries = NDArray[np.int64]  # places in a list, which the comment beside the array names
Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]

# -1 means "none", under a name for each kind of index. The one exception is EMBEDDING.
NO_ROW = -1
NO_SLOT = -1
NO_ENTRY = -1
NO_LAYER = -1  # as the last layer at which something is needed: it is needed at none
EMBEDDING = -1  # as the layer after which something happens: the embedding comes before layer 0


def int_array(values: Sequence[int]) -> NDArray[np.int64]:
    """Makes an array that is of integers even when it is empty."""
    return np.array(values, np.int64)


def joined(arrays: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Concatenates flat arrays, of which there may be none."""
    return np.concatenate([int_array([]), *arrays])
