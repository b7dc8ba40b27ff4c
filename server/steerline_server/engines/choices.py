"""A prompt's choices as a tree, so that choices that start alike share their tokens."""

from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class ChoiceTree:
    """Node 0 is the context's last token. The others are the choices' tokens, but for the last of each choice."""

    paths: tuple[tuple[int, ...], ...]  # for each node, the tokens from the context's end to it
    parents: tuple[int, ...]  # for each node; -1 for node 0
    # For each token of each choice: the choice, the node that predicts the token, and the token.
    picks: tuple[tuple[int, int, int], ...]


@lru_cache(maxsize=256)
def choice_tree(choices: tuple[tuple[int, ...], ...]) -> ChoiceTree:
    nodes: dict[tuple[int, ...], int] = {(): 0}
    picks = tuple(
        (index, nodes.setdefault(choice[:depth], len(nodes)), token)
        for index, choice in enumerate(choices)
        for depth, token in enumerate(choice)
    )
    return ChoiceTree(tuple(nodes), tuple(nodes[path[:-1]] if path else -1 for path in nodes), picks)
