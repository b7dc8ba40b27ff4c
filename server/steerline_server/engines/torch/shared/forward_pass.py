"""The shared path's side of `ForwardPass`: what the readouts' code may ask of a batch that has been planned."""

from collections.abc import Sequence

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.planner.indices import Places, Rows
from steerline_server.engines.torch.attention.weights import TakeWeights
from steerline_server.engines.torch.readouts.head import Head
from steerline_server.engines.torch.readouts.reader import TakeStates
from steerline_server.engines.torch.shared.attention_reads import AttentionRead, QueryRows
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.steps import LayerStep
from steerline_server.engines.torch.site_hooks import StateRead


class SharedPass:
    """Turns the plan's rows into places in a layer's tensor, and adds reads to the layers' site hooks."""

    items_run_together = True  # all pass a site at once, so a reader may ask for many items' states in one read

    def __init__(self, steps: Sequence[LayerStep], model: ModelInfo, decoder: Decoder) -> None:
        self.model = model
        self.head: Head = decoder  # as much of the decoder as the readers of both paths may use
        self.decoder = decoder  # for the reader of next tokens, which only this path has
        self._steps = steps

    def read(self, site: Site, rows: Rows, take: TakeStates) -> None:
        """Arranges that `take` gets a copy of these rows' states at the site, after its edits."""
        hook = self._steps[site.layer].hook(site.component)
        hook.reads.append(StateRead(self._places(site, rows), take, self.decoder.device))

    def read_attention(self, layer: int, rows: Rows, heads: torch.Tensor | None, take: TakeWeights) -> None:
        """Arranges that `take` gets the weights with which these rows, of one sequence, attend to their history."""
        step = self._steps[layer]
        present = step.indices.rows
        assert step.indices.forest is not None  # since these rows run
        queries = QueryRows(rows=present.running.places(rows), places=present.attending.places(rows))
        step.attention_reads.append(AttentionRead(step.indices.forest, queries, heads, take, self.decoder.device))

    def keep_final(self, rows: Rows) -> Places:
        """Returns the places of these rows among the final states. Those are all the rows that leave the last step."""
        return self._steps[-1].indices.rows.leaving.places(rows)

    def gate_was_open(self, site: Site, row: int, edits_before: int) -> bool:
        """Says, after the pass, whether a gated edit acted on a row, which had so many earlier edits at that site."""
        [place] = self._places(site, np.array([row]))
        hook = self._steps[site.layer].hook(site.component)
        # The hook applies its edits in batches, and has one batch for each of the row's edits, in their order.
        batches_with_the_row = [batch for batch in hook.edits if place in batch.places]
        batch = batches_with_the_row[edits_before]
        place_in_batch = int(batch.places.searchsorted(place))  # its places ascend
        return batch.gates_were_open[place_in_batch]

    def _places(self, site: Site, rows: Rows) -> Places:
        return self._steps[site.layer].indices.rows.at(site.component).places(rows)
