"""The readout of a generation's next token."""

from collections.abc import Sequence
from dataclasses import dataclass

from steerline_data.sites import Site
from steerline_server.engines.generation import Generation
from steerline_server.engines.readouts.base import Readout, last_output


@dataclass(frozen=True)
class NextToken(Readout):
    """Gives a `SampledToken`, from the item's last token."""

    generation: Generation
    position: int  # of that token

    def sites_read(self, layers: int) -> Sequence[Site]:
        """Lists the head's site, and then the sites of the monitors and the gates."""
        return (last_output(layers), *self.generation.watched_sites)

    @property
    def positions_read(self) -> Sequence[int]:
        return (self.position,)

    @property
    def case_bytes(self) -> int:
        return 0  # a generation's unread tokens have a budget of their own
