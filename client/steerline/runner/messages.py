"""From a spec to its request, and from the replies to tables."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data import schemas
from steerline_data.specs import (
    AttentionSpec,
    CaptureSpec,
    EdgeScoresSpec,
    FaithfulnessSpec,
    GenerateSpec,
    LogitAttributionSpec,
    LossSpec,
    PatchSpec,
    ScoreSpec,
    Spec,
    SweepSpec,
    TokenizeSpec,
)
from steerline_data.store.manifest import Kind

SpecMessage = (
    pb.TokenizeRequest
    | pb.ScoreRequest
    | pb.SweepRequest
    | pb.LossRequest
    | pb.PatchRequest
    | pb.AttentionRequest
    | pb.LogitAttributionRequest
    | pb.ScoreEdgesRequest
    | pb.FaithfulnessRequest
    | pb.CaptureRequest
    | pb.GenerateRequest
)
TableReply = (
    pb.ScoreResponse
    | pb.SweepResponse
    | pb.LossResponse
    | pb.PatchResponse
    | pb.AttentionResponse
    | pb.LogitAttributionResponse
    | pb.ScoreEdgesResponse
    | pb.FaithfulnessResponse
    | pb.CaptureResponse
)


class Rpc(NamedTuple):
    name: str
    request: type[SpecMessage]


RPCS: dict[type[Spec], Rpc] = {
    TokenizeSpec: Rpc("Tokenize", pb.TokenizeRequest),
    ScoreSpec: Rpc("Score", pb.ScoreRequest),
    SweepSpec: Rpc("Sweep", pb.SweepRequest),
    LossSpec: Rpc("Loss", pb.LossRequest),
    PatchSpec: Rpc("Patch", pb.PatchRequest),
    AttentionSpec: Rpc("Attention", pb.AttentionRequest),
    LogitAttributionSpec: Rpc("LogitAttribution", pb.LogitAttributionRequest),
    EdgeScoresSpec: Rpc("ScoreEdges", pb.ScoreEdgesRequest),
    FaithfulnessSpec: Rpc("Faithfulness", pb.FaithfulnessRequest),
    CaptureSpec: Rpc("Capture", pb.CaptureRequest),
    GenerateSpec: Rpc("Generate", pb.GenerateRequest),
}
_KINDS: dict[type[TableReply], Kind] = {
    pb.SweepResponse: "sweep",
    pb.LossResponse: "loss",
    pb.PatchResponse: "patch",
    pb.AttentionResponse: "attention",
    pb.LogitAttributionResponse: "logit_attribution",
    pb.ScoreEdgesResponse: "edges",
    pb.FaithfulnessResponse: "faithfulness",
    pb.CaptureResponse: "dump",
}


def request_message(spec: Spec, layers: int, **more: object) -> SpecMessage:
    """Returns the spec's request for a model of so many layers, with `more` of the request's fields."""
    if isinstance(spec, GenerateSpec):
        spec = replace(spec, cases=None)  # each case is a call of its own, which has the case's steers
    fields = spec.describe(layers)
    fields["template_options"] = json.dumps(spec.template_options, ensure_ascii=False) if spec.template_options else ""
    if isinstance(spec, SweepSpec):
        fields["no_logprobs"] = not spec.logprobs
    return wire.message_of(RPCS[type(spec)].request, {**fields, **more})


def reply_tables(reply: TableReply, first_row: int) -> Iterator[tuple[Kind, pa.Table]]:
    """Yields the reply's table, if it has one, with the kind of folder that it belongs in."""
    if isinstance(reply, pb.ScoreResponse):
        yield "score", _score_table(reply, first_row)
    elif reply.arrow:
        yield _KINDS[type(reply)], wire.table_from_wire(reply.arrow)
    elif isinstance(reply, pb.CaptureResponse) and reply.scores:
        yield "score", wire.table_from_wire(reply.scores)


def _score_table(reply: pb.ScoreResponse, first_row: int) -> pa.Table:
    records = [
        {
            "row": row,
            "id": result.id,
            "probs": list(result.probs),
            "logprobs": list(result.logprobs),
            "mass": result.mass,
            "expected": result.expected if result.HasField("expected") else None,
        }
        for row, result in enumerate(reply.results, first_row)
    ]
    return pa.Table.from_pylist(records, schemas.SCORE)
