"""How many prompts go to a shard: fewer where each is slow or gives much, so that an interruption costs little."""

import math
from collections.abc import Callable

from steerline.records import Info
from steerline_data.layers import model_layers
from steerline_data.positions import parse_positions
from steerline_data.sites import parse_heads
from steerline_data.specs import AttentionSpec, CasesSpec, LossSpec, PatchSpec, Spec
from steerline_data.store.manifest import SHARD_ROWS

_SHARD_SCORES = 1 << 14
_SHARD_ESTIMATES = 1 << 20  # rows of an estimated patch
_SHARD_WEIGHTS = 1 << 24  # of attention, which are 64 MB
_WEIGHTS_PER_ROW = 10  # that would take the room of a row's other columns
_TYPICAL_TOKENS = 64  # in a prompt


def prompts_per_shard(spec: Spec, info: Info, mean_tokens: Callable[[], int]) -> int:
    """`mean_tokens` finds about how long the job's prompts are. A generation's shards are sized by its task."""
    if isinstance(spec, AttentionSpec):
        fitting = _SHARD_WEIGHTS // _weights_per_prompt(spec, info, mean_tokens())
    elif isinstance(spec, PatchSpec) and spec.is_estimated:
        fitting = _SHARD_ESTIMATES // _points_per_pair(spec, info)
    else:
        fitting = _SHARD_SCORES // _scores_per_prompt(spec, info)
    return min(SHARD_ROWS, max(fitting, 1))


def _scores_per_prompt(spec: Spec, info: Info) -> int:
    """Estimates a prompt's work, where scoring it once is 1."""
    if isinstance(spec, CasesSpec):
        cases = max(spec.cases.count(info.layers), 1)
        return cases * _TYPICAL_TOKENS if isinstance(spec, LossSpec) else cases
    if isinstance(spec, PatchSpec):
        return _points_per_pair(spec, info)
    return 1


def _points_per_pair(spec: PatchSpec, info: Info) -> int:
    if spec.points:
        return len(spec.points)
    sizes = {
        "layer": info.layers,
        "head": max(info.heads, 1),
        "neuron": info.site_widths.get("neurons", 1),
        "position": _TYPICAL_TOKENS,
    }
    return max(len(spec.cells), 1) * math.prod(sizes[axis] for axis in spec.by)


def _weights_per_prompt(spec: AttentionSpec, info: Info, prompt_tokens: int) -> int:
    """Estimates the room that a prompt's rows take, where a weight takes 1."""
    layers = len(model_layers(spec.layers, info.layers))
    heads = len(parse_heads(spec.heads)) or max(info.heads, 1)
    positions = parse_positions(spec.positions)
    if positions.needs_spans:  # which may cover any part of a prompt
        attending = prompt_tokens
    else:
        in_slices = sum(len(range(prompt_tokens)[start:stop]) for start, stop in positions.slices)
        attending = max(len(positions.indices) + in_slices, 1)
    per_row = _WEIGHTS_PER_ROW if spec.keys else _WEIGHTS_PER_ROW + prompt_tokens
    return layers * heads * attending * per_row
