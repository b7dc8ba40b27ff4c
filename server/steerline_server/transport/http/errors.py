"""Failures in OpenAI's shape, with the statuses, codes and words that its clients look for."""

from http import HTTPStatus

from steerline_data.errors import SteerlineError
from steerline_server.errors import ContextTooLong, PoolTooSmall
from steerline_server.limits import Busy
from steerline_server.transport.http.guards import Refused
from steerline_server.transport.http.reply_shapes import ErrorJson
from steerline_server.transport.outcomes import message_of, outcome_of

_STATUS_BY_OUTCOME = {
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "INTERNAL": HTTPStatus.INTERNAL_SERVER_ERROR,
}
_TYPE_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "server_error",
}
_LONGEST_MESSAGE = 2000  # characters


class BadField(SteerlineError):
    """A field of the request cannot be honoured. The reply names it as its `param`."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


def status_of(error: Exception) -> int:
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, Busy):
        return HTTPStatus.TOO_MANY_REQUESTS
    return _STATUS_BY_OUTCOME.get(outcome_of(error), HTTPStatus.BAD_REQUEST)


def body_of(error: Exception) -> ErrorJson:
    if isinstance(error, ContextTooLong):
        return error_body(HTTPStatus.BAD_REQUEST, _too_long(error), code="context_length_exceeded")
    field = error.field if isinstance(error, BadField) else None
    return error_body(status_of(error), message_of(error), field)


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> ErrorJson:
    kind = _TYPE_BY_STATUS.get(status, "invalid_request_error")
    return {"error": {"message": message[:_LONGEST_MESSAGE], "type": kind, "param": param, "code": code or str(status)}}


def _too_long(error: ContextTooLong) -> str:
    """Returns a message that starts as OpenAI's and vLLM's do, since LiteLLM and Inspect know it by those words."""
    asked = f"your prompt has {error.prompt_tokens} tokens"
    remedy = "reduce the length of the prompt or the messages"
    if error.max_tokens:
        asked += f", and you requested {error.max_tokens} more"
        remedy += ", or lower max_tokens"
    if isinstance(error, PoolTooSmall):
        remedy += ", or serve with more --kv-cache-bytes"
    return f"This model's maximum context length is {error.limit} tokens. However, {asked}. Please {remedy}."
