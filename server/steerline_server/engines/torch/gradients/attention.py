"""The shared path's attention for a differentiable pass: PyTorch's own operations, on one text at a time.

No row is shared between texts, since a shared row would get the sum of their gradients.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from steerline_server.engines.torch.attention.interface import AttentionContext, Scoring

# Pairs of a query and a key, over all heads. A text with more takes its queries in runs, and keeps none of its scores.
SCORES_AT_ONCE = 1 << 22


class TextAttention:
    """Attention in one layer, for a chunk that holds a run of each text's tokens in turn."""

    def __init__(self, lengths: list[int], earlier: Sequence[torch.Tensor] | None = None) -> None:
        """`earlier` has the keys and values of the tokens before each run, [tokens, 2, kv heads, dim], if any are."""
        self._lengths = lengths
        self._earlier = earlier
        self.keys_and_values = torch.empty(0)  # of the chunk's rows, [rows, 2, kv heads, dim], once it has run

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext, scoring: Scoring
    ) -> torch.Tensor:
        """Takes and returns what `Attention.attend` does. The scores are float32 in a model of any dtype."""
        self.keys_and_values = torch.stack([k, v], 1)
        queries_by_text = q.float().split(self._lengths)
        outputs = []
        for number, keys_and_values in enumerate(self.keys_and_values.split(self._lengths)):
            if self._earlier is not None:
                keys_and_values = torch.cat([self._earlier[number], keys_and_values])
            outputs += _attend_in_runs(queries_by_text[number], keys_and_values.float(), scoring, context.window)
        return torch.cat(outputs).to(v.dtype)


def _attend_in_runs(
    queries: torch.Tensor, keys_and_values: torch.Tensor, scoring: Scoring, window: int | None
) -> list[torch.Tensor]:
    """Returns the output for each run of one text's queries, which are those of its last tokens."""
    count, heads, _dim = queries.shape
    run_length = max(SCORES_AT_ONCE // (heads * len(keys_and_values)), 1)
    if count <= run_length:
        return [_attend(queries, keys_and_values, scoring, window)]
    outputs = []
    stop = len(keys_and_values) - count
    for run in queries.split(run_length):
        stop += len(run)
        if run.requires_grad:
            outputs.append(checkpoint(_attend, run, keys_and_values[:stop], scoring, window, use_reentrant=False))
        else:
            outputs.append(_attend(run, keys_and_values[:stop], scoring, window))
    return outputs


def _attend(queries: torch.Tensor, keys_and_values: torch.Tensor, scoring: Scoring, window: int | None) -> torch.Tensor:
    """Returns [queries, heads, dim]. The last query is of the same token as the last key."""
    positions = torch.arange(len(keys_and_values), device=queries.device)
    distance = positions[-len(queries) :, None] - positions  # [queries, keys]: how far back the key lies
    visible = distance >= 0
    if window:
        visible &= distance < window

    q = queries.transpose(0, 1)  # [heads, queries, dim]
    k, v = keys_and_values.permute(1, 2, 0, 3)  # each [kv heads, keys, dim]
    if scoring.cap is None and scoring.sinks is None:
        output = scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=scoring.scale, enable_gqa=True)
        return output[0].transpose(0, 1)

    heads_per_key = len(q) // len(k)
    scores = q @ k.repeat_interleave(heads_per_key, 0).mT * scoring.scale  # [heads, queries, keys]
    if scoring.cap is not None:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float()[:, None, None].expand(-1, len(queries), 1)
        scores = torch.cat([scores, sinks], 2)
    weights = scores.softmax(2)[..., : len(positions)]  # a sink takes its share, and has no value
    output = torch.matmul(weights, v.repeat_interleave(heads_per_key, 0))
    return output.transpose(0, 1)
