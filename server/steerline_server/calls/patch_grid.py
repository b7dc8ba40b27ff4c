"""One pair's grid: what each point puts into the prompt's run, and which points would change nothing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.patching import Match, Tokenised, align
from steerline_data.positions import positions_at
from steerline_data.sites import Site
from steerline_server.calls.noise import Pushes, pushes_for
from steerline_server.calls.pairs import CheckedPair
from steerline_server.calls.patch_points import GridAxes, PairPoints, Point
from steerline_server.calls.prompts import CheckedPrompt
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.from_steers import in_order
from steerline_server.engines.edits.operators import Patch
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.states import Activations, States


class PatchWork(NamedTuple):
    item: Item
    pushes: Pushes | None
    case_of_point: list[int]  # 0, the prompt's own run, where the point changes nothing


class PatchGrid:
    def __init__(self, model: ModelInfo, axes: GridAxes, positions: str | None, pair: CheckedPair) -> None:
        self.pair = pair
        self.prompt = pair.prompt
        self.axes = axes
        self._source = pair.source
        self._model = model
        self.matches = align(positions, _tokenised(pair.prompt), _tokenised(pair.source))
        self.points = PairPoints(axes, self.matches)

        # Before this position, the source's states are the prompt's own.
        self._first_difference = pair.shared_start(model)
        if "position" not in axes.names:
            # A state from another position changes those after it, which are then no longer the source's.
            moved = [match.position for match in self.matches if match.position != match.source]
            self._first_difference = min([self._first_difference, *moved])
        self.changing = [match for match in self.points.matches_in_use() if not self._is_unchanged(match)]
        self._source_positions = sorted({match.source for match in self.changing})

        sites = tuple(Site(layer, axes.component) for layer in axes.layers)
        self._source_states = States(sites, self._source_positions, Activations(max(axes.widths)))
        self.state_bytes = self._source_states.case_bytes

    def source_item(self) -> Item:
        readouts: list[Readout] = [Choices(self._source.choices)]
        if self._source_positions:
            readouts.append(self._source_states)
        return Item(self._source.context, CaseList([self._source.case]), tuple(readouts))

    def work(self, states: NDArray[np.float32] | None) -> PatchWork:
        """Returns the prompt under each point, from the source's states [positions read, layers, width]."""
        patches = {} if states is None else self._patches(states)
        cases = [self.prompt.case]
        case_of_point = []
        for point in self.points:
            if edits := self._edits(point, patches):
                case_of_point.append(len(cases))
                cases.append(in_order([*self.prompt.case, *edits]))
            else:
                case_of_point.append(0)
        pushes = pushes_for(self._model, cases)
        if pushes:
            cases = pushes.among(cases)
        item = Item(self.prompt.context, CaseList(cases), (Choices(self.prompt.choices),))
        return PatchWork(item, pushes, case_of_point)

    def _patches(self, states: NDArray[np.float32]) -> dict[int, Patch]:
        """Returns the operator for each layer."""
        # [the prompt's tokens]: for each position that is patched, the place of its state among those that were read
        state_of = np.zeros(len(self.prompt.context), np.int64)
        positions = [match.position for match in self.changing]
        state_of[positions] = np.searchsorted(self._source_positions, [match.source for match in self.changing])
        patches = {}
        for index, (layer, width) in enumerate(zip(self.axes.layers, self.axes.widths, strict=True)):
            patches[layer] = Patch(states[:, index, :width], state_of)
        return patches

    def _edits(self, point: Point, patches: dict[int, Patch]) -> list[Edit]:
        """Returns an edit for each of the point's sites at which it changes a state."""
        edits = []
        for site in point.sites:
            if changed := [match.position for match in point.matches if not self._is_unchanged(match, site.layer)]:
                edits.append(Edit(site, positions_at(changed), patches[site.layer]))
        return edits

    def _is_unchanged(self, match: Match, layer: int | None = None) -> bool:
        """Whether the source's state there is the prompt's own: at this layer or, without one, at every layer."""
        if match.position != match.source:
            return False
        if match.position < self._first_difference:
            return True
        is_embedding = layer == 0 and self.axes.component == "resid_pre" and not self.prompt.case
        return is_embedding and self.prompt.context[match.position] == self._source.context[match.source]


def _tokenised(prompt: CheckedPrompt) -> Tokenised:
    return Tokenised(len(prompt.context), prompt.spans)
