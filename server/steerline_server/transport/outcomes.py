"""How a call ended, by gRPC's names for its statuses. The log and the metrics use them for every transport."""

from steerline_data.errors import CannotWrite, NotLearned, SteerlineError
from steerline_server.errors import NotFinite, NotFound
from steerline_server.limits import OverLimit
from steerline_server.transport.admission import OtherModel, Stopping, Unauthenticated

# An error has the outcome of the first class here that it is an instance of.
_OUTCOMES = (
    (Unauthenticated, "UNAUTHENTICATED"),
    (Stopping, "UNAVAILABLE"),
    (NotFound, "NOT_FOUND"),
    (NotFinite, "OUT_OF_RANGE"),
    (NotLearned, "OUT_OF_RANGE"),
    (OverLimit, "RESOURCE_EXHAUSTED"),
    (MemoryError, "RESOURCE_EXHAUSTED"),
    (CannotWrite, "FAILED_PRECONDITION"),
    (OtherModel, "FAILED_PRECONDITION"),
    (SteerlineError, "INVALID_ARGUMENT"),
)


def outcome_of(error: Exception) -> str:
    for kind, outcome in _OUTCOMES:
        if isinstance(error, kind):
            return outcome
    return "INTERNAL"


def message_of(error: Exception) -> str:
    if isinstance(error, SteerlineError):
        return str(error)
    return f"the server failed: {type(error).__name__}: {error}"
