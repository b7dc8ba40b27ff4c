"""Failures in OpenAI's shape, with the statuses, codes and words that its clients look for."""

from steerline_data.errors import SteerlineError
from steerline_server.errors import ContextTooLong, PoolTooSmall
from steerline_server.limits import Busy
from steerline_server.transport.http.guards import Refused
from steerline_server.transport.outcomes import message_of, outcome_of

_STATUSES = {"UNAUTHENTICATED": 401, "NOT_FOUND": 404, "UNAVAILABLE": 503, "INTERNAL": 500}
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 500: "server_error"}


class BadField(SteerlineError):
    """A field of the request cannot be honoured. The reply names it as its `param`."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


def status_of(error: Exception) -> int:
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, Busy):
        return 429
    return _STATUSES.get(outcome_of(error), 400)


def body_of(error: Exception) -> dict[str, object]:
    if isinstance(error, ContextTooLong):
        return error_body(400, _too_long(error), code="context_length_exceeded")
    field = error.field if isinstance(error, BadField) else None
    return error_body(status_of(error), message_of(error), field)


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, object]:
    kind = _TYPES.get(min(status, 500), "invalid_request_error")
    return {"error": {"message": message[:2000], "type": kind, "param": param, "code": code or str(status)}}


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
