"""Attention in PyTorch along a *chain*: a long run of attending rows, each of which follows the one before.

Its last row sees all of its keys, and each earlier row one fewer. That is plain causal attention, so a long prompt
keeps no mask, and its indices grow only with its length.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention.bias import CausalBias, causal_lower_right

from steerline_server.engines.planner.indices import NO_ENTRY, Rows, int_array
from steerline_server.engines.torch.attention.dense import copied_keys_and_values, masked_attention
from steerline_server.engines.torch.attention.interface import NO_WINDOW, AttentionContext, Forest, Scoring
from steerline_server.engines.torch.copies import upload

SHORTEST_CHAIN = 256  # rows. Shorter runs take fewer calls as tiles.
_QUERIES_AT_ONCE = 256  # where a mask is needed after all


class Chain(NamedTuple):
    """Its keys are its cached prefix and then `key_rows`, so each key's place among them is its position."""

    places: slice  # of its rows, among the chunk's
    prefix_slots: torch.Tensor
    key_rows: torch.Tensor  # its last row's ancestors, and that row


def find_chains(forest: Forest, rows: Rows, device: torch.device) -> list[Chain]:
    """`rows` are a chunk's."""
    breaks = np.flatnonzero(forest.parent[rows[1:]] != rows[:-1]) + 1
    starts = np.append(0, breaks)
    stops = np.append(breaks, len(rows))
    is_long = stops - starts >= SHORTEST_CHAIN
    chains = []
    for start, stop in zip(starts[is_long].tolist(), stops[is_long].tolist(), strict=True):
        last = rows[stop - 1]
        key_rows = np.flatnonzero(forest.subtree_end[: last + 1] > last)
        prefix = forest.prefix[last]
        slots = int_array([]) if prefix == NO_ENTRY else forest.prefixes[prefix]
        chains.append(Chain(slice(start, stop), upload(slots, device), upload(key_rows, device)))
    return chains


def attend_along(chain: Chain, q: torch.Tensor, context: AttentionContext, scoring: Scoring) -> torch.Tensor:
    """`q` and the output are [the chain's rows, query heads, dim]."""
    keys, values = copied_keys_and_values(context, chain.prefix_slots[None], chain.key_rows[None])
    _, kv_heads, key_count, _ = keys.shape
    window = context.window or NO_WINDOW
    if scoring.cap or scoring.sinks is not None or window < key_count:
        return _in_masked_parts(q, keys, values, window, scoring)
    # On a GPU, the kernel for float32 needs a kv head for each query head.
    groups = q.shape[1] // kv_heads
    attended = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1)[None],
        keys.repeat_interleave(groups, 1),
        values.repeat_interleave(groups, 1),
        _causal(len(q), key_count),
        scale=scoring.scale,
    )
    return attended[0].transpose(0, 1)


def _causal(query_count: int, key_count: int) -> CausalBias:
    """Tells PyTorch that the last query sees every key. A GPU then makes no mask, and a CPU one for the moment."""
    bias = causal_lower_right(1, 1)  # given the real lengths, it reserves their product in floats, for nothing
    bias.seq_len_q = query_count
    bias.seq_len_kv = key_count
    return bias


def _in_masked_parts(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int, scoring: Scoring
) -> torch.Tensor:
    """Takes a few queries at a time, with only the keys that their window reaches, and a mask that is not kept."""
    key_count = keys.shape[2]
    positions = torch.arange(key_count, device=q.device)
    first = key_count - len(q)  # the position of the part's first query
    parts = []
    for queries in q.split(_QUERIES_AT_ONCE):
        stop = first + len(queries)
        reached = slice(max(first - window + 1, 0), stop)
        distance = positions[first:stop, None] - positions[reached]  # [queries, keys]: how far back the key lies
        visible = (distance >= 0) & (distance < window)
        parts.append(
            masked_attention(queries[None], keys[:, :, reached], values[:, :, reached], visible[None], scoring)
        )
        first = stop
    return torch.cat(parts, 1)[0]
