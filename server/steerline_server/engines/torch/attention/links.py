"""A forest as the kernels walk it: `attention.c` on a CPU, and its twin in Triton on a GPU."""

from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY
from steerline_server.engines.torch.attention.interface import Forest
from steerline_server.engines.torch.copies import upload


class Links(NamedTuple):
    """Each is int32, and each but the last is [rows]. The first three are as in a `Forest`."""

    subtree_end: torch.Tensor
    position: torch.Tensor
    parent: torch.Tensor
    prefix_start: torch.Tensor  # where the row's cached prefix starts in `prefix_slots`, or NO_ENTRY
    prefix_slots: torch.Tensor  # the slots of all the forest's cached prefixes, one prefix after another


def links_of(forest: Forest, device: torch.device) -> Links:
    # The spare slot at the end is never read. It gives a forest without prefixes an array to point to.
    prefix_slots = np.concatenate([*forest.prefixes, [0]], dtype=np.int32)
    start_of_prefix = np.cumsum([0, *map(len, forest.prefixes)])
    prefix_start = np.where(forest.prefix == NO_ENTRY, NO_ENTRY, start_of_prefix[forest.prefix])
    of_rows = np.array([forest.subtree_end, forest.position, forest.parent, prefix_start], np.int32)
    subtree_end, position, parent, start = upload(of_rows, device)  # as one copy to the device
    return Links(subtree_end, position, parent, start, upload(prefix_slots, device))
