"""Edges in order: by their scores, or as a user gives them. And how many of the first make each circuit."""

import warnings
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import polars as pl
import pyarrow as pa

from steerline_data import schemas
from steerline_data.edges import Edge, Node
from steerline_data.errors import SteerlineError, error_context
from steerline_data.field_types import Index
from steerline_data.specs import MOST_CIRCUIT_EDGES, MOST_CIRCUIT_SIZES
from steerline_data.validation import list_of, record

DRAWN_EDGES = 50  # in a picture, by default
_SHARES_OF_ALL_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1)
_SHARES_OF_GIVEN_EDGES = (0.01, 0.03, 0.1, 0.3, 1)
_EDGE_COLUMNS = schemas.EDGE.names


class MeanScores:
    """Every edge's mean score over the pairs of all calls so far. It holds one number for each edge."""

    def __init__(self) -> None:
        self._edges = schemas.EDGE.empty_table()
        self._sums = np.zeros(0)  # [edges], over the pairs
        self._pairs = 0

    def add(self, scores: pa.Table) -> None:
        """Takes the whole table of one call to ScoreEdges."""
        edges = scores.select(_EDGE_COLUMNS)
        if not self._pairs:
            self._edges = edges
            self._sums = np.zeros(len(edges))
        elif not edges.equals(self._edges):
            raise SteerlineError("two calls gave different edges; let every replica run the same release and model")
        pairs = scores["pairs"][0].as_py()
        self._sums += scores["score"].to_numpy() * pairs
        self._pairs += pairs

    def ranked(self) -> pl.DataFrame:
        """Returns the edges with their `score`, the largest absolute one first."""
        edges = pl.DataFrame(self._edges).with_columns(score=pl.Series(self._sums / self._pairs))
        return edges.sort(pl.col("score").abs(), descending=True, maintain_order=True)


def checked_edges(given: pl.DataFrame) -> pl.DataFrame:
    """Returns a user's frame of edges in its own order, with the four columns of a ranking. `score` may be null."""
    if missing := [column for column in _EDGE_COLUMNS if column not in given.columns]:
        raise SteerlineError(f"edges must have the columns source, target and input, and lack {', '.join(missing)}")
    if given.is_empty():
        raise SteerlineError("there are no edges")
    score = pl.col("score") if "score" in given.columns else pl.lit(None)
    try:
        edges = given.select(pl.col(_EDGE_COLUMNS).cast(pl.String), score=score.cast(pl.Float64))
    except pl.exceptions.PolarsError:
        raise SteerlineError("the edges' source, target and input must be texts, and any score a number") from None
    edges = edges.with_columns(pl.col("input").replace("", None), pl.col("score").fill_nan(None))

    with error_context("edges"):
        for name in pl.concat([edges["source"], edges["target"]]).unique(maintain_order=True):
            Node.named(name or "")
    repeated = edges.filter(pl.struct(_EDGE_COLUMNS).is_duplicated())
    if not repeated.is_empty():
        [edge] = first_edges(repeated, 1)
        raise SteerlineError(f"the edge from {edge.source} to {edge.target} is given twice; give each once")
    return edges


def first_edges(ranked: pl.DataFrame, count: int) -> list[Edge]:
    return [Edge(*row) for row in ranked.head(count).select(_EDGE_COLUMNS).iter_rows()]


@record()
class _Sizes:
    sizes: Annotated[Sequence[int], list_of(Index, "numbers of edges")]


def checked_sizes(given: Sequence[int]) -> list[int]:
    """Returns a user's sizes in ascending order. It needs no edges, so it can come before any work."""
    sizes = sorted(set(_Sizes(given).sizes))
    if not 1 <= len(sizes) <= MOST_CIRCUIT_SIZES:
        raise SteerlineError(f"give from 1 to {MOST_CIRCUIT_SIZES} sizes, not {len(sizes)}")
    if sizes[-1] > MOST_CIRCUIT_EDGES:
        raise SteerlineError(f"a circuit may have up to {MOST_CIRCUIT_EDGES} edges, not {sizes[-1]}")
    return sizes


def sizes_within(sizes: Sequence[int], edge_count: int) -> list[int]:
    """Takes a size that is too large for all of the edges. A user cannot know their number before they are scored."""
    if max(sizes) > edge_count:
        warnings.warn(f"there are only {edge_count:,} edges, so that is the largest size", stacklevel=1)
    return sorted({min(size, edge_count) for size in sizes})


def default_sizes(edge_count: int, of_whole_graph: bool) -> list[int]:
    """Returns sizes up to a tenth of a model's edges, or up to all that a user chose; and the size of the picture."""
    shares = _SHARES_OF_ALL_EDGES if of_whole_graph else _SHARES_OF_GIVEN_EDGES
    sizes = [max(round(share * edge_count), 1) for share in shares]
    return sorted({min(size, edge_count, MOST_CIRCUIT_EDGES) for size in [*sizes, DRAWN_EDGES]})
