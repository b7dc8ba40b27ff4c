"""What one request wants read at the sites that this worker holds. Under pipeline parallelism, that is some of them."""

from dataclasses import dataclass

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.payloads import CaptureKind, Instructions, PackedCapture, floats, on_device
from steerline_server.engines.vllm.plugin.kept_states import KeptStates


@dataclass(frozen=True)
class LocalCapture:
    kind: CaptureKind
    indices: list[int]  # of its sites, among all those of the capture
    sites: list[Site]
    widest: int  # of the whole sites, on any worker: Gemma 4's `heads` are of two widths
    positions: list[int]
    pooled: bool
    directions: torch.Tensor | None  # [sites, vectors, width]


@dataclass(frozen=True)
class LocalMonitors:
    indices: list[int]  # among all the request's monitors
    sites: list[Site]
    directions: torch.Tensor  # [monitors, the widest site's width], with zeros after a narrower site's


@dataclass(frozen=True)
class LocalGates:
    indices: list[int]  # of their edits, among all the request's
    sites: list[Site]
    offsets: list[int]  # of each edit's column, among its site's columns of effects


class RequestReads:
    def __init__(self, instructions: Instructions, prompt_length: int, kept: KeptStates, model: ModelInfo) -> None:
        self.ticket = instructions.ticket
        self.scored = instructions.scored
        self.prompt_length = prompt_length
        self.first_unread = 0  # positions before this have been read, though a preemption may compute them again

        self._columns = kept.columns
        self._model = model
        self._device = kept.states.device
        self._widest = kept.states.shape[1]
        captures = [self._local_capture(kind, capture) for kind, capture in instructions.captures.items()]
        self.captures = [capture for capture in captures if capture.sites]
        self.monitors = self._local_monitors(instructions)
        self.gates = self._local_gates(instructions)

    def _local_capture(self, kind: CaptureKind, capture: PackedCapture) -> LocalCapture:
        indices = [index for index, site in enumerate(capture.sites) if site.whole in self._columns]
        directions = None
        if capture.directions is not None and indices:
            width = self._model.width(capture.sites[0])
            of_all_sites = on_device(capture.directions, width, self._device).view(len(capture.sites), -1, width)
            directions = of_all_sites[upload(np.array(indices), self._device)]
        sites = [capture.sites[index] for index in indices]
        widest = max(self._model.width(site.whole) for site in capture.sites)
        return LocalCapture(kind, indices, sites, widest, capture.positions, capture.pooled, directions)

    def _local_monitors(self, instructions: Instructions) -> LocalMonitors:
        indices = [index for index, monitor in enumerate(instructions.monitors) if monitor.site in self._columns]
        monitors = [instructions.monitors[index] for index in indices]
        directions = np.zeros((len(monitors), self._widest), np.float32)
        for row, monitor in zip(directions, monitors, strict=True):
            direction = floats(monitor.direction)
            row[: len(direction)] = direction
        return LocalMonitors(indices, [monitor.site for monitor in monitors], upload(directions, self._device))

    def _local_gates(self, instructions: Instructions) -> LocalGates:
        indices = [index for index in instructions.gated if instructions.edits[index].site.whole in self._columns]
        edits = [instructions.edits[index] for index in indices]
        offsets = [self._columns[edit.site.whole].offset_of(edit.site, edit.turn) for edit in edits]
        return LocalGates(indices, [edit.site for edit in edits], offsets)
