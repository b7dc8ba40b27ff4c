from collections.abc import AsyncGenerator

from steerline_data.specs import Spec
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.scheduling.chunks import Usage


async def logit_attribution(backend: Backend, spec: Spec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    backend.model.require("logit_attribution")
    yield NextRows(None, 0)
