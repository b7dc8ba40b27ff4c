from collections.abc import AsyncGenerator

from steerline_data.specs import Spec
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.scheduling.chunks import Usage


async def score_edges(backend: Backend, spec: Spec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    backend.model.require("edges")
    yield NextRows(None, 0)


async def faithfulness(backend: Backend, spec: Spec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    backend.model.require("edges")
    yield NextRows(None, 0)
