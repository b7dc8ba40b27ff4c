"""What a user may put in `additional_config["steerline"]`, and the defaults for what they leave out."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated

from pydantic import InstanceOf
from vllm.config import VllmConfig

from steerline_data.errors import SteerlineError
from steerline_data.validation import list_of, record, refusal
from steerline_server.engines.vllm.options import KEY, PluginOptions, model_info

_TABLE_BYTES = 256 << 20  # the most that the table of effects takes by default
_STATE_BYTES = 512 << 20  # and the states that the hooks keep in one step
_EFFECT_BYTES_PER_DIMENSION = 8  # an effect has two directions in float32
_READS = "_reads"  # the key that only our own server sets

_Count = Annotated[int, refusal("{field} must be a whole number, not {given!r:.40}")]


@record()
class _UserOptions:
    """`PluginOptions` says what each means. None stands for a default that depends on the model and the scheduler."""

    vectors: Annotated[Sequence[str | os.PathLike[str]], list_of(str | InstanceOf[os.PathLike], "files")] = ()
    max_steers: _Count = 4
    max_effects: _Count | None = None
    max_read_tokens: _Count | None = None


def checked_options(given: object, config: VllmConfig) -> PluginOptions:
    """Returns the user's options, with the defaults that suit this model and scheduler."""
    names = {field.name for field in fields(_UserOptions)}
    if not isinstance(given, dict) or not given.keys() <= {*names, _READS}:
        raise SteerlineError(
            f'additional_config["{KEY}"] is an object that may have vectors, max_steers, max_effects and '
            f"max_read_tokens; not {given!r:.200}"
        )
    asked = _UserOptions(**{name: value for name, value in given.items() if name in names})
    _check_at_least("max_steers", asked.max_steers, 1)
    max_effects = _max_effects(asked, config)
    max_read_tokens = _max_read_tokens(asked, config)
    reads = bool(given.get(_READS))
    return PluginOptions(
        vectors=[os.fspath(file) for file in asked.vectors],
        max_steers=asked.max_steers,
        max_effects=max_effects,
        reads=reads,
        max_read_tokens=max_read_tokens if reads else 0,
    )


def _max_effects(asked: _UserOptions, config: VllmConfig) -> int:
    model = model_info(config)
    of_one_request = model.layers * asked.max_steers
    if asked.max_effects is not None:
        _check_at_least("max_effects", asked.max_effects, of_one_request)
        return asked.max_effects
    of_a_full_batch: int = of_one_request * config.scheduler_config.max_num_seqs
    within_budget = _TABLE_BYTES // (_EFFECT_BYTES_PER_DIMENSION * model.hidden)
    return max(min(of_a_full_batch, within_budget), of_one_request)


def _max_read_tokens(asked: _UserOptions, config: VllmConfig) -> int:
    model = model_info(config)
    scheduler = config.scheduler_config
    step_tokens: int = scheduler.max_num_batched_tokens
    # A step can be shortened to one token of each request, unless vLLM may not cut a prompt.
    least: int = min(scheduler.max_num_seqs, step_tokens) if scheduler.enable_chunked_prefill else step_tokens
    if asked.max_read_tokens is not None:
        _check_at_least("max_read_tokens", asked.max_read_tokens, least)
        return min(asked.max_read_tokens, step_tokens)
    within_budget: int = _STATE_BYTES // (model.layers * model.hidden * config.model_config.dtype.itemsize)
    return min(max(within_budget, least), step_tokens)


def _check_at_least(name: str, count: int, least: int) -> None:
    if count < least:
        raise SteerlineError(f"{name} must be a whole number of at least {least}, not {count}")
