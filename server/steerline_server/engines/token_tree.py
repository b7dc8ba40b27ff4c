"""The continuations of a prompt as a tree, so that those which start alike share their tokens."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from steerline_server.engines.tokens import Ids


@dataclass(frozen=True, eq=False)
class TokenTree:
    """Node 0 is the prompt's last token, and each other node is a token after it. A node comes after its parent.

    The continuations (5, 6), (5, 7) and () make these nodes:

        node     0    1      2        3
        path     ()   (5,)   (5, 6)   (5, 7)
        parent   0    0      1        1
    """

    paths: tuple[Ids, ...]  # for each node, the tokens from the prompt's end to it

    @cached_property
    def parents(self) -> tuple[int, ...]:
        """For each node, the node before it. Node 0 has none in the tree, and names itself."""
        return tuple(self._node_of_path[path[:-1]] for path in self.paths)

    @cached_property
    def added_tokens(self) -> Ids:
        """The tokens of the nodes after node 0."""
        return tuple(path[-1] for path in self.paths[1:])

    @cached_property
    def branches(self) -> list[Ids]:
        """The paths that no other goes on from. Every node lies on one of them."""
        inner_nodes = set(self.parents[1:])
        return [path for node, path in enumerate(self.paths) if node not in inner_nodes]

    def nodes_along(self, continuation: Ids) -> list[int]:
        """Lists node 0, and then the node of each of the continuation's tokens."""
        node = self._node_of_path[continuation]
        nodes = [node]
        while node != 0:
            node = self.parents[node]
            nodes.append(node)
        return nodes[::-1]

    @cached_property
    def _node_of_path(self) -> dict[Ids, int]:
        return {path: node for node, path in enumerate(self.paths)}


@lru_cache(maxsize=256)
def token_tree(continuations: tuple[Ids, ...]) -> TokenTree:
    paths: list[Ids] = [()]
    for continuation in continuations:
        paths += _prefixes(continuation)
    return TokenTree(tuple(dict.fromkeys(paths)))


def _prefixes(continuation: Ids) -> list[Ids]:
    """Lists the continuation's prefixes, from the empty one to the whole."""
    return [continuation[:length] for length in range(len(continuation) + 1)]
