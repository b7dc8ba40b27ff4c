"""How often and how strongly each feature is active, over a whole dump."""

import numpy as np

from steerline_data.features.stretches import Stretch


class Totals:
    """Adds up a dump's stretches, without position 0. Its arrays end at the last feature that has been active."""

    def __init__(self) -> None:
        self.tokens = 0
        self.has_neighbours = False  # whether any two tokens follow one another in a text
        self._counts = np.zeros(0, np.int64)  # [features]: of the tokens on which each is active
        self._sums = np.zeros(0, np.float64)  # [features]
        self._maxima = np.zeros(0, np.float32)  # [features]

    def add(self, stretch: Stretch) -> None:
        self.tokens += int(np.count_nonzero(stretch.owned & (stretch.positions > 0)))
        self.has_neighbours |= bool((np.diff(stretch.places) == 1).any())
        active = stretch.active()
        active = active.take(stretch.owned[active.tokens])
        self._make_room(int(active.features.max(initial=-1)) + 1)
        self._counts += np.bincount(active.features, minlength=len(self._counts))
        self._sums += np.bincount(active.features, active.activations, minlength=len(self._sums))
        np.maximum.at(self._maxima, active.features, active.activations)

    def count(self, feature: int) -> int:
        return int(self._counts[feature]) if feature < len(self._counts) else 0

    def mean(self, feature: int) -> float:
        """Returns the mean over all tokens, also those on which the feature is not active."""
        return float(self._sums[feature]) / self.tokens if self.count(feature) else 0.0

    def max(self, feature: int) -> float:
        return float(self._maxima[feature]) if self.count(feature) else 0.0

    def top(self, count: int) -> list[int]:
        """Returns the features with the highest means, in the order of the dump's summary."""
        ranked = np.argsort(-self._sums, kind="stable")[:count]
        return [int(feature) for feature in ranked if self._counts[feature]]

    def _make_room(self, features: int) -> None:
        added = (0, max(features - len(self._counts), 0))
        self._counts = np.pad(self._counts, added)
        self._sums = np.pad(self._sums, added)
        self._maxima = np.pad(self._maxima, added)
