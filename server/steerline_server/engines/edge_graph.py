"""A model's graph of heads and MLPs, with a number for each edge.

The *writers* add to the residual stream. They are numbered in the order in which they do: the embeddings, layer 0's
heads, its MLP, layer 1's heads, and so on. Each input of a later node reads the stream, and so has an edge from every
writer before it. The inputs of one kind in one layer all have the same writers, and are an `InputGroup`.

With one layer of two heads that share their keys and values, the edges have these numbers:

    group    target    from: input   a0.h0   a0.h1   m0
    q        a0.h0           0
             a0.h1           1
    k        a0.kv0          2
    v        a0.kv0          3
    mlp      m0              4       5       6
    logits   logits          7       8       9       10
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.edges import INPUT, LOGITS, Edge, Node
from steerline_data.errors import SteerlineError
from steerline_data.sites import QKV
from steerline_server.engines.base import ModelInfo

InputKind = Literal["q", "k", "v", "mlp", "logits"]


class InputGroup(NamedTuple):
    kind: InputKind
    targets: list[str]  # the name of each input's node
    writer_count: int  # the first so many writers reach it
    first_edge: int

    @property
    def edges(self) -> slice:
        """The numbers of its edges, which lie as [targets, writers]."""
        return slice(self.first_edge, self.first_edge + len(self.targets) * self.writer_count)

    @property
    def input_name(self) -> str | None:
        """What an `Edge` has as its `input`."""
        return self.kind if self.kind in QKV else None


class EdgeGraph:
    def __init__(self, model: ModelInfo) -> None:
        self._heads = model.heads
        self.mlp_reads_attention = "resid_mid" in model.site_widths  # and otherwise the two run in parallel
        self.writers = [INPUT]
        self.groups: list[InputGroup] = []
        self.edge_count = 0
        self.layers = [self._add_layer(layer, model.kv_heads) for layer in range(model.layers)]
        self.logits = self._add_group("logits", [LOGITS], len(self.writers))

    def heads_of(self, layer: int) -> slice:
        """Returns the places of a layer's heads among the writers."""
        mlp = self.mlp_of(layer)
        return slice(mlp - self._heads, mlp)

    def mlp_of(self, layer: int) -> int:
        """Returns the place of a layer's MLP among the writers."""
        return (layer + 1) * (self._heads + 1)

    def numbers(self, edges: Sequence[Edge]) -> NDArray[np.int64]:
        """Returns each edge's number. It refuses one that the model lacks, and one that is listed twice."""
        writer_numbers = {name: number for number, name in enumerate(self.writers)}
        edges_into: dict[tuple[str, str | None], range] = {}  # by the target and its input
        for group in self.groups:
            for place, target in enumerate(group.targets):
                first = group.first_edge + place * group.writer_count
                edges_into[target, group.input_name] = range(first, first + group.writer_count)

        numbers: dict[int, Edge] = {}
        for edge in edges:
            candidates = edges_into.get((edge.target, edge.input), range(0))
            writer = writer_numbers.get(edge.source)
            if writer is None or writer >= len(candidates):
                raise SteerlineError(
                    f"this model has no edge {_described(edge)}; an edge runs from one of its nodes to a later one"
                )
            if candidates[writer] in numbers:
                raise SteerlineError(f"the edge {_described(edge)} is listed twice")
            numbers[candidates[writer]] = edge
        return np.array(list(numbers), np.int64)

    def _add_layer(self, layer: int, kv_heads: int) -> dict[InputKind, InputGroup]:
        heads = [Node("head", layer, head).name for head in range(self._heads)]
        takers_of_keys = heads
        if kv_heads < self._heads:
            takers_of_keys = [Node("kv head", layer, head).name for head in range(kv_heads)]
        mlp = Node("mlp", layer).name

        before_the_layer = len(self.writers)
        before_the_mlp = before_the_layer + self._heads if self.mlp_reads_attention else before_the_layer
        self.writers += [*heads, mlp]
        return {
            "q": self._add_group("q", heads, before_the_layer),
            "k": self._add_group("k", takers_of_keys, before_the_layer),
            "v": self._add_group("v", takers_of_keys, before_the_layer),
            "mlp": self._add_group("mlp", [mlp], before_the_mlp),
        }

    def _add_group(self, kind: InputKind, targets: list[str], writer_count: int) -> InputGroup:
        group = InputGroup(kind, targets, writer_count, first_edge=self.edge_count)
        self.groups.append(group)
        self.edge_count = group.edges.stop
        return group


def _described(edge: Edge) -> str:
    into = f"the input {edge.input!r:.40} of " if edge.input else ""
    return f"from {edge.source!r:.40} to {into}{edge.target!r:.40}"
