"""What each call asks for, less its prompts: the SDK's arguments, the request's fields and the manifest's `request`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    JsonValue,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from steerline_data.cases import Cases
from steerline_data.edges import Edge
from steerline_data.errors import SteerlineError, error_context
from steerline_data.field_types import (
    ChoiceTexts,
    ChoiceValues,
    Flag,
    HeadList,
    Index,
    LayerList,
    PositionsText,
    SaeOrName,
    SiteName,
    WholeNumber,
)
from steerline_data.generating import Monitor, Sampling
from steerline_data.json_values import json_copy
from steerline_data.layers import INDEX_LIMIT, model_layers
from steerline_data.patching import GridPoint, HeadSets, parse_head_sets
from steerline_data.positions import Positions, Spans, parse_positions
from steerline_data.sae import name_of
from steerline_data.sites import DEFAULT_SITE, SITES_WITH_HEADS, STREAM, check_heads, described_site, space_of
from steerline_data.steer import Steer, SteerList
from steerline_data.validation import checked_as, list_of, one_of, record, refusal, such_that

TemplateOptions = Mapping[str, object] | None
_AXES = ("layer", "head", "neuron", "position")  # by which a patch may be laid out
ESTIMATING_METHODS = ("gradient", "integrated")
MOST_CIRCUIT_EDGES = 100_000  # so many fit a request
MOST_CIRCUIT_SIZES = 64
_MOST_LENS_TOKENS = 100


def _as_json_object(options: Mapping[str, object] | None) -> dict[str, JsonValue]:
    with error_context("template_options"):
        copied = json_copy(options or {})
        try:
            json.dumps(copied, allow_nan=False, ensure_ascii=False).encode()
        except ValueError as error:  # NaN, or half of a surrogate pair
            raise SteerlineError(f"it is not valid JSON ({error})") from None
    return copied


def _split_axes(given: object) -> object:
    """Reads `"layer,position"` as a list."""
    if isinstance(given, str):
        return [axis.strip() for axis in given.split(",") if axis]
    return given


def _in_the_order_of_axes(chosen: Sequence[str]) -> tuple[str, ...]:
    if unknown := [axis for axis in chosen if axis not in _AXES]:
        raise SteerlineError(f"by takes any of {', '.join(_AXES)}; not {unknown[0]!r:.40}")
    return tuple(axis for axis in _AXES if axis in chosen)


_TemplateOptions = Annotated[
    TemplateOptions,
    checked_as(InstanceOf[Mapping[str, object]] | None),
    refusal("template_options must be a dict, not {given!r:.60}"),
    AfterValidator(_as_json_object),
]
_Axes = Annotated[
    str | Sequence[str], list_of(str, "names"), BeforeValidator(_split_axes), AfterValidator(_in_the_order_of_axes)
]
_Pool = Annotated[str, such_that(lambda pool: pool == "mean"), refusal("pool {given!r} is unknown; use mean")]
_NOT_A_WINDOW = refusal("window must be 2 or more tokens, not {given!r}")
_Window = Annotated[WholeNumber, Field(ge=2, lt=INDEX_LIMIT), _NOT_A_WINDOW]
_LensTokens = Annotated[
    WholeNumber,
    Field(ge=1, le=_MOST_LENS_TOKENS),
    refusal(f"lens is a number of tokens from 1 to {_MOST_LENS_TOKENS}, not {{given!r:.40}}"),
]
_LENS_TOKENS = TypeAdapter[int](_LensTokens, config=ConfigDict(strict=True))


@record(kw_only=True)
class Spec:
    template_options: _TemplateOptions = field(default_factory=dict, hash=False)
    bos: Flag = False  # each text is led by the model's start token

    def describe(self, layers: int) -> dict[str, object]:
        """Returns the fields, fit to store as JSON, with their defaults spelled out for a model of so many layers."""
        described: dict[str, object] = {"template_options": self.template_options}
        if self.bos:
            described["bos"] = True
        return described


@record(kw_only=True)
class TokenizeSpec(Spec):
    choices: ChoiceTexts = ()
    window: Annotated[WholeNumber, _NOT_A_WINDOW] | None = None
    pieces: Flag = False

    def describe(self, layers: int) -> dict[str, object]:
        return {
            "template_options": self.template_options,
            "bos": self.bos,
            "choices": self.choices,
            "window": self.window,
            "pieces": self.pieces,
        }


@record(kw_only=True)
class ScoreSpec(Spec):
    choices: ChoiceTexts = ()
    values: ChoiceValues = ()
    steers: SteerList = ()

    def describe(self, layers: int) -> dict[str, object]:
        return {
            "choices": self.choices,
            "values": self.values,
            "steers": [steer.describe(layers) for steer in self.steers],
            **super().describe(layers),
        }


@record()
class CaptureSpec(ScoreSpec):
    """Which states to read, and as what. With choices, the same pass is scored too."""

    layers: LayerList = "all"
    positions: PositionsText | None = None
    pool: _Pool | None = None
    project: Annotated[Sequence[str], list_of(str, "vectors' names")] = ()
    window: _Window | None = None
    _: KW_ONLY
    site: SiteName = DEFAULT_SITE
    heads: HeadList = ()
    lens: _LensTokens | None = None
    encode: SaeOrName | None = None

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        check_heads(self.heads, self.site)
        if self.window:
            _check_no_spans(self.parsed_positions(), self.steers)
        readouts = [readout for readout in (self.project, self.lens, self.encode) if readout]
        if len(readouts) > 1:
            raise SteerlineError("give only one of project, lens and encode")
        if self.lens and self.pool and self.window:
            raise SteerlineError("the lens cannot read a mean over several windows; leave the pool or the window out")
        if self.lens and space_of(self.site) != STREAM:
            raise SteerlineError(f"the lens reads the residual stream, and {self.site!r} is not in it")
        if self.encode and (self.layers != "all" or self.site != DEFAULT_SITE):
            raise SteerlineError("an SAE has its own site and layer; leave layers and site out")
        return self

    @property
    def where(self) -> str:
        """Returns the positions, with their default filled in."""
        if self.positions is not None:
            return self.positions
        return "all" if self.pool else "last"

    @property
    def sae_name(self) -> str | None:
        return name_of(self.encode)

    def parsed_positions(self) -> Positions:
        return parse_positions(self.where, skip_sink=bool(self.pool))

    def describe(self, layers: int) -> dict[str, object]:
        described = {
            "layers": () if self.encode else model_layers(self.layers, layers),
            "positions": self.where,
            "pool": self.pool,
            "project": self.project,
            "window": self.window,
            **described_site(self.site, self.heads),
        }
        if self.lens:
            described["lens"] = self.lens
        if self.sae_name:
            described["encode"] = self.sae_name
        return described | super().describe(layers)


@record()
class CasesSpec(Spec):
    cases: InstanceOf[Cases]

    @property
    def steers(self) -> list[Steer]:
        return self.cases.steers

    def describe(self, layers: int) -> dict[str, object]:
        return self.cases.describe(layers) | super().describe(layers)


@record(kw_only=True)
class SweepSpec(CasesSpec):
    choices: ChoiceTexts = ()
    values: ChoiceValues = ()
    logprobs: Flag = True

    @model_validator(mode="after")
    def _check_has_cases(self) -> Self:
        if not self.cases.is_grid and not self.cases.named:
            raise SteerlineError("a sweep needs at least one vector and one alpha, or else cases")
        return self

    def describe(self, layers: int) -> dict[str, object]:
        return {"choices": self.choices, "values": self.values, "logprobs": self.logprobs, **super().describe(layers)}


@record(kw_only=True)
class LossSpec(CasesSpec):
    on: PositionsText = "1:"
    per_token: Flag = False
    window: _Window | None = None

    @model_validator(mode="after")
    def _check_on(self) -> Self:
        if parse_positions(self.on).from_reply:
            raise SteerlineError(
                f"on={self.on!r} would count tokens outside the reply, since reply is a position to steer at; "
                "the reply's own tokens are @reply"
            )
        return self

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window:
            positions = parse_positions(self.on)
            _check_no_spans(positions, self.steers)
            if self.cases.prompted:
                raise SteerlineError("a system prompt would reach only a text's first window; leave the window out")
            with error_context(f"on counts in each window of {self.window} tokens"):
                positions.check(self.window)
        return self

    def predicted(self, length: int, spans: Spans) -> list[int]:
        """Returns the positions whose tokens count. Nothing predicts the first, so a short text may have none."""
        positions = parse_positions(self.on)
        chosen = set().union(*positions.bound(spans).ranges(length))
        # A span that happens to be one text's first word is no mistake in `on`.
        if chosen == {0} and length > 1 and not positions.spans:
            raise SteerlineError(f"on={self.on!r} selects only the first token, which nothing predicts")
        return sorted(chosen - {0})

    def predicted_under_a_system(self, length: int, spans: Spans) -> list[int]:
        """Does `predicted` for a case with a system prompt, which must have a token to count as its baseline does."""
        if predicted := self.predicted(length, spans):
            return predicted
        raise SteerlineError(f"on={self.on!r} selects none of its {length} tokens under that system prompt; use @reply")

    def describe(self, layers: int) -> dict[str, object]:
        described: dict[str, object] = {"on": self.on, "per_token": self.per_token}
        if self.window:
            described["window"] = self.window
        return described | super().describe(layers)


@record(kw_only=True)
class PairSpec(Spec):
    """A call whose prompts each have a source, and whose choices follow both."""

    choices: ChoiceTexts = ()
    values: ChoiceValues = ()

    def describe(self, layers: int) -> dict[str, object]:
        return {"choices": self.choices, "values": self.values, **super().describe(layers)}


@record(kw_only=True)
class PatchSpec(PairSpec):
    site: SiteName = DEFAULT_SITE
    by: _Axes = ("layer", "position")
    layers: LayerList = "all"
    heads: HeadList = ()
    positions: PositionsText | None = None
    steers: SteerList = ()  # act on every run, the source's too
    method: Annotated[str, one_of(("exact", *ESTIMATING_METHODS))] = "exact"
    cells: Annotated[HeadSets, PlainValidator(parse_head_sets)] = field(default_factory=dict, hash=False)
    points: Annotated[Sequence[GridPoint], list_of(InstanceOf[GridPoint], "points")] = ()  # if any, only these are run

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.site not in SITES_WITH_HEADS and ("head" in self.by or self.cells):
            subject = "cells go" if self.cells else "by 'head' goes"
            raise SteerlineError(f"{subject} with the site 'heads', 'q', 'k' or 'v', not {self.site!r}")
        check_heads(self.heads, self.site)
        if self.cells and (self.layers != "all" or self.heads or set(self.by) - {"position"}):
            raise SteerlineError(
                "cells name their own layers and heads; leave those out, and let by be position or nothing"
            )
        return self

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if "neuron" in self.by and self.site != "neurons":
            raise SteerlineError(f"by 'neuron' goes with the site 'neurons', not {self.site!r}")
        if "neuron" in self.by and not self.is_estimated and not self.points:
            raise SteerlineError("there are too many neurons to run each; use the method 'gradient' or 'integrated'")
        if self.is_estimated and (self.cells or self.points):
            raise SteerlineError(f"{'cells' if self.cells else 'points'} are always run exactly; leave the method out")
        return self

    @property
    def is_estimated(self) -> bool:
        return self.method != "exact"

    def describe(self, layers: int) -> dict[str, object]:
        described: dict[str, object] = {
            "site": self.site,
            "by": self.by,
            "heads": self.heads,
            "positions": self.positions,
            "layers": () if self.cells else model_layers(self.layers, layers),
            "steers": [steer.describe(layers) for steer in self.steers],
        }
        if self.is_estimated:
            described["method"] = self.method
        if self.cells:
            described["cells"] = [
                {"name": name, "heads": [{"layer": layer, "head": head} for layer, head in heads]}
                for name, heads in self.cells.items()
            ]
        if self.points:
            described["points"] = [point.describe() for point in self.points]
        return described | super().describe(layers)


@record(kw_only=True)
class EdgeScoresSpec(PairSpec):
    method: Annotated[str, one_of(ESTIMATING_METHODS)] = "integrated"

    def describe(self, layers: int) -> dict[str, object]:
        return {"method": self.method, **super().describe(layers)}


@record(kw_only=True)
class FaithfulnessSpec(PairSpec):
    """Each of `sizes` is a circuit, of so many of the first `edges`."""

    edges: Annotated[Sequence[Edge], list_of(InstanceOf[Edge], "edges")]
    sizes: Annotated[Sequence[int], list_of(Index, "numbers of edges")]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not 1 <= len(self.sizes) <= MOST_CIRCUIT_SIZES:
            raise SteerlineError(f"give from 1 to {MOST_CIRCUIT_SIZES} sizes, not {len(self.sizes)}")
        if len(self.edges) > MOST_CIRCUIT_EDGES:
            raise SteerlineError(f"a circuit may have up to {MOST_CIRCUIT_EDGES} edges, not {len(self.edges)}")
        if max(self.sizes) > len(self.edges):
            raise SteerlineError(f"the size {max(self.sizes)} is more than the {len(self.edges)} edges that there are")
        return self

    def describe(self, layers: int) -> dict[str, object]:
        return {"edges": [edge._asdict() for edge in self.edges], "sizes": self.sizes, **super().describe(layers)}


@record(kw_only=True)
class AttentionSpec(Spec):
    layers: LayerList = "all"
    heads: HeadList = ()
    positions: PositionsText = "last"  # the tokens that attend
    keys: PositionsText | None = None  # with these, each row's weights on them are summed
    steers: SteerList = ()

    def positions_and_keys(self) -> list[Positions]:
        """Returns the positions that attend and then, if it has any, the keys."""
        attending = parse_positions(self.positions)
        if not self.keys:
            return [attending]
        return [attending, parse_positions(self.keys)]

    def describe(self, layers: int) -> dict[str, object]:
        return {
            "layers": model_layers(self.layers, layers),
            "heads": self.heads,
            "positions": self.positions,
            "keys": self.keys,
            "steers": [steer.describe(layers) for steer in self.steers],
            **super().describe(layers),
        }


@record(kw_only=True)
class LogitAttributionSpec(Spec):
    choices: ChoiceTexts = ()
    steers: SteerList = ()

    def describe(self, layers: int) -> dict[str, object]:
        steers = [steer.describe(layers) for steer in self.steers]
        return {"choices": self.choices, "steers": steers, **super().describe(layers)}


@record()
class GenerateSpec(Spec):
    """Over several prompts, each row has a seed of its own, which its cases share."""

    sampling: InstanceOf[Sampling]
    steers: SteerList = ()
    monitors: Annotated[Sequence[Monitor], list_of(InstanceOf[Monitor], "Monitor objects")] = ()
    cases: InstanceOf[Cases] | None = None  # with these, the table has a row and the columns for each

    @model_validator(mode="after")
    def _check_steers_or_cases(self) -> Self:
        if self.steers and self.cases and self.cases.change_anything:
            raise SteerlineError("give either steers, or cases or a grid; a steer for every case is their background")
        return self

    def seed(self, row: int) -> int | None:
        return self.sampling.seed_of("row", row)

    def describe(self, layers: int) -> dict[str, object]:
        described = self.sampling.describe()
        described["steers"] = [steer.describe(layers) for steer in self.steers]
        described["monitors"] = [monitor.describe() for monitor in self.monitors]
        if self.cases:
            described |= self.cases.describe(layers)
        return described | super().describe(layers)


CircuitSpec = EdgeScoresSpec | FaithfulnessSpec
# The specs that run the model.
RunSpec = (
    ScoreSpec
    | CaptureSpec
    | SweepSpec
    | LossSpec
    | PatchSpec
    | AttentionSpec
    | LogitAttributionSpec
    | CircuitSpec
    | GenerateSpec
)


def choices_of(spec: Spec) -> Sequence[str]:
    if isinstance(spec, ScoreSpec | SweepSpec | PairSpec | LogitAttributionSpec | TokenizeSpec):
        return spec.choices
    return ()


def values_of(spec: Spec) -> Sequence[float]:
    return spec.values if isinstance(spec, ScoreSpec | SweepSpec | PairSpec) else ()


def steers_of(spec: Spec) -> list[Steer]:
    """Lists a spec's steers and those of its cases, where a grid's first vector and alpha stand for the others."""
    if not isinstance(spec, RunSpec) or isinstance(spec, CircuitSpec):
        return []
    if isinstance(spec, GenerateSpec) and spec.cases:
        return [*spec.steers, *spec.cases.steers]
    return list(spec.steers)


def monitors_of(spec: Spec) -> Sequence[Monitor]:
    return spec.monitors if isinstance(spec, GenerateSpec) else ()


def cases_in(spec: Spec) -> Cases:
    """Returns the spec's cases, which are none for a call that takes none."""
    cases = spec.cases if isinstance(spec, CasesSpec | GenerateSpec) else None
    return cases or Cases()


def window_of(spec: Spec) -> int | None:
    return spec.window if isinstance(spec, CaptureSpec | LossSpec | TokenizeSpec) else None


def _check_no_spans(read: Positions, steers: Sequence[Steer]) -> None:
    """Refuses spans in a spec that cuts its prompts into windows."""
    if read.needs_spans or any(steer.parsed_positions().needs_spans for steer in steers):
        raise SteerlineError(
            "positions count in each window, so they cannot name a span or the reply; leave the window out"
        )


def check_acts_before(positions: Positions, length: int, end: int) -> None:
    """Refuses a steer that cannot change a loss, whose last token that counts is at `end`."""
    if positions.resolve(length)[0] >= end:
        raise SteerlineError(
            f"a steer at positions {positions.text!r} would change nothing: no token whose prediction counts comes "
            "after it; steer earlier tokens"
        )


def check_lens(count: object) -> int:
    """Returns the number of tokens that a lens lists, if it is within bounds."""
    return _LENS_TOKENS.validate_python(count)
