"""The steering operator, written once for every op, path and engine."""

from collections.abc import Sequence

import numpy as np
import torch

from steerline_server.engines.base import Effect


def steer(states: torch.Tensor, directions: torch.Tensor, terms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies one effect to each row, in float32 and without branches. Also says [rows] whose gates were open.

    states: [rows, hidden]; directions and terms as `effect_tables` lays them out. Terms of zero change nothing.
    """
    h = states.float()
    constant, per_norm, per_projection, keep_norm, sign, bar = terms.split(1, dim=-1)
    projection, reading = ((h * directions[:, which]).sum(-1, keepdim=True) for which in (0, 1))
    norm = torch.linalg.vector_norm(h, dim=-1, keepdim=True)
    moved = h + (constant + per_norm * norm + per_projection * projection) * directions[:, 0]
    new_norm = torch.linalg.vector_norm(moved, dim=-1, keepdim=True)
    moved = moved * torch.where((keep_norm > 0) & (new_norm > 0), norm / new_norm, 1.0)
    # Where the norm overflows, the model's next RMSNorm would turn the state into plausible zeros. NaN gets reported.
    moved = torch.where(new_norm.isfinite(), moved, torch.nan)
    is_open = sign * reading > bar
    return torch.where(is_open, moved, h), is_open[:, 0]


def effect_tables(effects: Sequence[Effect], hidden: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For `steer`: the effects' and their gates' directions [effects, 2, hidden], and terms [effects, 6]."""
    directions, terms = np.zeros((len(effects), 2, hidden), np.float32), np.zeros((len(effects), 6), np.float32)
    for index, effect in enumerate(effects):
        gate = effect.gate
        sign, bar = (gate.sign, gate.sign * gate.threshold) if gate else (0, -1)  # without a gate, always open
        terms[index] = effect.constant, effect.per_norm, effect.per_projection, effect.keep_norm, sign, bar
        directions[index, 0], directions[index, 1] = effect.direction, gate.direction if gate else 0
    return torch.from_numpy(directions).to(device), torch.from_numpy(terms).to(device)
