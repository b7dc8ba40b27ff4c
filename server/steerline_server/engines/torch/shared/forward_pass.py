"""The shared path's side of `ForwardPass`: what readers may ask of a batch that has been planned."""

from collections.abc import Sequence

from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.planner.indices import Places, Rows
from steerline_server.engines.torch.readouts.head import Head
from steerline_server.engines.torch.readouts.reader import TakeStates
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.steps import Step
from steerline_server.engines.torch.site_hooks import Read


class SharedPass:
    """Turns the plan's rows into places in each layer's tensor, and adds reads to the layers' site hooks."""

    items_run_together = True

    def __init__(self, steps: Sequence[Step], model: ModelInfo, decoder: Decoder) -> None:
        self.model = model
        self.head: Head = decoder
        self.decoder = decoder
        self._steps = steps

    def read(self, site: Site, rows: Rows, take: TakeStates) -> None:
        step = self._steps[site.layer]
        places = step.rows_at(site.component).searchsorted(rows)  # a layer's tensor holds its rows in ascending order
        step.visits[site.component].reads.append(Read(places, take, self.head.device))

    def keep_final(self, rows: Rows) -> Places:
        return self._steps[-1].after.searchsorted(rows)

    def gate_was_open(self, site: Site, row: int, edits_before: int) -> bool:
        """Says, after the pass, whether a gated edit acted on a row. So many others came before it at that site."""
        step = self._steps[site.layer]
        place = step.rows_at(site.component).searchsorted(row)
        turn = [turn for turn in step.visits[site.component].turns if place in turn.places][edits_before]
        assert turn.opened is not None
        return bool(turn.opened[int(turn.places.searchsorted(place))])
