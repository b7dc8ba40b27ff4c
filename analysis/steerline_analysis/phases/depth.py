"""Bands of layers, fixed by relative depth before any data is seen."""

import numpy as np

from steerline_analysis.statistics.inference import Flags, Floats


def relative_depth(layers: int) -> Floats:
    """Returns the share [layers] of the model's blocks that each layer's state has passed through."""
    return np.arange(1, layers + 1) / layers


def early_layers(layers: int) -> Flags:
    """Returns which layers are in the first quarter, which has at least the first layer."""
    return np.arange(layers) < max(1, layers // 4)


def late_layers(layers: int) -> Flags:
    """Returns which layers are in the second half: the paper's middle-to-late layers."""
    return np.arange(layers) >= layers // 2
