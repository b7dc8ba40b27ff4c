"""The steering operator, written once for every op, path and engine."""

from collections.abc import Sequence

import numpy as np
import torch

from steerline_server.engines.base import Effect


def steer(states: torch.Tensor, directions: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """Applies one effect to each row, in float32 and without branches.

    states, directions: [rows, hidden]; terms: [rows, 4], as `effect_tables` lays them out.
    """
    h = states.float()
    constant, per_norm, per_projection, keep_norm = terms.split(1, dim=-1)
    norm = torch.linalg.vector_norm(h, dim=-1, keepdim=True)
    projection = (h * directions).sum(-1, keepdim=True)
    moved = h + (constant + per_norm * norm + per_projection * projection) * directions
    new_norm = torch.linalg.vector_norm(moved, dim=-1, keepdim=True)
    moved = moved * torch.where((keep_norm > 0) & (new_norm > 0), norm / new_norm, 1.0)
    # Where the norm overflows, the model's next RMSNorm would turn the state into plausible zeros. NaN gets reported.
    return torch.where(new_norm.isfinite(), moved, torch.nan)


def effect_tables(effects: Sequence[Effect], hidden: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The directions [effects, hidden] and terms [effects, 4] that `steer` takes."""
    directions = np.array([effect.direction for effect in effects], np.float32).reshape(-1, hidden)
    terms = [(e.constant, e.per_norm, e.per_projection, float(e.keep_norm)) for e in effects]
    return torch.from_numpy(directions).to(device), torch.tensor(terms, dtype=torch.float32).reshape(-1, 4).to(device)
