"""The errors and warnings that are meant for users."""

from collections.abc import Iterator
from contextlib import contextmanager


class SteerlineError(Exception):
    """Something that the user can put right. The message names the cause and, where there is one, the remedy."""


class CannotWrite(SteerlineError):
    """The output's folder or disk cannot take it."""


class NotLearned(SteerlineError):
    """No step of training lowered the held-out loss."""


class LowMassWarning(UserWarning):
    """The model gives the choices almost no probability, so that their normalised scores mean little."""


class ChanceWarning(UserWarning):
    """A fitted vector's held-out score may be luck."""


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Puts the item or field at fault in front of an error's message."""
    try:
        yield
    except SteerlineError as error:
        error.args = (f"{subject}: {error}",)
        raise


def check_format(stored: object, newest: int, subject: object) -> None:
    """Refuses a stored format that this release does not know."""
    if str(stored) not in {str(version) for version in range(1, newest + 1)}:
        raise SteerlineError(
            f"{subject} has format version {stored}, and this Steerline reads up to {newest}; upgrade Steerline"
        )
