"""What a readout and its result tell the planner, the cache and the scheduler, which know none of them by name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from steerline_data.sites import Site
from steerline_server.engines.tokens import Ids

FLOAT32_BYTES = 4


class Readout(ABC):
    """Something that an item wants from its pass through the model, under each of its cases.

    It names some sites and some tokens, and an engine computes the state of each such token at each such site. The
    tokens are those at `positions_read`, and then those along each of its `continuations` in turn.
    """

    # Whether its result is made of hidden states. The cache then keeps no copy of the item's states: there are many,
    # and the caller has them already.
    gives_states: ClassVar[bool] = False

    @abstractmethod
    def sites_read(self, layers: int) -> Sequence[Site]:
        """Lists its sites, in a model of so many layers. What goes to the head is read at `last_output(layers)`."""

    @property
    def positions_read(self) -> Sequence[int]:
        """Positions among the item's own tokens, ascending."""
        return ()

    @property
    def continuations(self) -> tuple[Ids, ...]:
        """Tokens to run after the item's own. Along each, it reads the item's last token and then all of these."""
        return ()

    @property
    @abstractmethod
    def case_bytes(self) -> int:
        """The size of its result for one case."""

    @property
    def own_work(self) -> int:
        """What it computes besides its item's pass, in tokens through the model. No other item shares that."""
        return 0

    @property
    def compares_with_first_case(self) -> bool:
        """Whether every run of the item's cases must include the first one."""
        return False

    def without_first_case(self) -> Self:
        """Returns the readout for a later run of the item's cases."""
        return self


class Result(ABC):
    """What an engine gives back for one readout."""

    __slots__ = ()

    @abstractmethod
    def is_finite(self) -> bool:
        """Says whether it is free of NaN and infinity."""

    @property
    @abstractmethod
    def message_bytes(self) -> int:
        """About how much of a message it takes."""


class CaseResult(Result):
    """A result with an entry for each case. Only items whose results are all of this kind may have several cases."""

    __slots__ = ()

    @abstractmethod
    def of_cases(self, run: slice) -> Self:
        """Returns the result for a run of its cases."""

    @classmethod
    @abstractmethod
    def joined(cls, results: Sequence[Self]) -> Self:
        """Returns one result with the cases of all of these, in turn."""


class LongResult(Result):
    """A result that may exceed a message, and so reaches its caller a few *entries* at a time.

    Its entries are equally large, and it says itself what they are: positions, say, or the rows of a table.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def entry_count(self) -> int: ...

    @abstractmethod
    def of_entries(self, run: slice) -> Self:
        """Returns a copy of the result for a run of its entries, which does not keep the whole in memory."""


def last_output(layers: int) -> Site:
    """Returns the site from which the head reads: the last block's output."""
    return Site(layers - 1)
