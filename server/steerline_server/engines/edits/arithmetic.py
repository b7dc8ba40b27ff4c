"""The arithmetic of steering, written once for every op, path and engine."""

from collections.abc import Sequence

import numpy as np
import torch

from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.edits.operators import Patch, RankOne
from steerline_server.engines.torch.copies import upload

TERMS = 7
# The last bits of a float32, for which each dtype has no room. float16 drops more of a value under 6e-5.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_GOLDEN_STRIDE = 40503  # 2**16 over the golden ratio, whose multiples spread evenly


def steer(
    states: torch.Tensor, directions: torch.Tensor, terms: torch.Tensor, shift: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies one edit to each row, in float32 and without branches. Also says [rows] whose gates were open.

    states: [rows, width]; directions and terms as `effect_tables` lays them out. Terms of zero change nothing.
    `shift` is what an operator that is not of rank one adds.
    """
    h = states.float()
    constant, per_norm, per_projection, erase, keep_norm, sign, bar = terms.split(1, dim=-1)
    projection, reading = ((h * directions[:, which]).sum(-1, keepdim=True) for which in (0, 1))
    norm = torch.linalg.vector_norm(h, dim=-1, keepdim=True)
    shift = (constant + per_norm * norm + per_projection * projection) * directions[:, 0] if shift is None else shift
    moved = torch.addcmul(shift, h, 1 - erase)
    new_norm = torch.linalg.vector_norm(moved, dim=-1, keepdim=True)
    moved = moved * torch.where((keep_norm > 0) & (new_norm > 0), norm / new_norm, 1.0)
    is_open = sign * reading > bar
    return torch.where(is_open, _unless_overflowed(moved, new_norm), h), is_open[:, 0]


def only_adds(edit: Edit) -> bool:
    operator = edit.operator
    return isinstance(operator, RankOne) and not (
        operator.per_projection or operator.erase or edit.gate or edit.keep_norm
    )


def add(h: torch.Tensor, directions: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """For float32 states and edits that `only_adds`: `steer`'s very bits, from a third of the operations."""
    length = terms[:, :1] + terms[:, 1:2] * torch.linalg.vector_norm(h, dim=-1, keepdim=True)
    moved = h + length * directions[:, 0]
    return _unless_overflowed(moved, torch.linalg.vector_norm(moved, dim=-1, keepdim=True))


def rounded(states: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Takes edited float32 states [rows, width] back to `dtype`, so that a small edit is not lost.

    Rounding to the nearest value would undo any change of less than half a step. Here each column rounds up past a
    threshold of its own, and those are spread evenly over the step, so that the row keeps the edit on average.
    A value that `dtype` can hold stays as it is.
    """
    if dtype == torch.float32:
        return states
    dropped = (1 << DROPPED_BITS[dtype]) - 1
    columns = torch.arange(states.shape[-1], dtype=torch.int64, device=states.device)
    offsets = (columns * _GOLDEN_STRIDE & 0xFFFF) >> (16 - DROPPED_BITS[dtype])
    bits = (states.view(torch.int32) + offsets.int()) & ~dropped
    return torch.where(states.isnan(), states, bits.view(torch.float32)).to(dtype)


def _unless_overflowed(states: torch.Tensor, norms: torch.Tensor) -> torch.Tensor:
    """Where the norm overflows, the model's next RMSNorm would turn the state into plausible zeros. NaN is reported."""
    return torch.where(norms < torch.inf, states, torch.nan)


def effect_tables(edits: Sequence[Edit], width: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For `steer`: the edits' and their gates' directions [edits, 2, width], and terms [edits, TERMS]."""
    directions, terms = np.zeros((len(edits), 2, width), np.float32), np.zeros((len(edits), TERMS), np.float32)
    for index, edit in enumerate(edits):
        gate, operator = edit.gate, edit.operator
        own = operator if isinstance(operator, RankOne) else RankOne(None, erase=isinstance(operator, Patch))
        sign, bar = (gate.sign, gate.sign * gate.threshold) if gate else (0, -1)  # without a gate, always open
        terms[index] = own.constant, own.per_norm, own.per_projection, own.erase, edit.keep_norm, sign, bar
        if own.direction:
            directions[index, 0] = own.direction.unit
        if gate:
            directions[index, 1] = gate.direction.unit
    return upload(directions, device), upload(terms, device)
