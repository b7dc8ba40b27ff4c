"""The failures that a caller can tell apart from a bad argument."""

from steerline_data.errors import SteerlineError


class VectorSetNotFound(SteerlineError):
    """The caller should upload the set again."""


class NotFinite(SteerlineError):
    """The model's result holds NaN or infinity."""


class OverLimit(SteerlineError):
    """The request is past one of the server's stated limits."""


class CannotWrite(SteerlineError):
    """The server has nowhere to put this dump."""
