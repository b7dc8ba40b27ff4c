"""From a request to the spec that the SDK made it from. The spec's own constructor checks every field."""

from collections.abc import Sequence
from dataclasses import fields

from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.cases import CaseFields, Cases
from steerline_data.edges import Edge
from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor, Sampling
from steerline_data.patching import GridPoint, HeadSets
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
    SweepSpec,
    TemplateOptions,
    TokenizeSpec,
)

_SAMPLING = [field.name for field in fields(Sampling)]
_GRID = ("vectors", "alphas", "layers", "op", "scale", "positions", "site", "heads", "sae", "features")
_STATES = ("layers", "positions", "pool", "project", "window", "site", "heads", "lens", "encode")


def tokenize_spec(message: pb.TokenizeRequest) -> TokenizeSpec:
    return TokenizeSpec(
        **wire.set_fields(message, "choices", "window", "pieces", "bos"),
        template_options=_options(message.template_options),
    )


def score_spec(message: pb.ScoreRequest) -> ScoreSpec:
    return ScoreSpec(
        **wire.set_fields(message, "choices", "values", "bos"),
        steers=wire.steers_from_wire(message.steers),
        template_options=_options(message.template_options),
    )


def sweep_spec(message: pb.SweepRequest) -> SweepSpec:
    if message.logprobs and message.no_logprobs:
        raise SteerlineError("give either logprobs or no_logprobs")
    return SweepSpec(
        _cases(message),
        **wire.set_fields(message, "choices", "values", "bos"),
        logprobs=not message.no_logprobs,
        template_options=_options(message.template_options),
    )


def loss_spec(message: pb.LossRequest) -> LossSpec:
    return LossSpec(
        _cases(message),
        **wire.set_fields(message, "on", "per_token", "window", "bos"),
        template_options=_options(message.template_options),
    )


def patch_spec(message: pb.PatchRequest) -> PatchSpec:
    return PatchSpec(
        **wire.set_fields(message, "choices", "values", "site", "layers", "heads", "positions", "method", "bos"),
        by=list(message.by),  # where it is empty, the spec's default does not apply: all is patched at once
        cells=_head_sets(message.cells),
        points=[GridPoint(**wire.set_fields(point)) for point in message.points],
        steers=wire.steers_from_wire(message.steers),
        template_options=_options(message.template_options),
    )


def attention_spec(message: pb.AttentionRequest) -> AttentionSpec:
    return AttentionSpec(
        **wire.set_fields(message, "layers", "heads", "positions", "keys", "bos"),
        steers=wire.steers_from_wire(message.steers),
        template_options=_options(message.template_options),
    )


def logit_attribution_spec(message: pb.LogitAttributionRequest) -> LogitAttributionSpec:
    return LogitAttributionSpec(
        **wire.set_fields(message, "choices", "bos"),
        steers=wire.steers_from_wire(message.steers),
        template_options=_options(message.template_options),
    )


def edge_scores_spec(message: pb.ScoreEdgesRequest) -> EdgeScoresSpec:
    return EdgeScoresSpec(
        **wire.set_fields(message, "choices", "values", "method", "bos"),
        template_options=_options(message.template_options),
    )


def faithfulness_spec(message: pb.FaithfulnessRequest) -> FaithfulnessSpec:
    return FaithfulnessSpec(
        **wire.set_fields(message, "choices", "values", "bos"),
        edges=[Edge(edge.source, edge.target, edge.input or None) for edge in message.edges],
        sizes=list(message.sizes),
        template_options=_options(message.template_options),
    )


def capture_spec(message: pb.CaptureRequest) -> CaptureSpec:
    return CaptureSpec(
        **wire.set_fields(message, *_STATES, "choices", "values", "bos"),
        steers=wire.steers_from_wire(message.steers),
        template_options=_options(message.template_options),
    )


def generate_spec(message: pb.GenerateRequest) -> GenerateSpec:
    return GenerateSpec(
        Sampling(**wire.set_fields(message, *_SAMPLING)),
        steers=wire.steers_from_wire(message.steers),
        monitors=_monitors(message.monitors),
        template_options=_options(message.template_options),
        bos=message.bos,
    )


def _options(text: str) -> TemplateOptions:
    return wire.object_from_wire(text, "template_options")


def _cases(message: pb.SweepRequest | pb.LossRequest) -> Cases:
    named: dict[str, CaseFields] = {}
    for case in message.cases:
        with error_context(f"case {case.name!r}"):
            if case.name in named:
                raise SteerlineError("an earlier case has the same name")
            system = case.system if case.HasField("system") else None
            named[case.name] = {"system": system, "steers": wire.steers_from_wire(case.steers)}
    with error_context("background"):
        background = wire.steers_from_wire(message.background)
    return Cases(**wire.set_fields(message, *_GRID), named=named or None, background=background)


def _head_sets(messages: Sequence[pb.HeadSet]) -> HeadSets:
    head_sets = {message.name: [(head.layer, head.head) for head in message.heads] for message in messages}
    if len(head_sets) < len(messages):
        raise SteerlineError("two cells have the same name")
    return head_sets


def _monitors(messages: Sequence[pb.Monitor]) -> list[Monitor]:
    monitors = []
    for index, message in enumerate(messages):
        with error_context(f"monitor {index}"):
            monitors.append(Monitor(**wire.set_fields(message)))
    return monitors
