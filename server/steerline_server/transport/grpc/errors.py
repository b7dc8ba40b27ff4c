"""From our exceptions to gRPC's status codes."""

from google.rpc import code_pb2, error_details_pb2, status_pb2

from steerline import wire
from steerline_data.errors import NotLearned
from steerline_server.errors import VectorSetNotFound
from steerline_server.limits import Busy
from steerline_server.transport.outcomes import message_of, outcome_of

_REASONS: dict[type[Exception], str] = {
    VectorSetNotFound: wire.VECTOR_SET_NOT_FOUND,
    Busy: wire.SERVER_BUSY,
    NotLearned: wire.NOT_LEARNED,
}
_MESSAGE_BYTES = 1500  # a message travels twice in the trailers, escaped, and clients drop those over 8 KB


def status_of(error: Exception) -> status_pb2.Status:
    message = message_of(error).encode(errors="replace")
    shortened = message[:_MESSAGE_BYTES].decode(errors="ignore")  # the cut may fall inside a character
    status = status_pb2.Status(code=code_pb2.Code.Value(outcome_of(error)), message=shortened)
    if reason := _REASONS.get(type(error)):
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain="steerline"))
    return status
