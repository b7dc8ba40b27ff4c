"""How a call ended, by gRPC's names for its statuses. The log and the metrics use them for every transport."""

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_server.errors import NotFinite, NotFound
from steerline_server.limits import OverLimit
from steerline_server.transport.admission import OtherModel, Stopping, Unauthenticated

_OUTCOMES = (
    (Unauthenticated, "UNAUTHENTICATED"),
    (Stopping, "UNAVAILABLE"),
    (NotFound, "NOT_FOUND"),
    (NotFinite, "OUT_OF_RANGE"),
    (OverLimit, "RESOURCE_EXHAUSTED"),
    (MemoryError, "RESOURCE_EXHAUSTED"),
    (CannotWrite, "FAILED_PRECONDITION"),
    (OtherModel, "FAILED_PRECONDITION"),
    (SteerlineError, "INVALID_ARGUMENT"),
)


def outcome_of(error: Exception) -> str:
    return next((outcome for kind, outcome in _OUTCOMES if isinstance(error, kind)), "INTERNAL")


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, SteerlineError) else f"the server failed: {type(error).__name__}: {error}"
