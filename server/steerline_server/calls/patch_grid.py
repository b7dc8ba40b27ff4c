"""One pair's grid: what each point puts into the prompt's run, and which points would change nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.layers import model_layers
from steerline_data.patching import Match, Tokenised, align
from steerline_data.positions import positions_at
from steerline_data.sites import Site
from steerline_data.specs import PatchSpec
from steerline_server.calls.noise import Pushes, pushes_for
from steerline_server.calls.prompts import CheckedPrompt
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.from_steers import in_order
from steerline_server.engines.edits.operators import Patch
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.base import Readout
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.states import Activations, States
from steerline_server.engines.tokens import common_prefix

T = TypeVar("T")


class _Point(NamedTuple):
    """What one point of the grid patches. It has one of what is an axis of the grid, and all of what is not."""

    layers: Sequence[int]
    heads: Sequence[int]  # empty where the site is patched whole
    matches: Sequence[Match]


class PatchWork(NamedTuple):
    item: Item
    pushes: Pushes | None
    case_of_point: list[int]  # 0, the prompt's own run, where the point changes nothing


class PatchGrid:
    def __init__(self, model: ModelInfo, spec: PatchSpec, prompt: CheckedPrompt, source: CheckedPrompt) -> None:
        self.prompt = prompt
        self._source = source
        self._model = model
        self._axes = spec.by
        site = model.site(0, spec.site, spec.heads)
        self._component = site.component
        self._layers = model_layers(spec.layers, model.layers)
        self._heads: Sequence[int] = site.heads
        if not site.heads and "head" in spec.by:
            self._heads = range(model.heads)
        self._matches = align(spec.positions, _tokenised(prompt), _tokenised(source))

        # Before this position, the source's states are the prompt's own.
        self._first_difference = _shared_start(model, prompt, source)
        if "position" not in spec.by:
            # A state from another position changes those after it, which are then no longer the source's.
            moved = [match.position for match in self._matches if match.position != match.source]
            self._first_difference = min([self._first_difference, *moved])
        self._source_positions = sorted({match.source for match in self._matches if not self._is_unchanged(match)})

        self.point_count = len(self._along("layer", self._layers))
        self.point_count *= len(self._along("head", self._heads))
        self.point_count *= len(self._along("position", self._matches))
        sites = tuple(Site(layer, self._component) for layer in self._layers)
        self._source_states = States(sites, self._source_positions, Activations(model.width(site.whole)))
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
        for point in self._points():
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

    def labels(self, spell: Callable[[int], str]) -> pa.Table:
        """Returns the columns that describe the prompt's own run, its source's, and then each point."""
        spelled = cache(spell)
        records: list[dict[str, object]] = [{"run": "prompt"}, {"run": "source"}]
        for point in self._points():
            record: dict[str, object] = {"run": "patched", "site": self._component}
            if "layer" in self._axes:
                record["layer"] = point.layers[0]
            if "head" in self._axes:
                record["head"] = point.heads[0]
            if "position" in self._axes:
                [match] = point.matches
                token = spelled(self.prompt.context[match.position])
                record.update(position=match.position, token=token, span=match.span)
            records.append(record)
        return pa.Table.from_pylist(records, schemas.GRID_POINT)

    def _points(self) -> Iterator[_Point]:
        """Yields them by layer, head and position."""
        by_layer = self._along("layer", self._layers)
        by_head = self._along("head", self._heads)
        by_position = self._along("position", self._matches)
        for layers, heads, matches in product(by_layer, by_head, by_position):
            yield _Point(layers, heads, matches)

    def _along(self, axis: str, members: Sequence[T]) -> list[Sequence[T]]:
        """Returns the steps along an axis: each member by itself or, if the grid lacks that axis, all at once."""
        if axis in self._axes:
            return [[member] for member in members]
        return [members]

    def _patches(self, states: NDArray[np.float32]) -> dict[int, Patch]:
        """Returns the operator for each layer."""
        # [the prompt's tokens]: for each position that is patched, the place of its state among those that were read
        state_of = np.zeros(len(self.prompt.context), np.int64)
        positions = [match.position for match in self._matches]
        state_of[positions] = np.searchsorted(self._source_positions, [match.source for match in self._matches])
        return {layer: Patch(states[:, index], state_of) for index, layer in enumerate(self._layers)}

    def _edits(self, point: _Point, patches: dict[int, Patch]) -> list[Edit]:
        """Returns an edit for each of the point's layers and heads at which it changes a state."""
        each_head: list[tuple[int, ...]] = [(head,) for head in point.heads] or [()]
        edits = []
        for layer in point.layers:
            if changed := [match.position for match in point.matches if not self._is_unchanged(match, layer)]:
                positions = positions_at(changed)
                edits += [Edit(Site(layer, self._component, heads), positions, patches[layer]) for heads in each_head]
        return edits

    def _is_unchanged(self, match: Match, layer: int | None = None) -> bool:
        """Whether the source's state there is the prompt's own: at this layer or, without one, at every layer."""
        if match.position != match.source:
            return False
        if match.position < self._first_difference:
            return True
        is_embedding = layer == 0 and self._component == "resid_pre" and not self.prompt.case
        return is_embedding and self.prompt.context[match.position] == self._source.context[match.source]


def _tokenised(prompt: CheckedPrompt) -> Tokenised:
    return Tokenised(len(prompt.context), prompt.spans)


def _shared_start(model: ModelInfo, prompt: CheckedPrompt, source: CheckedPrompt) -> int:
    """Counts the tokens that both runs start with, steered alike."""
    if model.rope_switch:  # a state may then depend on the length of what follows it
        return 0
    in_prompt = cover(prompt.case, len(prompt.context))
    in_source = cover(source.case, len(source.context))
    changes = (*in_prompt.starts, *in_source.starts)  # the positions at which other edits begin to act
    steered_unlike = [position for position in changes if in_prompt.at(position) != in_source.at(position)]
    return min([common_prefix(prompt.context, source.context), *steered_unlike])
