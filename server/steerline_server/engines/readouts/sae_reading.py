"""How an engine lays out what it reads from a state through an SAE."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DISTANCES = 2  # the columns that follow the features


class SaeReading(NamedTuple):
    activations: NDArray[np.float32]  # [..., features]
    squared_error: NDArray[np.float32]  # [...]: from the state to its reconstruction
    squared_deviation: NDArray[np.float32]  # [...]: from the state to the model's mean state

    @classmethod
    def of(cls, columns: NDArray[np.float32]) -> "SaeReading":
        """Splits [..., features + DISTANCES] into the features and the two distances that follow them."""
        return cls(
            activations=columns[..., :-DISTANCES], squared_error=columns[..., -2], squared_deviation=columns[..., -1]
        )
