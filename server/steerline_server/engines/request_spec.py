"""`extra_args["steerline"]`, or `vllm_xargs.steerline`: how a request is steered in stock vLLM and over our HTTP."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import model_layers
from steerline_data.positions import Positions
from steerline_data.steer import Steer, steer_from_fields
from steerline_data.vectors import Vectors
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.vector_resolver import check_fits

KEY = "steerline"
_SHAPE = '{"steers": [...]}, with "vectors": {NAME: {LAYER: [numbers]}} if it brings its own'


def read_spec(spec: object, model: ModelInfo) -> tuple[list[Steer], list[Vectors]]:
    """Its steers, and the set that it brings, if any."""
    if isinstance(spec, str):  # vLLM's `vllm_xargs` carries no nested values
        try:
            spec = json.loads(spec)
        except (ValueError, RecursionError) as error:
            raise SteerlineError(f"it is not JSON: {error}") from None
    if not isinstance(spec, Mapping) or not isinstance(spec.get("steers"), list | tuple):
        raise SteerlineError(f"it must be {_SHAPE}")
    if unknown := spec.keys() - {"steers", "vectors"}:
        raise SteerlineError(f"it has no field {unknown.pop()!r:.40}; it must be {_SHAPE}")
    steers = []
    for index, given in enumerate(spec["steers"]):
        with error_context(f"steer {index}"):
            steers.append(given if isinstance(given, Steer) else steer_from_fields(given))
    if spec.get("vectors") in (None, {}):
        return steers, []
    with error_context("vectors"):
        return steers, [check_fits(_inline(spec["vectors"], model), model)]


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
    """Whether they take every token from position 1 on, in the prompt and after it, as '1:,answer' does."""
    covers_prompt = any(start in (None, 0, 1) and stop is None for start, stop in positions.slices)
    return covers_prompt and positions.after_prompt


def _inline(given: object, model: ModelInfo) -> Vectors:
    if isinstance(given, Vectors):
        return given
    if not isinstance(given, Mapping) or any(isinstance(rows, str) for rows in given.values()):
        raise SteerlineError("give {NAME: {LAYER: [numbers]}}; files are named when the server starts")
    return Vectors({name: _rows(rows, model.layers) for name, rows in given.items()})


def _rows(rows: Any, count: int) -> Any:
    if not isinstance(rows, Mapping):
        return rows
    # JSON's keys are strings. They are checked first because the highest layer sets the size of an array.
    layers = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 9 else key for key in rows]
    return dict(zip(model_layers(layers, count), rows.values(), strict=True))
