"""`extra_args["steerline"]`, or `vllm_xargs.steerline`: a request's own steers, monitors and vectors."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Strict, ValidationError

from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor, monitor_from_fields
from steerline_data.layers import model_layers
from steerline_data.positions import Positions
from steerline_data.steer import Steer, steer_from_fields
from steerline_data.vectors import Vectors
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.vector_resolver import check_fits

KEY = "steerline"
_SHAPE = (
    '{"steers": [...]} or {"monitors": [...]} or both, with "vectors": {NAME: {LAYER: [numbers]}} if it brings its own'
)

_MOST_LAYER_DIGITS = 8  # a longer key is no layer's number, and is refused as it stands
_Members = Annotated[list[object], Strict()] | Annotated[tuple[object, ...], Strict()]


class _SpecOutline(BaseModel):
    """The outline of a spec. `Steer`, `Monitor` and `Vectors` check their own members."""

    model_config = ConfigDict(extra="forbid")

    steers: _Members = ()
    monitors: _Members = ()
    vectors: object = None


class RequestSpec(NamedTuple):
    steers: Sequence[Steer] = ()
    monitors: Sequence[Monitor] = ()
    sets: Sequence[Vectors] = ()  # the one vector set that it brings, or none


def read_spec(given: object, model: ModelInfo) -> RequestSpec:
    spec = _parse(given)
    if not spec.model_fields_set & {"steers", "monitors"}:
        raise SteerlineError(f"it must be {_SHAPE}")
    steers = []
    for index, steer in enumerate(spec.steers):
        with error_context(f"steer {index}"):
            steers.append(steer if isinstance(steer, Steer) else steer_from_fields(steer))
    monitors = []
    for index, monitor in enumerate(spec.monitors):
        with error_context(f"monitor {index}"):
            monitors.append(monitor if isinstance(monitor, Monitor) else monitor_from_fields(monitor))
    if spec.vectors in (None, {}):
        return RequestSpec(steers, monitors)
    with error_context("vectors"):
        vectors = check_fits(_inline_vectors(spec.vectors, model), model)
    return RequestSpec(steers, monitors, [vectors])


def check_scorable(steers: Sequence[Steer]) -> None:
    """Refuses steers that count from the prompt's end, for a request that asks for the prompt's own logprobs.

    A harness sends a context and its continuation as one prompt, so such a steer would miss the tokens that it scores.
    """
    for index, steer in enumerate(steers):
        positions = steer.parsed_positions()
        if positions.counts_from_the_end and not _takes_all_after_the_first(positions):
            raise SteerlineError(
                f"steer {index} is at positions {steer.positions!r}, which depend on where the context ends, and a "
                "request for a prompt's logprobs does not say that; steer at 'all', at '1:,answer' for all but the "
                "first token, or at fixed positions such as '2:8', or use Steerline's own sweep"
            )


def _takes_all_after_the_first(positions: Positions) -> bool:
    """Returns whether they take every token from position 1 on, in the prompt and after it, as '1:,answer' does."""
    covers_prompt = any(start in (None, 0, 1) and stop is None for start, stop in positions.slices)
    return covers_prompt and positions.after_prompt


def _parse(given: object) -> _SpecOutline:
    if isinstance(given, str):  # vLLM's `vllm_xargs` carries no nested values
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise SteerlineError(f"it is not JSON: {error}") from None
    try:
        return _SpecOutline.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        if first["type"] in ("extra_forbidden", "invalid_key"):
            [name] = first["loc"]
            raise SteerlineError(f"it has no field {name!r:.40}; it must be {_SHAPE}") from None
        raise SteerlineError(f"it must be {_SHAPE}") from None


def _inline_vectors(given: object, model: ModelInfo) -> Vectors:
    if isinstance(given, Vectors):
        return given
    if not isinstance(given, Mapping) or any(isinstance(vector, str) for vector in given.values()):
        raise SteerlineError("give {NAME: {LAYER: [numbers]}}; files are named when the server starts")
    vectors = dict(given)
    for name, vector in given.items():
        if isinstance(vector, Mapping):  # and not an array of all layers
            # The layers are checked first, because the highest sets the size of an array.
            keys: list[Any] = [_layer_number(key) for key in vector]  # `model_layers` refuses any that is no number
            layers = model_layers(keys, model.layers)
            vectors[name] = dict(zip(layers, vector.values(), strict=True))
    return Vectors(vectors)


def _layer_number(key: object) -> object:
    """Returns a key as a number if it spells one, since JSON's keys are strings."""
    if isinstance(key, str) and key.isdecimal() and len(key) <= _MOST_LAYER_DIGITS:
        return int(key)
    return key
