"""One pair's cells: what each puts into the prompt's run, and which of them would change nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.layers import model_layers
from steerline_data.patching import Match, Tokenised, align
from steerline_data.positions import Positions, parse_positions
from steerline_data.sites import Site
from steerline_data.specs import PatchSpec
from steerline_server.calls.common import Row
from steerline_server.calls.noise import Pushes, pushes_for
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

_Cell = tuple[Sequence[int], Sequence[tuple[int, ...]], Sequence[Match]]  # its layers, heads and positions


class PatchWork(NamedTuple):
    item: Item
    pushes: Pushes | None
    case_of_cell: list[int]  # the first case, which is the prompt's own run, where the cell changes nothing


class PatchGrid:
    def __init__(self, model: ModelInfo, spec: PatchSpec, row: Row, source: Row) -> None:
        self.row, self._source, self._by = row, source, spec.by
        self._model = model
        self._site = site = model.site(0, spec.site, spec.heads)
        self._layers = model_layers(spec.layers, model.layers)
        heads = site.heads or range(model.heads * ("head" in spec.by))
        self._heads: list[tuple[int, ...]] = [(head,) for head in heads] or [()]
        self._matches = align(spec.positions, *(Tokenised(len(one.context), one.spans()) for one in (row, source)))
        self._alike = _alike(model, row, source)
        if "position" not in spec.by:
            # A state from another position changes those after it, which are then no longer the source's.
            moved = (match.position for match in self._matches if match.position != match.source)
            self._alike = min([self._alike, *moved])
        self._read = sorted({match.source for match in self._matches if not self._is_own(match, None)})
        sizes = {"layer": len(self._layers), "head": len(self._heads), "position": len(self._matches)}
        self.count = int(np.prod([sizes[axis] for axis in spec.by]))
        self.state_bytes = 4 * len(self._read) * len(self._layers) * model.width(site.whole)

    def source_item(self) -> Item:
        readouts: list[Readout] = [Choices(self._source.choices)]
        if self._read:
            sites = tuple(Site(layer, self._site.component) for layer in self._layers)
            readouts.append(States(sites, self._read, Activations(self._model.width(sites[0]))))
        return Item(self._source.context, CaseList([self._source.case]), tuple(readouts))

    def item(self, states: NDArray[np.float32] | None) -> PatchWork:
        """The prompt under each cell, from the source's states."""
        rows = np.zeros(len(self.row.context), np.int64)
        rows[[match.position for match in self._matches]] = np.searchsorted(
            self._read, [m.source for m in self._matches]
        )
        patches = {} if states is None else {layer: Patch(states[:, at], rows) for at, layer in enumerate(self._layers)}
        cases, case_of_cell = [self.row.case], []
        for layers, heads, matches in self._cells():
            edits = [
                Edit(Site(layer, self._site.component, head), _positions(places), patches[layer])
                for layer in layers
                if (places := [match.position for match in matches if not self._is_own(match, layer)])
                for head in heads
            ]
            case_of_cell.append(len(cases) if edits else 0)
            cases += [in_order([*self.row.case, *edits])] if edits else []
        if pushes := pushes_for(self._model, cases):
            cases = pushes.among(cases)
        return PatchWork(Item(self.row.context, CaseList(cases), (Choices(self.row.choices),)), pushes, case_of_cell)

    def columns(self, spell: Callable[[int], str]) -> pa.Table:
        """For the prompt, the source, and each cell."""
        spelled, records = cache(spell), list[dict[str, object]]([{"run": "prompt"}, {"run": "source"}])
        for layers, heads, (match, *_) in self._cells():
            record: dict[str, object] = {"run": "patched", "site": self._site.component}
            records.append(record)
            record |= {"layer": layers[0]} if "layer" in self._by else {}
            record |= {"head": heads[0][0]} if "head" in self._by else {}
            if "position" in self._by:
                token = spelled(self.row.context[match.position])
                record |= {"position": match.position, "token": token, "span": match.span}
        return pa.Table.from_pylist(records, schemas.CELL)

    def _cells(self) -> Iterator[_Cell]:
        return product(
            [[layer] for layer in self._layers] if "layer" in self._by else [self._layers],
            [[head] for head in self._heads] if "head" in self._by else [self._heads],
            [[match] for match in self._matches] if "position" in self._by else [self._matches],
        )

    def _is_own(self, match: Match, layer: int | None) -> bool:
        """Whether the source's state there is the prompt's own; for no layer, at every one."""
        if match.position != match.source:
            return False
        embedding = layer == 0 and self._site.component == "resid_pre" and not self.row.case
        same_token = self.row.context[match.position] == self._source.context[match.source]
        return match.position < self._alike or (embedding and same_token)


def _alike(model: ModelInfo, row: Row, source: Row) -> int:
    """How many tokens both runs start with, steered alike."""
    if model.rope_switch:  # a state may then depend on the length of what follows it
        return 0
    mine, theirs = (cover(one.case, len(one.context)) for one in (row, source))
    parting = (at for at in (*mine.starts, *theirs.starts) if mine.at(at) != theirs.at(at))
    return min([common_prefix(row.context, source.context), *parting])


def _positions(ascending: list[int]) -> Positions:
    runs = ([at for _, at in run] for _, run in groupby(enumerate(ascending), lambda pair: pair[1] - pair[0]))
    return parse_positions(",".join(f"{run[0]}:{run[-1] + 1}" for run in runs))
