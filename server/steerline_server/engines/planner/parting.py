"""Each case's edits, grouped by the layer after which they need a fork, and where the batch's cases part ways."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from steerline_server.engines.edits.edit import Case


class EditGroup(NamedTuple):
    """The consecutive edits of one case that have the same fork layer."""

    fork_layer: int
    edits: range  # their places in the case
    # Whether another case of the batch has the same groups before this one, and then a different group, or ends. The
    # planner then forks anew for this group, so that the two cases can share their rows up to here.
    parts_ways: bool


@dataclass
class _Node:
    """A node of a trie of cases. Its path from the root is a sequence of groups that some cases begin with."""

    children: dict[Hashable, "_Node"] = field(default_factory=dict)  # by the next group's content
    ends_a_case: bool = False

    @property
    def is_branch(self) -> bool:
        """Whether the cases that reach it go on in more than one way. To end here is one way."""
        if self.ends_a_case:
            return len(self.children) > 0
        return len(self.children) > 1


class _Walked(NamedTuple):
    """A group, before the trie has all of the cases."""

    fork_layer: int
    edits: range
    node_before: _Node


def group_edits(cases: Iterable[Case]) -> dict[int, list[EditGroup]]:
    """Returns the groups of each case, under the case's `id`, which is far quicker than its hash."""
    root = _Node()
    walks: dict[int, list[_Walked]] = {}
    for case in cases:
        if id(case) not in walks:
            walks[id(case)] = _add_to_trie(root, case)
    groups = {}
    for case_id, walk in walks.items():
        groups[case_id] = [EditGroup(step.fork_layer, step.edits, step.node_before.is_branch) for step in walk]
    return groups


def _add_to_trie(root: _Node, case: Case) -> list[_Walked]:
    walk = []
    node = root
    start = 0
    for fork_layer, edits in groupby(case, key=lambda edit: edit.site.fork_layer):
        content = tuple((edit.effect, edit.positions) for edit in edits)
        stop = start + len(content)
        walk.append(_Walked(fork_layer, range(start, stop), node))
        node = node.children.setdefault(content, _Node())
        start = stop
    node.ends_a_case = True
    return walk
