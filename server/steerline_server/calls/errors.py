"""The failures that a caller can tell apart from a bad argument."""

from steerline_data.errors import SteerlineError


class VectorSetNotFound(SteerlineError):
    """The caller should upload the set again."""


class NotFinite(SteerlineError):
    """The model's result holds NaN or infinity."""
