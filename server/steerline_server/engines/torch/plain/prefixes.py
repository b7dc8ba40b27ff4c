"""Which sequences of a batch start from a copy of one cached prefix. It needs no tensors.

Sequences can share the tokens that they have alike, that are steered alike, and that nobody reads. That covers a
prompt under its cases, a case under its choices, and prompts under one instruction. A recurrent state cannot be cut
back to an earlier token, so a sequence has just one prefix, which is run from its start.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.tokens import Ids

PASS_TOKENS = 32  # a pass of its own costs about as much as so many more tokens in another


class Candidate(NamedTuple):
    tokens: Ids
    unread: int  # how many of them come before the first that is read
    case: Case
    prompt_length: int
    share_of_layers: float = 1.0  # that it must pass through. A prefix passes through all.


@dataclass(frozen=True, eq=False)
class Prefix:
    length: int
    members: list[int]  # places among the candidates
    saving: float  # in tokens through the whole model


def find_prefixes(candidates: Sequence[Candidate], may_start_at: Callable[[int, int], bool]) -> list[Prefix]:
    """Returns the prefixes that save work. `may_start_at` takes a candidate's place and the length of a prefix.

    A sequence's *history* is its unread tokens with their steering. Sorted by that, those that start alike lie
    together. From the longest common start to the shortest, each run of them may form a prefix, which saves its length
    for each member and costs its length and `PASS_TOKENS` once.

    Take three prompts with 80 unread tokens, of which the first 50 are the same, under two cases each:

        order        A1  A2  B1  B2  C1  C2
        in_common      80  50  80  50  80

        length 80    three runs, such as A1 A2     each saves 2 * 80 - (80 + 32) = 48, and becomes a prefix
        length 50    one run, of all six           saves 6 * 50 - (50 + 32) = 218, so it replaces them: 218 > 3 * 48

    Under 20 cases a prompt's own prefix saves 1,488, and the shorter would spare its members only 1,000. So it stays.
    """
    histories = _histories(candidates)
    order = sorted(range(len(candidates)), key=histories.__getitem__)
    in_common = np.array([_common_length(histories[a], histories[b]) for a, b in pairwise(order)], np.int64)

    # By place. At first each has an empty prefix to itself.
    prefix_of = [Prefix(length=0, members=[place], saving=0) for place in range(len(candidates))]
    for length in np.unique(in_common[in_common > 0])[::-1].tolist():
        run_starts = np.flatnonzero(in_common < length) + 1
        for start, stop in pairwise([0, *run_starts.tolist(), len(order)]):
            if length in in_common[start : stop - 1]:  # or else it is one sequence, or was tried at a greater length
                present = dict.fromkeys(prefix_of[place] for place in order[start:stop])
                able = [old for old in present if all(may_start_at(place, length) for place in old.members)]
                if merged := _merged(able, length, candidates):
                    for place in merged.members:
                        prefix_of[place] = merged
    return [prefix for prefix in dict.fromkeys(prefix_of) if prefix.length]


def _merged(present: Sequence[Prefix], length: int, candidates: Sequence[Candidate]) -> Prefix | None:
    """Returns a shorter prefix for those of the present ones that gain by it, if together they gain what it costs."""
    members = []
    saving = -float(length + PASS_TOKENS)
    given_up = 0.0
    for old in present:
        spared = length * sum(candidates[place].share_of_layers for place in old.members)
        if spared > old.saving:
            members += old.members
            saving += spared
            given_up += old.saving
    return Prefix(length, members, saving) if saving > given_up else None


def _histories(candidates: Sequence[Candidate]) -> list[bytes]:
    """Returns each one's unread tokens, each beside a number for its steering, as the bytes of int32 [tokens, 2]."""
    steerings: dict[Hashable, int] = {}
    distinct: dict[bytes, bytes] = {}  # so that a long prompt is held once, however many cases it has
    histories = []
    for candidate in candidates:
        history = np.empty((candidate.unread, 2), np.int32)
        history[:, 0] = candidate.tokens[: candidate.unread]
        for positions, covering in cover(candidate.case, candidate.prompt_length).runs(0, candidate.unread):
            effects = tuple(candidate.case[place].effect for place in covering)
            history[positions.start : positions.stop, 1] = steerings.setdefault(effects, len(steerings))
        as_bytes = history.tobytes()
        histories.append(distinct.setdefault(as_bytes, as_bytes))
    return histories


def _common_length(history: bytes, other: bytes) -> int:
    entries = np.frombuffer(history, np.int64)  # one for each token
    other_entries = np.frombuffer(other, np.int64)
    length = min(len(entries), len(other_entries))
    differences = np.flatnonzero(entries[:length] != other_entries[:length])
    return int(differences[0]) if len(differences) else length
