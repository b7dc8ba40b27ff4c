"""The subspace that some vectors span."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RANK_TOLERANCE = 1e-5  # a singular value below this share of the largest is float32's rounding


def orthonormal_basis(units: ArrayLike) -> NDArray[np.float32]:
    """Returns orthonormal rows [rank, width] that span the unit vectors [vectors, width]."""
    _, singular_values, basis = np.linalg.svd(np.asarray(units, np.float64), full_matrices=False)
    return np.asarray(basis[singular_values > _RANK_TOLERANCE * singular_values[0]], np.float32)
