"""What a user may put in `additional_config["steerline"]`, and the defaults for what they leave out."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated

from pydantic import InstanceOf
from vllm.config import VllmConfig

from steerline_data.errors import SteerlineError
from steerline_data.sites import DEFAULT_SITE, Component
from steerline_data.validation import list_of, record, refusal
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.vllm.options import KEY, SITES, PluginOptions, model_info

_TABLE_BYTES = 256 << 20  # the most that the table of effects takes by default
_STATE_BYTES = 512 << 20  # and the states that the hooks keep in one step
_EFFECT_BYTES_PER_DIMENSION = 8  # an effect has two directions in float32
_READS = "_reads"  # the key that only our own server sets

_Count = Annotated[int, refusal("{field} must be a whole number, not {given!r:.40}")]


@record()
class _UserOptions:
    """`PluginOptions` says what each means. None stands for a default that depends on the model and the scheduler."""

    vectors: Annotated[Sequence[str | os.PathLike[str]], list_of(str | InstanceOf[os.PathLike], "files")] = ()
    sites: Annotated[Sequence[str], list_of(str, "sites")] | None = None
    max_steers: _Count = 4
    max_effects: _Count | None = None
    max_read_tokens: _Count | None = None


def checked_options(given: object, config: VllmConfig) -> PluginOptions:
    """Returns the user's options, with the defaults that suit this model and scheduler."""
    names = {field.name for field in fields(_UserOptions)}
    if not isinstance(given, dict) or not given.keys() <= {*names, _READS}:
        raise SteerlineError(
            f'additional_config["{KEY}"] is an object that may have vectors, sites, max_steers, max_effects and '
            f"max_read_tokens; not {given!r:.200}"
        )
    asked = _UserOptions(**{name: value for name, value in given.items() if name in names})
    _check_at_least("max_steers", asked.max_steers, 1)
    reads = bool(given.get(_READS))
    sites = _sites(asked, reads)
    model = model_info(config, sites)
    max_effects = _max_effects(asked, model, config)
    max_read_tokens = _max_read_tokens(asked, model, config)
    return PluginOptions(
        vectors=[os.fspath(file) for file in asked.vectors],
        sites=sites,
        sites_are_required=asked.sites is not None,
        max_steers=asked.max_steers,
        max_effects=max_effects,
        reads=reads,
        max_read_tokens=max_read_tokens if reads else 0,
    )


def _sites(asked: _UserOptions, reads: bool) -> list[Component]:
    """Returns the sites to switch on. The block's output is always one: it is every call's default."""
    if asked.sites is None:
        return list(SITES) if reads else [DEFAULT_SITE]
    for site in asked.sites:
        if site not in SITES:
            raise SteerlineError(f"sites: the vLLM plugin has no site {site!r:.40}; its sites are {', '.join(SITES)}")
    return [site for site in SITES if site in asked.sites or site == DEFAULT_SITE]


def _max_effects(asked: _UserOptions, model: ModelInfo, config: VllmConfig) -> int:
    at_every_layer = model.layers * asked.max_steers
    if asked.max_effects is not None:
        _check_at_least("max_effects", asked.max_effects, at_every_layer)
        return asked.max_effects
    of_one_request = at_every_layer * len(model.site_widths)
    if "heads" in model.site_widths:
        of_one_request += at_every_layer * model.heads
    of_a_full_batch: int = of_one_request * config.scheduler_config.max_num_seqs
    within_budget = _TABLE_BYTES // (_EFFECT_BYTES_PER_DIMENSION * max(model.site_widths.values()))
    return max(min(of_a_full_batch, within_budget), at_every_layer)


def _max_read_tokens(asked: _UserOptions, model: ModelInfo, config: VllmConfig) -> int:
    scheduler = config.scheduler_config
    step_tokens: int = scheduler.max_num_batched_tokens
    least: int
    if scheduler.enable_chunked_prefill:  # a step can be shortened to one token of each request
        least = min(scheduler.max_num_seqs, step_tokens)
    else:  # a call keeps a prompt's token at one site of a layer, but a generation's monitors may be at all
        least = step_tokens + len(model.site_widths) * scheduler.max_num_seqs
    most = max(least, step_tokens)
    if asked.max_read_tokens is not None:
        _check_at_least("max_read_tokens", asked.max_read_tokens, least)
        return min(asked.max_read_tokens, most)
    token_bytes = model.layers * max(model.site_widths.values()) * config.model_config.dtype.itemsize
    within_budget: int = _STATE_BYTES // token_bytes
    return min(max(within_budget, least), most)


def _check_at_least(name: str, count: int, least: int) -> None:
    if count < least:
        raise SteerlineError(f"{name} must be a whole number of at least {least}, not {count}")
