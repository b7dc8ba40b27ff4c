"""Llama's parts from fewer and larger PyTorch operations, for any device. On a GPU, each operation is a launch."""

import torch
from torch.nn.functional import linear, rms_norm, silu

from steerline_server.engines.torch.attention.interface import AttentionContext, KeysStored, RowChunk, Scoring
from steerline_server.engines.torch.kernels.panels import LinearWeights
from steerline_server.engines.torch.kernels.parts import AttentionParts, NormWeights, joined


class Linear(torch.nn.Module):
    def __init__(self, weights: LinearWeights) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weights.weight, self.weights.bias)


class GatedLinear(Linear):
    """Computes `silu(gate(x)) * up(x)` with one product."""

    def __init__(self, gate: LinearWeights, up: LinearWeights) -> None:
        super().__init__(joined(gate, up))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = super().forward(x).chunk(2, -1)
        return silu(gate).mul_(up)


class Norm(torch.nn.Module):
    """An RMSNorm that computes in its weight's dtype, and returns its input's."""

    def __init__(self, weights: NormWeights) -> None:
        super().__init__()
        self._weights = weights

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, epsilon = self._weights
        return rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon).to(x.dtype)


class FusedAttention(torch.nn.Module):
    """Llama's attention module, with q, k and v from one product, and q and k rotated together."""

    def __init__(self, parts: AttentionParts, qkv_proj: torch.nn.Module, q_width: int, kv_width: int) -> None:
        super().__init__()
        self.qkv_proj = qkv_proj
        self.o_proj = parts.o_proj  # under its old name, by which the `heads` site is hooked
        self.head_norms = parts.head_norms
        self.rotates = parts.rotates
        self.scoring = Scoring(parts.scale)
        self._dim = parts.head_dim
        self.query_heads = q_width // parts.head_dim
        self._kv_heads = kv_width // parts.head_dim

    def forward(
        self,
        hidden_states: torch.Tensor,  # [1, rows, hidden]
        attention_mask: AttentionContext,
        position_embeddings: torch.Tensor,  # float32 [positions, 2, dim]: cosines and sines
        **unused: object,
    ) -> tuple[torch.Tensor, None]:
        """Returns the output, and None where transformers' modules return the attention's weights."""
        angles = position_embeddings if self.rotates else None
        attended = self._attend(self.qkv_proj(hidden_states), attention_mask, angles)
        if not attention_mask.chunk.attends:
            raise KeysStored
        return self.o_proj(attended), None

    def _attend(self, qkv: torch.Tensor, context: AttentionContext, angles: torch.Tensor | None) -> torch.Tensor:
        """Takes [1, rows, (query heads + 2 * kv heads) * dim], and returns [1, rows, query heads * dim]."""
        q_and_k_heads = [self.query_heads, self._kv_heads]
        heads = qkv[0].unflatten(1, (-1, self._dim))  # [rows, query heads + 2 * kv heads, dim]
        qk, v = heads.split([sum(q_and_k_heads), self._kv_heads], 1)
        if self.head_norms:
            q, k = qk.split(q_and_k_heads, 1)
            qk = torch.cat([self.head_norms.q(q), self.head_norms.k(k)], 1)
        if angles is not None:
            qk = self._rotated(qk, angles, context.chunk)
        q, k = qk.split(q_and_k_heads, 1)
        return context.attend(q, k, v, self.scoring).flatten(1)[None]

    def _rotated(self, heads: torch.Tensor, angles: torch.Tensor, chunk: RowChunk) -> torch.Tensor:
        """Applies the rotary embedding to [rows, any heads, dim]."""
        # With a head's halves as (a, b): (a cos - b sin, b cos + a sin) = (a, b) * cos + (b, a) * (-sin, sin)
        cos, signed_sin = self._cos_and_signed_sin(angles, chunk, heads.dtype)
        halves_swapped = heads.roll(self._dim // 2, 2)
        return (heads * cos).addcmul_(halves_swapped, signed_sin)

    def _cos_and_signed_sin(
        self, angles: torch.Tensor, chunk: RowChunk, dtype: torch.dtype
    ) -> tuple[torch.Tensor, ...]:
        """Returns the chunk's cosines, and its sines with their first half negated, each [rows, 1, dim]."""
        if angles not in chunk.rotary:  # a tensor is a key by its identity
            cos, sin = angles.index_select(0, chunk.position).to(dtype).split(1, 1)
            sin[..., : self._dim // 2].neg_()
            chunk.rotary[angles] = cos, sin
        return chunk.rotary[angles]
