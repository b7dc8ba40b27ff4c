"""The readouts of one batch on the shared path: what is read as the layers pass, and what the head gives at the end."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.cache.pool_stream import PoolStream
from steerline_server.engines.choices import choice_tree
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.items import Item, Output, States
from steerline_server.engines.planner.plan import Plan, read_sites
from steerline_server.engines.planner.trees import Index
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.head import score
from steerline_server.engines.torch.readouts.sampling import sample_tokens
from steerline_server.engines.torch.readouts.states import StateReader
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.steps import Step
from steerline_server.engines.torch.site_hooks import Read


class Readouts:
    """Adds its reads to the steps' visits."""

    def __init__(self, items: Sequence[Item], plan: Plan, steps: list[Step], model: ModelInfo, head: Decoder) -> None:
        self._items, self._plan, self._steps, self._model, self._head = items, plan, steps, model, head
        self._readers: list[tuple[list[int], StateReader]] = []
        for alike in _alike_states(items):
            wanted = list(alike.values())
            self._readers.append((list(alike), reader := StateReader(wanted, model, head)))
            rows = np.concatenate([plan.read[index] for index in alike], axis=1)
            for slot, site in enumerate(wanted[0].sites):
                self._read(site, rows[slot], partial(reader.put, slot))

        probes = defaultdict(list)  # site -> (item, probe, row, direction)
        for index, item in enumerate(items):
            if item.sample and item.sample.probes:
                row_at = self._sampled_rows(index)
                for probe, (site, direction) in enumerate(item.sample.probes):
                    probes[site].append((index, probe, row_at[site], direction))
        self._probed: list[tuple[int, int]] = []  # an item and a probe for each reading, as they are taken
        self._readings: list[torch.Tensor] = []
        for site, its in probes.items():
            directions = upload(np.array([one[3] for one in its]), head.device)
            take = partial(self._take_readings, [one[:2] for one in its], directions)
            self._read(site, np.array([one[2] for one in its]), take)

    def outputs(self, h: torch.Tensor) -> list[Output]:
        """From the last layer's output."""
        outputs = [Output() for _ in self._items]
        for indices, reader in self._readers:
            for index, states in zip(indices, reader.results(), strict=True):
                outputs[index].states = states
        scored = {}
        for index, item in enumerate(self._items):
            if item.choices or item.tokens_scored:
                nodes = [node for _, node, _ in choice_tree(item.endings).picks] if item.choices else slice(None)
                scored[index] = self._steps[-1].after.searchsorted(self._plan.scored[index][:, nodes])
        if scored:
            score(self._head, h, self._items, scored, outputs)
        if sampled := [index for index, item in enumerate(self._items) if item.sample]:
            self._sample(sampled, h, outputs)
        return outputs

    def _read(self, site: Site, rows: Index, take: Callable[[torch.Tensor], None]) -> None:
        step = self._steps[site.layer]
        places = step.rows_at(site.component).searchsorted(rows)
        step.visits[site.component].reads.append(Read(places, take, self._head.device))

    def _take_readings(self, probed: list[tuple[int, int]], directions: torch.Tensor, states: torch.Tensor) -> None:
        self._probed += probed
        self._readings.append(torch.linalg.vecdot(states.float(), directions))

    def _sample(self, indices: list[int], h: torch.Tensor, outputs: list[Output]) -> None:
        items = [self._items[index] for index in indices]
        places = self._steps[-1].after.searchsorted([self._plan.scored[index][0, 0] for index in indices])
        logits = self._head.sampling_logits(h[upload(places, self._head.device)])[:, : self._model.vocabulary]
        readings = {i: [0.0] * len(item.sample.probes) for i, item in zip(indices, items, strict=True) if item.sample}
        values = torch.cat(self._readings).tolist() if self._readings else []
        for (index, probe), value in zip(self._probed, values, strict=True):
            readings[index][probe] = value
        samplers = [item.stream.sampler for item in items if isinstance(item.stream, PoolStream)]
        acted = [self._acted(index) for index in indices]
        tokens = sample_tokens(logits, samplers, items, list(readings.values()), acted)
        for index, token in zip(indices, tokens, strict=True):
            outputs[index].token = token

    def _acted(self, index: int) -> list[bool]:
        item, taken = self._items[index], Counter[Site]()
        [case] = item.cases
        acted = [False] * len(case)
        for at in cover(case, item.prompt_length).at(len(item.tokens) - 1):
            site, acted[at] = case[at].site.whole, True
            if case[at].gate:
                step = self._steps[site.layer]
                place = step.rows_at(site.component).searchsorted(self._sampled_rows(index)[site])
                turn = [turn for turn in step.visits[site.component].turns if place in turn.places][taken[site]]
                assert turn.opened is not None
                acted[at] = bool(turn.opened[int(turn.places.searchsorted(place))])
            taken[site] += 1
        return acted

    def _sampled_rows(self, index: int) -> dict[Site, int]:
        """The row that stands for a sampled position at each site at which it is read."""
        return dict(zip(read_sites(self._items[index]), self._plan.read[index][:, 0].tolist(), strict=True))


def _alike_states(items: Sequence[Item]) -> list[dict[int, States]]:
    """The readouts of states by item, in groups that differ only in positions.

    A group is from one call, as its results are views of one array, which must go when that call is done with them.
    """
    groups: dict[object, dict[int, States]] = defaultdict(dict)
    for index, item in enumerate(items):
        if states := item.states:
            groups[id(states.sites), states.pooled, id(states.directions), states.lens, states.sae][index] = states
    return list(groups.values())
