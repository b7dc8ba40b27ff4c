"""Computes monitors' readings on either path, with one read for all that watch one site in the same way."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sae import Sae
from steerline_data.sites import Site
from steerline_server.engines.generation import MonitorDirection, Monitored, MonitorFeature
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.sae_encoder import on_device

_Measure = Callable[[torch.Tensor], torch.Tensor]  # from a read's states to its readings, [readings]


class _Reading(NamedTuple):
    """Names one monitor's reading in one decode step."""

    step: int  # its place among the batch's decode steps
    monitor: int  # its place among that generation's monitors


class MonitorRead(NamedTuple):
    """Asks a pass to call `take` with the states at `site` of these steps' tokens, [steps, the site's width]."""

    site: Site
    steps: list[int]  # places among the batch's decode steps, perhaps repeated
    take: Callable[[torch.Tensor], None]


class MonitorReadings:
    """The readings of a batch of decode steps, in the order in which the pass takes them.

    The pass's hooks refer to this, so it refers to nothing of the pass: a cycle would keep their tensors.
    """

    def __init__(self, monitors: Sequence[Sequence[Monitored]]) -> None:
        """`monitors` has those of each step's generation."""
        self._monitors = monitors
        self._names: list[_Reading] = []
        self._values: list[torch.Tensor] = []

    def reads(self, device: torch.device) -> list[MonitorRead]:
        """Returns what to read in the pass. All that it needs is uploaded now, so that the pass never waits."""
        directions: dict[Site, dict[_Reading, MonitorDirection]] = defaultdict(dict)
        features: dict[Sae, dict[_Reading, MonitorFeature]] = defaultdict(dict)
        for step, monitors in enumerate(self._monitors):
            for number, monitor in enumerate(monitors):
                if isinstance(monitor, MonitorFeature):
                    features[monitor.sae][_Reading(step, number)] = monitor
                else:
                    directions[monitor.site][_Reading(step, number)] = monitor
        reads = [self._read_directions(site, monitors, device) for site, monitors in directions.items()]
        reads += [self._read_features(sae, monitors, device) for sae, monitors in features.items()]
        return reads

    def by_step(self) -> list[list[float]]:
        """Returns, after the pass, each step's reading for each of its monitors."""
        by_step = [[math.nan] * len(monitors) for monitors in self._monitors]  # so that a missed one is an error
        if self._names:
            for name, value in zip(self._names, torch.cat(self._values).tolist(), strict=True):
                by_step[name.step][name.monitor] = value
        return by_step

    def _read_directions(
        self, site: Site, monitors: dict[_Reading, MonitorDirection], device: torch.device
    ) -> MonitorRead:
        directions = upload(np.array([monitor.direction for monitor in monitors.values()]), device)  # [readings, width]

        def projections(states: torch.Tensor) -> torch.Tensor:
            along: torch.Tensor = torch.linalg.vecdot(states.float(), directions)
            return along

        return MonitorRead(site, [name.step for name in monitors], partial(self._take, list(monitors), projections))

    def _read_features(self, sae: Sae, monitors: dict[_Reading, MonitorFeature], device: torch.device) -> MonitorRead:
        """Encodes each step's state once, however many of the SAE's features are read from it."""
        steps, step_places = np.unique([name.step for name in monitors], return_inverse=True)
        features, feature_places = np.unique([monitor.feature for monitor in monitors.values()], return_inverse=True)
        encoder = on_device(sae, device)
        chosen = upload(features, device)
        places = upload(step_places * len(features) + feature_places, device)  # [readings], in a flat [steps, features]

        def activations(states: torch.Tensor) -> torch.Tensor:
            return encoder.encode_only(states, chosen).take(places)

        return MonitorRead(sae.layer_site, steps.tolist(), partial(self._take, list(monitors), activations))

    def _take(self, names: list[_Reading], measure: _Measure, states: torch.Tensor) -> None:
        self._names += names
        self._values.append(measure(states))
