"""From our exceptions to gRPC's status codes."""

from google.rpc import code_pb2, error_details_pb2, status_pb2

from steerline import wire
from steerline_data.errors import CannotWrite, SteerlineError
from steerline_server.calls.errors import NotFinite, VectorSetNotFound
from steerline_server.limits import Busy, OverLimit


class Unauthenticated(SteerlineError):
    """The call lacks the server's token."""


class OtherModel(SteerlineError):
    """The call is meant for a server with another fingerprint."""


class Stopping(SteerlineError):
    """The server takes no new calls."""


_CODES = (
    (Unauthenticated, code_pb2.UNAUTHENTICATED),
    (Stopping, code_pb2.UNAVAILABLE),
    (VectorSetNotFound, code_pb2.NOT_FOUND),
    (NotFinite, code_pb2.OUT_OF_RANGE),
    (OverLimit, code_pb2.RESOURCE_EXHAUSTED),
    (MemoryError, code_pb2.RESOURCE_EXHAUSTED),
    (CannotWrite, code_pb2.FAILED_PRECONDITION),
    (OtherModel, code_pb2.FAILED_PRECONDITION),
    (SteerlineError, code_pb2.INVALID_ARGUMENT),
)
_REASONS: dict[type, str] = {VectorSetNotFound: wire.VECTOR_SET_NOT_FOUND, Busy: wire.SERVER_BUSY}
_MESSAGE_BYTES = 1500  # it travels twice in the trailers, escaped, and clients drop those over 8 KB


def status_of(error: Exception) -> status_pb2.Status:
    code = next((code for kind, code in _CODES if isinstance(error, kind)), code_pb2.INTERNAL)
    message = str(error) if isinstance(error, SteerlineError) else f"the server failed: {type(error).__name__}: {error}"
    status = status_pb2.Status(
        code=code, message=message.encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    )
    if reason := _REASONS.get(type(error)):
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain="steerline"))
    return status
