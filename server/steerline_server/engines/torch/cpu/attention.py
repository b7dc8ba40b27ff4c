"""A block's attention module on `attention.c`, which also applies the rotary embedding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from steerline_server.engines.torch.attention import attention_settings
from steerline_server.engines.torch.cpu.kernels import Kernels
from steerline_server.engines.torch.plan import Index

DIM_STEP = 8  # a head's width must be a multiple of this


@dataclass(frozen=True)
class Slab:
    rows: slice
    links: torch.Tensor  # [3, the layer's rows]: subtree end, position and parent


class CompiledAttention:
    def __init__(self, kernels: Kernels, modules: list[Any], slab_rows: int) -> None:
        self._kernels, self._slab_rows = kernels, slab_rows
        self._settings = {module: attention_settings(module, kernels.dtype) for module in modules}

    def slabs(self, end: Index, position: Index) -> list[Slab]:
        # In depth-first order, a row's parent is the last row before it that is one position less.
        count, order = len(end), np.argsort(position, kind="stable")
        place = position * count + np.arange(count)
        parent = np.where(position > 0, order[place[order].searchsorted(place - count) - 1], -1)
        links = torch.from_numpy(np.stack([end, position, parent]).astype(np.int32))
        return [Slab(slice(at, min(at + self._slab_rows, count)), links) for at in range(0, count, self._slab_rows)]

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return torch.stack([cos[0], sin[0]], 1).float()

    def memory(self, module: Any, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shape = module.config.num_key_value_heads, len(h), module.head_dim
        return h.new_empty(shape), h.new_empty(shape, dtype=torch.float32)

    def attend(self, module: Any, x: torch.Tensor, angles: torch.Tensor, slab: Slab, seen: Any) -> Any:
        (heads, rows, dim), (scaling, window) = seen[0].shape, self._settings[module]
        q, k, v = (project(x).view(len(x), -1, dim) for project in (module.q_proj, module.k_proj, module.v_proj))
        if hasattr(module, "q_norm"):
            q, k = module.q_norm(q), module.k_norm(k)
        q, k, v = (self._kernels.checked(part, angles.shape[2]) for part in (q, k, v))
        out, sizes = torch.empty_like(q), (slab.rows.start, len(x), rows, heads, q.shape[1] // heads, dim)
        self._kernels.call(
            "attend", out, q, k, v, *seen, angles, slab.links, *sizes, min(window or rows, rows), scaling
        )
        return module.o_proj(out.flatten(1))
