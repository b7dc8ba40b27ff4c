"""The shared path's attention for a differentiable pass: PyTorch's own operations, on texts of one shape at a time.

No row is shared between texts, since a shared row would get the sum of their gradients.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from steerline_server.engines.torch.attention.interface import AttentionContext, Scoring
from steerline_server.engines.torch.attention.weights import causal_mask, weights_of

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
        alike = self._texts_of_one_shape()
        row_counts = [len(texts) * self._lengths[texts[0]] for texts in alike]
        by_shape = zip(alike, q.float().split(row_counts), self.keys_and_values.split(row_counts), strict=True)
        outputs = []
        for texts, query_rows, kv_rows in by_shape:
            queries = query_rows.unflatten(0, (len(texts), -1))  # [texts, queries, heads, dim]
            keys_and_values = kv_rows.unflatten(0, (len(texts), -1))  # [texts, keys, 2, kv heads, dim]
            if self._earlier is not None:
                earlier = torch.stack([self._earlier[text] for text in texts])
                keys_and_values = torch.cat([earlier, keys_and_values], 1)
            output = _attend_in_runs(queries, keys_and_values.float(), scoring, context.window)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).to(v.dtype)

    def _texts_of_one_shape(self) -> list[list[int]]:
        """Cuts the texts' numbers into runs of those that have as many rows, and as many earlier tokens."""

        def shape(text: int) -> tuple[int, int]:
            return self._lengths[text], 0 if self._earlier is None else len(self._earlier[text])

        return [list(texts) for _, texts in groupby(range(len(self._lengths)), shape)]


def _attend_in_runs(
    queries: torch.Tensor, keys_and_values: torch.Tensor, scoring: Scoring, window: int | None
) -> torch.Tensor:
    """Does what `_attend` does, for a run of each text's queries at a time."""
    _texts, query_count, heads, _dim = queries.shape
    key_count = keys_and_values.shape[1]
    run_length = max(SCORES_AT_ONCE // (heads * key_count), 1)
    if query_count <= run_length:
        return _attend(queries, keys_and_values, scoring, window)
    outputs = []
    stop = key_count - query_count
    for run in queries.split(run_length, 1):
        stop += run.shape[1]
        if torch.is_grad_enabled():
            outputs.append(checkpoint(_attend, run, keys_and_values[:, :stop], scoring, window, use_reentrant=False))
        else:
            outputs.append(_attend(run, keys_and_values[:, :stop], scoring, window))
    return torch.cat(outputs, 1)


def _attend(queries: torch.Tensor, keys_and_values: torch.Tensor, scoring: Scoring, window: int | None) -> torch.Tensor:
    """Returns [texts, queries, heads, dim]. The last query is of the same token as the last key."""
    key_count = keys_and_values.shape[1]
    positions = torch.arange(key_count - queries.shape[1], key_count, device=queries.device)
    visible = causal_mask(positions, key_count, window)  # [queries, 1, keys]

    q = queries.transpose(1, 2)  # [texts, heads, queries, dim]
    k, v = keys_and_values.permute(2, 0, 3, 1, 4)  # each [texts, kv heads, keys, dim]
    if scoring.cap is None and scoring.sinks is None:
        output = scaled_dot_product_attention(q, k, v, visible[:, 0], scale=scoring.scale, enable_gqa=True)
        return output.transpose(1, 2)

    heads_per_key = q.shape[1] // k.shape[1]
    products = torch.einsum("thqd,thkd->tqhk", q, k.repeat_interleave(heads_per_key, 1))
    weights = weights_of(products, visible, scoring)
    return torch.einsum("tqhk,thkd->tqhd", weights, v.repeat_interleave(heads_per_key, 1))
