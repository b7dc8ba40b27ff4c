"""Splitting contrastive pairs for cross-validation."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError


def assign_folds(pairs: Sequence[Iterable[Hashable]], k: int, seed: int) -> NDArray[np.int64]:
    """Each pair's fold, from 0 to k-1. Pairs that share a text, directly or through others, share a fold."""
    leader = list(range(len(pairs)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_use: dict[Hashable, int] = {}
    for index, texts in enumerate(pairs):
        for text in texts:
            leader[find(index)] = find(first_use.setdefault(text, index))
    roots, group, sizes = np.unique([find(i) for i in range(len(pairs))], return_inverse=True, return_counts=True)
    if len(roots) < k:
        raise SteerlineError(f"{k} folds need {k} or more examples that share no text, and there are {len(roots)}")
    fold, filled = np.empty(len(roots), np.int64), np.zeros(k, np.int64)
    for chosen in sorted(np.random.default_rng(seed).permutation(len(roots)), key=lambda g: -sizes[g]):
        fold[chosen] = filled.argmin()
        filled[fold[chosen]] += sizes[chosen]
    return fold[group]
