"""Computes `States`. Each site's states are pooled and viewed on the device, and only then copied to the host."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch

from steerline_server.engines.readouts.states import Activations, Features, Projections, StateLens, States, StateValues
from steerline_server.engines.torch.copies import Download, upload
from steerline_server.engines.torch.readouts.lens import lens_of_states
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted
from steerline_server.engines.torch.sae_encoder import Encoder, on_device

# From a site's number among the readout's sites, and its states [rows, the site's width], to [rows, the view's width].
_Viewer = Callable[[int, torch.Tensor], torch.Tensor]


class StatesReader(Reader[States]):
    def __init__(self, wanted: Sequence[Wanted[States]], forward: ForwardPass) -> None:
        self._count = len(wanted)
        members: dict[Hashable, list[int]] = defaultdict(list)
        for number, asked in enumerate(wanted):
            key = _same_call(asked.readout) if forward.items_run_together else number
            members[key].append(number)
        self._groups: dict[tuple[int, ...], _StateGroup] = {}  # by its readouts' places in `wanted`
        for numbers in members.values():
            self._groups[tuple(numbers)] = _StateGroup([wanted[number] for number in numbers], forward)

    def results(self, final_states: torch.Tensor) -> list[StateValues]:
        results: dict[int, StateValues] = {}
        for numbers, group in self._groups.items():
            results.update(zip(numbers, group.results(), strict=True))
        return [results[number] for number in range(self._count)]


def _same_call(readout: States) -> Hashable:
    """Returns a key that the readouts of one call share.

    A group's results are views of one array, which must go when their call is done with them. So two calls share no
    group, however alike they are.
    """
    return id(readout.sites), id(readout.view), readout.pooled


class _StateGroup:
    """Readouts that differ only in their positions, and so take one read at each site."""

    def __init__(self, wanted: Sequence[Wanted[States]], forward: ForwardPass) -> None:
        readout = wanted[0].readout
        device = forward.head.device
        self._readout = readout
        self._position_counts = [len(asked.readout.positions) for asked in wanted]
        self._heads_at_site = forward.model.heads_at(readout.sites[0])
        self._chosen_heads = upload(np.array(readout.sites[0].heads), device) if readout.sites[0].heads else None
        self._encoder = on_device(readout.view.sae, device) if isinstance(readout.view, Features) else None
        self._viewer = _viewer(readout, forward)

        self._result_lengths = [1] * len(wanted) if readout.pooled else self._position_counts
        self._values = Download((len(readout.sites), sum(self._result_lengths), readout.view.width), device)
        rows = np.concatenate([asked.rows[0] for asked in wanted], axis=1)  # [sites, each readout's positions in turn]
        for site_number, site in enumerate(readout.sites):
            forward.read(site, rows[site_number], partial(self._take, site_number))

    def results(self) -> list[StateValues]:
        values = self._values.result().swapaxes(0, 1)  # [each readout's positions in turn, sites, width]
        starts = np.cumsum(self._result_lengths[:-1], dtype=int)
        return [StateValues(part, self._readout.view) for part in np.split(values, starts)]

    def _take(self, site_number: int, states: torch.Tensor) -> None:
        if self._chosen_heads is not None:
            by_head = states.unflatten(1, (self._heads_at_site, -1))
            states = by_head.index_select(1, self._chosen_heads).flatten(1)
        if not self._readout.pooled:
            values = self._viewer(site_number, states)
        elif self._encoder is not None:  # an SAE is not linear, and it is the mean of its features that is wanted
            parts = states.split(self._position_counts)
            values = torch.stack([_mean_reading(self._encoder, part) for part in parts])
        else:
            parts = states.split(self._position_counts)
            means = torch.stack([part.float().sum(0) / len(part) for part in parts])
            values = self._viewer(site_number, means)
        self._values.put(site_number, values)


def _viewer(readout: States, forward: ForwardPass) -> _Viewer:
    """Returns the function that computes the readout's view.

    It uploads what the view needs beforehand, so that nothing waits for the device during the pass.
    """
    head = forward.head
    vocabulary = forward.model.vocabulary
    match readout.view:
        case Activations(width):
            return lambda _, states: _padded(states, width)
        case Projections(directions):
            device_directions = upload(directions, head.device)
            return lambda site_number, states: states.float() @ device_directions[site_number].T
        case Features(sae):
            encoder = on_device(sae, head.device)
            return lambda _, states: encoder.read(states)
        case StateLens(count):
            return lambda _, states: lens_of_states(head, states, count, vocabulary)


def _padded(states: torch.Tensor, width: int) -> torch.Tensor:
    lacking = width - states.shape[1]
    return torch.nn.functional.pad(states, (0, lacking)) if lacking else states


def _mean_reading(encoder: Encoder, states: torch.Tensor) -> torch.Tensor:
    """Encodes a few states at a time, since their features take far more memory than they do."""
    first, *others = states.split(encoder.rows_at_once)
    total = encoder.read(first).sum(0)
    for part in others:
        total += encoder.read(part).sum(0)
    return total / len(states)
