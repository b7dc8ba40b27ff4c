"""Adam on one vector for each layer, with steps that are sized by each layer's states."""

import math

import numpy as np
from numpy.typing import NDArray

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.999
_EPSILON = 1e-8


class Adam:
    """Starts from zero. It works in each layer's own unit, so one learning rate suits every layer and model.

    Adam's first step moves each coordinate by the learning rate. With a unit of norm / sqrt(hidden), a lone vector then
    moves by that share of the states' norm. Vectors at several layers add up along the stream, so they share the step.
    """

    def __init__(self, norms: NDArray[np.float64], hidden: int, learning_rate: float) -> None:
        """`norms` is [layers]: the typical norm of the states that each vector is added to."""
        self._units = norms[:, None] / math.sqrt(hidden)  # [layers, 1]
        self._rate = learning_rate / math.sqrt(len(norms))
        self._steps = 0
        self._parameters = np.zeros((len(norms), hidden))
        self._mean = np.zeros_like(self._parameters)
        self._mean_square = np.zeros_like(self._parameters)

    def step(self, gradient: NDArray[np.float64]) -> NDArray[np.float32]:
        """Takes the loss's gradient by the vectors, [layers, hidden], and returns the next vectors."""
        by_parameters = gradient * self._units
        self._steps += 1
        self._mean += (1 - _MEAN_DECAY) * (by_parameters - self._mean)
        self._mean_square += (1 - _SQUARE_DECAY) * (by_parameters**2 - self._mean_square)
        mean = self._mean / (1 - _MEAN_DECAY**self._steps)
        mean_square = self._mean_square / (1 - _SQUARE_DECAY**self._steps)
        self._parameters -= self._rate * mean / (np.sqrt(mean_square) + _EPSILON)
        with np.errstate(over="ignore"):  # an infinite vector gives a loss that is reported as diverged
            return (self._parameters * self._units).astype(np.float32)
