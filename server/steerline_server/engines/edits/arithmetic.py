"""The arithmetic of steering, written once for every op, path and engine.

An edit is a row of each of two tables, so that one formula without branches applies any mix of edits:

    moved = (1 - erase) * h + (constant + per_norm * |h| + per_projection * (h . u)) * u

With `keep_norm`, `moved` is scaled back to the norm of `h`. It replaces `h` only where `sign * (h . g) > bar`.
`u` is the edit's direction, and `g` is its gate's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.edits.operators import Patch, RankOne
from steerline_server.engines.torch.copies import upload

TERMS = 7  # constant, per_norm, per_projection, erase, keep_norm, sign and bar, in that order
# The last bits of a float32, for which each dtype has no room. float16 drops more of a value under 6e-5.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_GOLDEN_STRIDE = 40503  # 2**16 over the golden ratio, whose multiples spread evenly


class EffectTables(NamedTuple):
    directions: torch.Tensor  # [edits, 2, width]: `u`, and then `g`
    terms: torch.Tensor  # [edits, TERMS]. A row of zeros changes nothing, since its gate is shut.


def effect_tables(edits: Sequence[Edit], width: int, device: torch.device) -> EffectTables:
    directions = np.zeros((len(edits), 2, width), np.float32)
    terms = np.zeros((len(edits), TERMS), np.float32)
    for number, edit in enumerate(edits):
        operator = edit.operator
        if not isinstance(operator, RankOne):
            # `steer` gets this operator's change as its `shift`. A patch erases the state, and leaves only the shift.
            operator = RankOne(None, erase=isinstance(operator, Patch))
        if operator.direction is not None:
            directions[number, 0] = operator.direction.unit
        sign = 0.0
        bar = -1.0  # so that an edit without a gate always acts
        if edit.gate is not None:
            directions[number, 1] = edit.gate.direction.unit
            sign = edit.gate.sign
            bar = sign * edit.gate.threshold
        lengths = (operator.constant, operator.per_norm, operator.per_projection)
        terms[number] = (*lengths, operator.erase, edit.keep_norm, sign, bar)
    return EffectTables(upload(directions, device), upload(terms, device))


def steer(
    states: torch.Tensor, directions: torch.Tensor, terms: torch.Tensor, shift: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies one edit to each row. Returns the float32 states [rows, width], and [rows] whose gates were open.

    `directions` and `terms` have each row's edit, as in `EffectTables`. For an operator that is not of rank one,
    `shift` [rows, width] takes the place of the formula's multiple of `u`.
    """
    h = states.float()
    direction = directions[:, 0]
    gate_direction = directions[:, 1]
    constant, per_norm, per_projection, erase, keep_norm, sign, bar = terms.split(1, dim=-1)  # each [rows, 1]
    norm = _norms(h)
    if shift is None:
        projection = (h * direction).sum(-1, keepdim=True)
        shift = (constant + per_norm * norm + per_projection * projection) * direction
    moved = torch.addcmul(shift, h, 1 - erase)

    new_norm = _norms(moved)
    is_rescaled = (keep_norm > 0) & (new_norm > 0)
    divisor = torch.where(is_rescaled, new_norm, 1.0)  # even an unused division by 0 would put NaN in a gradient
    moved = moved * torch.where(is_rescaled, norm / divisor, 1.0)

    gate_reading = (h * gate_direction).sum(-1, keepdim=True)
    is_open = sign * gate_reading > bar
    return torch.where(is_open, _unless_overflowed(moved, new_norm), h), is_open[:, 0]


def only_adds(edit: Edit) -> bool:
    """Says whether the edit just adds a multiple of its direction, so that `add` can apply it."""
    operator = edit.operator
    if not isinstance(operator, RankOne):
        return False
    return not (operator.per_projection or operator.erase or edit.gate or edit.keep_norm)


def add(h: torch.Tensor, directions: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """For float32 states and edits that `only_adds`, gives the very bits of `steer` from a third of the operations."""
    constant = terms[:, 0:1]
    per_norm = terms[:, 1:2]
    moved = h + (constant + per_norm * _norms(h)) * directions[:, 0]
    return _unless_overflowed(moved, _norms(moved))


def rounded(states: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Takes edited float32 states [rows, width] back to `dtype`, so that a small edit is not lost.

    Rounding to the nearest value would undo any change of less than half a step. Here each column rounds up past a
    threshold of its own, and those are spread evenly over the step, so that the row keeps the edit on average.
    A value that `dtype` can hold stays as it is.
    """
    if dtype == torch.float32:
        return states
    if states.requires_grad:  # which cannot pass through bits, and so passes as through an ordinary rounding
        nearest = states.to(dtype)
        return nearest + (rounded(states.detach(), dtype) - nearest.detach())
    dropped_bits = DROPPED_BITS[dtype]
    columns = torch.arange(states.shape[-1], dtype=torch.int64, device=states.device)
    shares_of_a_step = (columns * _GOLDEN_STRIDE) & 0xFFFF  # in 16 bits
    offsets = shares_of_a_step >> (16 - dropped_bits)
    # An offset carries into the bits that are kept if the value is far enough through its step. The rest are cut off.
    kept_bits_mask = ~((1 << dropped_bits) - 1)
    bits = (states.view(torch.int32) + offsets.int()) & kept_bits_mask
    return torch.where(states.isnan(), states, bits.view(torch.float32)).to(dtype)


def _norms(states: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return norms


def _unless_overflowed(states: torch.Tensor, norms: torch.Tensor) -> torch.Tensor:
    """Where the norm overflows, the model's next RMSNorm would turn the state into plausible zeros. NaN is reported."""
    return torch.where(norms < torch.inf, states, torch.nan)
