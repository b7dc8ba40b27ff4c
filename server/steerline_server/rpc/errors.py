"""From our exceptions to gRPC's status codes."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from steerline import wire
from steerline_data.errors import SteerlineError
from steerline_server.calls.errors import CannotWrite, NotFinite, OverLimit, VectorSetNotFound

_CODES = (
    (VectorSetNotFound, code_pb2.NOT_FOUND),
    (NotFinite, code_pb2.OUT_OF_RANGE),
    (OverLimit, code_pb2.RESOURCE_EXHAUSTED),
    (CannotWrite, code_pb2.FAILED_PRECONDITION),
    (SteerlineError, code_pb2.INVALID_ARGUMENT),
)
_MESSAGE_BYTES = 1500  # it travels twice in the trailers, escaped, and clients drop those over 8 KB


@asynccontextmanager
async def reported(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        code = next((code for kind, code in _CODES if isinstance(error, kind)), code_pb2.INTERNAL)
        message = str(error)
        if code == code_pb2.INTERNAL:
            logging.getLogger("steerline").exception("a call failed")
            message = f"the server failed: {type(error).__name__}: {error}"
        status = status_pb2.Status(code=code, message=message.encode()[:_MESSAGE_BYTES].decode(errors="ignore"))
        if isinstance(error, VectorSetNotFound):
            status.details.add().Pack(error_details_pb2.ErrorInfo(reason=wire.VECTOR_SET_NOT_FOUND, domain="steerline"))
        await context.abort_with_status(rpc_status.to_status(status))
