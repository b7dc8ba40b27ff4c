"""The nodes and edges of a model's graph, by their names.

A node is the embeddings (`input`), a head (`a9.h6`), an MLP (`m3`), or `logits`. Where several heads share keys and
values, those enter a node of their own, such as `a9.kv2`.
"""

import re
from typing import Literal, NamedTuple

from steerline_data.errors import SteerlineError

INPUT = "input"
LOGITS = "logits"
NodeKind = Literal["input", "head", "kv head", "mlp", "logits"]
_HEAD = re.compile(r"a([0-9]{1,9})\.(h|kv)([0-9]{1,9})")
_MLP = re.compile(r"m([0-9]{1,9})")


class Edge(NamedTuple):
    source: str
    target: str
    input: str | None = None  # "q", "k" or "v" where the target is a head


class Node(NamedTuple):
    kind: NodeKind
    layer: int | None = None
    head: int | None = None

    @classmethod
    def named(cls, name: str) -> "Node":
        if name == INPUT:
            return cls("input")
        if name == LOGITS:
            return cls("logits")
        if mlp := _MLP.fullmatch(name):
            return cls("mlp", int(mlp[1]))
        if head := _HEAD.fullmatch(name):
            layer, letters, number = head.groups()
            return cls("head" if letters == "h" else "kv head", int(layer), int(number))
        raise SteerlineError(f"{name!r:.40} is no node; use input, logits, a head such as a9.h6, or an MLP such as m3")

    @property
    def name(self) -> str:
        match self.kind:
            case "head":
                return f"a{self.layer}.h{self.head}"
            case "kv head":
                return f"a{self.layer}.kv{self.head}"
            case "mlp":
                return f"m{self.layer}"
            case _:
                return self.kind
