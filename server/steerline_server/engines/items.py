"""The work that an engine is given. An experiment is prompts x cases x readouts, and an item is one prompt of it."""

from dataclasses import dataclass
from functools import cached_property

from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import Stream
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.readouts.next_token import NextToken
from steerline_server.engines.token_tree import TokenTree, token_tree
from steerline_server.engines.tokens import Ids


@dataclass(frozen=True)
class Item:
    """Tokens, under one or more cases, with their readouts.

    With a stream, it is a step of that generation: either a part of the prefill, or a decode step.
    Running an item again gives the same output, so a batch that fails can be run again in parts.
    """

    tokens: Ids
    cases: CaseList
    readouts: tuple[Readout, ...]
    stream: Stream | None = None

    @classmethod
    def prefill_step(cls, stream: Stream, tokens: Ids) -> "Item":
        """Makes the step that computes the keys and values of these tokens, and reads nothing."""
        return cls(tokens, stream.generation.cases, readouts=(), stream=stream)

    @classmethod
    def decode_step(cls, stream: Stream, tokens: Ids) -> "Item":
        """Makes the step that samples the token after these. All but the last have their keys and values."""
        next_token = NextToken(stream.generation, position=len(tokens) - 1)
        return cls(tokens, stream.generation.cases, (next_token,), stream)

    @property
    def is_decode_step(self) -> bool:
        return self.stream is not None and bool(self.readouts)

    @property
    def prompt_length(self) -> int:
        """The length in which the edits' positions count. In a generation, the tokens go on beyond it."""
        if self.stream is None:
            return len(self.tokens)
        return len(self.stream.generation.prompt)

    @cached_property
    def continuations(self) -> tuple[Ids, ...]:
        """Lists the continuations of all its readouts."""
        return tuple(continuation for readout in self.readouts for continuation in readout.continuations)

    @cached_property
    def tree(self) -> TokenTree:
        return token_tree(self.continuations)

    @property
    def length_with_tree(self) -> int:
        """Counts its own tokens, and those that its tree of continuations adds."""
        return len(self.tokens) + len(self.tree.added_tokens)

    @cached_property
    def read_span(self) -> range:
        """Returns the positions from the first that is read to the last. A prefill counts as reading its last token."""
        ends: list[int] = []
        for readout in self.readouts:
            if positions := readout.positions_read:
                ends += [positions[0], positions[-1]]
        if self.continuations or not ends:
            ends.append(len(self.tokens) - 1)
        return range(min(ends), max(ends) + 1)

    def last_layer(self, layers: int) -> int:
        """Returns the last layer that it must pass through, in a model of so many."""
        if self.stream is not None:  # the next step attends to its tokens at every layer
            return layers - 1
        return max(site.layer for readout in self.readouts for site in readout.sites_read(layers))

    @property
    def case_bytes(self) -> int:
        """The size of its output for one case."""
        return sum(readout.case_bytes for readout in self.readouts)

    @property
    def compares_with_first_case(self) -> bool:
        return any(readout.compares_with_first_case for readout in self.readouts)

    def with_cases(self, run: slice) -> "Item":
        """Makes the item for a run of its cases. If it compares with the first case, that one leads every run."""
        if run.start == 0:
            return Item(self.tokens, self.cases.part(run, with_first=False), self.readouts)
        if self.compares_with_first_case:
            return Item(self.tokens, self.cases.part(run, with_first=True), self.readouts)
        readouts = tuple(readout.without_first_case() for readout in self.readouts)
        return Item(self.tokens, self.cases.part(run, with_first=False), readouts)
