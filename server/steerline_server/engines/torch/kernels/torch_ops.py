"""Llama's parts from fewer and larger PyTorch operations, for any device. On a GPU, each operation is a launch."""

from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, silu

from steerline_server.engines.torch.attention.interface import AttentionContext, KeysStored, Scoring

Weights = tuple[torch.Tensor, torch.Tensor | None]  # [outputs, inputs], and a bias


def joined(*layers: Weights) -> Weights:
    """One layer, whose outputs are theirs in turn."""
    biases = [bias for _, bias in layers if bias is not None]
    return torch.cat([weight for weight, _ in layers]), torch.cat(biases) if biases else None


def norm_weight(norm: Any) -> tuple[torch.Tensor, float]:
    """The weight and epsilon of Llama's RMSNorm, or of Gemma-3's, whose weights are stored less one."""
    if type(norm).__name__ == "Gemma3RMSNorm":
        return 1 + norm.weight.detach().float(), norm.eps
    return norm.weight.detach(), norm.variance_epsilon


class Linear(torch.nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._weights = weights

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, *self._weights)


class GatedLinear(Linear):
    """`silu(gate(x)) * up(x)`"""

    def __init__(self, gate: Weights, up: Weights) -> None:
        super().__init__(joined(gate, up))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = super().forward(x).chunk(2, -1)
        return silu(gate).mul_(up)


class Norm(torch.nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self._weight, self._epsilon = norm_weight(norm)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x.to(self._weight.dtype), self._weight.shape, self._weight, self._epsilon).to(x.dtype)


class Attention(torch.nn.Module):
    """Llama's attention module, with q, k and v from one product, and one rotary embedding for q and k."""

    def __init__(self, own: Any, qkv_proj: torch.nn.Module, widths: list[int]) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj, self._widths = qkv_proj, own.o_proj, widths
        self._head_norms = (own.q_norm, own.k_norm) if hasattr(own, "q_norm") else None
        self._dim, self._scoring = own.head_dim, Scoring(float(own.scaling))
        self._rotates = getattr(own, "use_rope", True)  # SmolLM3 leaves it out of some layers

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: AttentionContext,
        position_embeddings: torch.Tensor,  # float32 [positions, 2, dim]: cosines and sines
        **unused: object,
    ) -> tuple[torch.Tensor, None]:
        angles = position_embeddings if self._rotates else None
        out = self._attend(self.qkv_proj(hidden_states), attention_mask, angles)
        if not attention_mask.chunk.attends:
            raise KeysStored
        return self.o_proj(out), None

    def _attend(self, qkv: torch.Tensor, context: AttentionContext, angles: torch.Tensor | None) -> torch.Tensor:
        heads, chunk = [width // self._dim for width in self._widths[:2]], context.chunk
        qk, v = qkv[0].unflatten(1, (-1, self._dim)).split([sum(heads), heads[1]], 1)
        if self._head_norms:
            qk = torch.cat([norm(part) for norm, part in zip(self._head_norms, qk.split(heads, 1), strict=True)], 1)
        if angles is not None:
            if angles not in chunk.rotary:
                cos, sin = angles.index_select(0, chunk.position).to(qk.dtype).split(1, 1)
                sin[..., : self._dim // 2].neg_()
                chunk.rotary[angles] = cos, sin
            cos, sin = chunk.rotary[angles]
            qk = (qk * cos).addcmul_(qk.roll(self._dim // 2, 2), sin)
        q, k = qk.split(heads, 1)
        return context.backend.attend(q, k, v, context, self._scoring).flatten(1)[None]
