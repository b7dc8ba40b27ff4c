"""The failures that a caller can tell apart from a bad argument, and the one that no caller sees."""

from steerline_data.errors import SteerlineError


class NotFound(SteerlineError):
    """The request names something that the server does not have."""


class VectorSetNotFound(NotFound):
    """The caller should upload the set again."""


class ContextTooLong(SteerlineError):
    """A prompt does not fit in the context, alone or with the `max_tokens` that are to follow it."""

    def __init__(self, message: str, limit: int, prompt_tokens: str, max_tokens: int = 0) -> None:
        super().__init__(message)
        self.limit = limit
        self.prompt_tokens = prompt_tokens  # such as "2000" or, where counting stopped early, "over 2000"
        self.max_tokens = max_tokens


class PoolTooSmall(ContextTooLong):
    """They fit in the model's context, and not in the server's pool of keys and values."""


class NotFinite(SteerlineError):
    """The model's result holds NaN or infinity."""


class Cancelled(Exception):
    """The call was cancelled or has expired, so nobody waits for this work."""
