"""Attention's weights for a few queries, written out. The kernels that give attention's output never hold them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from steerline_server.engines.torch.attention.interface import Scoring

_SCORES_AT_ONCE = 1 << 22

# Is called for each run of a read's queries in turn, with their weights: float32 [queries, the chosen heads, keys].
TakeWeights = Callable[[slice, torch.Tensor], None]


class QueriesAndKeys(NamedTuple):
    """Some queries of one sequence, and its keys from the first on, as they are multiplied: normed and rotated."""

    q: torch.Tensor  # [queries, query heads, dim]
    k: torch.Tensor  # [keys, kv heads, dim]
    scoring: Scoring

    def of_heads(self, heads: torch.Tensor | None) -> "QueriesAndKeys":
        """Returns only these query heads, each with a key head of its own, in float32. None stands for all."""
        if heads is None:
            return QueriesAndKeys(self.q.float(), self.k.float(), self.scoring)
        group_size = self.q.shape[1] // self.k.shape[1]
        scoring = self.scoring
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=scoring.sinks.index_select(0, heads))
        q = self.q.index_select(1, heads)
        k = self.k.index_select(1, heads // group_size)
        return QueriesAndKeys(q.float(), k.float(), scoring)

    def runs(self) -> Iterator[slice]:
        return runs_of_queries(len(self.q), scores_of_each=self.q.shape[1] * len(self.k))

    def weights(self, run: slice, mask: torch.Tensor) -> torch.Tensor:
        """Returns [the run's queries, query heads, keys].

        `mask` broadcasts to that shape. As in PyTorch's attention, it is true where a key is seen, or else it is added
        to the scores.
        """
        grouped = self.q[run].unflatten(1, (self.k.shape[1], -1))  # [queries, kv heads, heads in a group, dim]
        products = torch.einsum("qhgd,khd->qhgk", grouped, self.k).flatten(1, 2)
        return weights_of(products, mask, self.scoring)


def weights_of(products: torch.Tensor, mask: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """Turns the products of queries and keys, [..., query heads, keys], into weights of that shape."""
    scores = products * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.float()[:, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]  # a sink takes its share, and has no value


def runs_of_queries(count: int, scores_of_each: int) -> Iterator[slice]:
    """Cuts so many queries into runs whose scores take little memory."""
    length = max(_SCORES_AT_ONCE // scores_of_each, 1)
    for start in range(0, count, length):
        yield slice(start, start + length)


def causal_mask(positions: torch.Tensor, key_count: int, window: int | None = None) -> torch.Tensor:
    """Returns [queries, 1, keys]: whether the query at each of these positions sees each key."""
    distance = positions[:, None, None] - torch.arange(key_count, device=positions.device)  # how far back the key lies
    visible = distance >= 0
    if window:
        visible &= distance < window
    return visible
