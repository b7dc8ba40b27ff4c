"""Before each step, tells the hooks which effects apply to which of the batch's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_data.positions import parse_positions
from steerline_server.engines.edits.arithmetic import TERMS
from steerline_server.engines.edits.coverage import cover_positions
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.job import Job, PackedEdit, on_device

Index = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """One step. Each request's rows follow the last one's."""

    ids: Sequence[str]
    counts: Index  # of rows
    starts: Index  # the first row's position in its sequence


class RequestEdits:
    """One request's edits at the layers that this worker holds. A cell is one turn at one layer."""

    def __init__(self, job: Job, layers: range, turns: int) -> None:
        self.context = job.context
        self.cells: dict[int, int] = {}  # the edit's place in the job -> its cell
        taken = dict.fromkeys(layers, 0)
        for index, edit in enumerate(job.edits):
            if edit.layer in layers:
                self.cells[index] = (edit.layer - layers.start) * turns + taken[edit.layer]
                taken[edit.layer] += 1
        self.edits = [job.edits[index] for index in self.cells]
        positions = tuple(parse_positions(edit.positions, edit.skip_sink) for edit in self.edits)
        coverage = cover_positions(positions, job.context)
        self._starts = np.array(coverage.starts)
        self._covers = np.zeros((len(coverage.starts), len(layers) * turns), bool)  # by run of positions, and cell
        for run, covering in enumerate(coverage.edits):
            self._covers[run, np.array(list(self.cells.values()), np.int64)[list(covering)]] = True
        self._rows = self.after_context = np.zeros(len(layers) * turns, np.int32)
        self.layout = -1

    def place(self, rows: list[int], layout: int) -> None:
        """Takes each edit's row in the table."""
        self._rows[list(self.cells.values())] = rows
        self.after_context = self.slots(np.array([self.context]))[0]
        self.layout = layout

    def slots(self, positions: Index) -> NDArray[np.int32]:
        """[positions, cells]."""
        slots: NDArray[np.int32] = self._covers[self._starts.searchsorted(positions, "right") - 1] * self._rows
        return slots


class Steering:
    """What the hooks read. Effects stay in the table until it is full, so most steps upload only `slots`."""

    def __init__(self, layers: int, turns: int, tokens: int, effects: int, hidden: int, device: torch.device) -> None:
        self.slots = torch.zeros(tokens, layers, turns, dtype=torch.int32, device=device)
        self.directions = torch.zeros(effects + 1, 2, hidden, dtype=torch.float32, device=device)
        self.terms = torch.zeros(effects + 1, TERMS, dtype=torch.float32, device=device)
        self._row_of: dict[bytes, int] = {}
        self._free = list(range(effects, 0, -1))
        self._layout = 0  # counts the times that rows were taken back
        self._filled = 0
        self._plain = np.zeros(layers * turns, np.int32)

    def fill(self, batch: Batch, plans: Sequence[RequestEdits | None]) -> list[int]:
        """Returns how many turns each layer needs."""
        steered = [plan for plan in plans if plan]
        if any(plan.layout != self._layout for plan in steered):
            self._load(steered)
        slots = np.zeros((0, len(self._plain)), np.int32)
        if steered:
            slots = np.array([plan.after_context if plan else self._plain for plan in plans]).repeat(batch.counts, 0)
            ends = batch.counts.cumsum()
            for index in np.flatnonzero(batch.starts < [plan.context if plan else 0 for plan in plans]).tolist():
                plan, count = plans[index], batch.counts[index]
                assert plan is not None
                slots[ends[index] - count : ends[index]] = plan.slots(batch.starts[index] + np.arange(count))
            self.slots[: len(slots)].flatten(1).copy_(torch.from_numpy(slots), non_blocking=True)
        if self._filled > len(slots):
            self.slots[len(slots) : self._filled] = 0
        self._filled = len(slots)
        used = slots.any(axis=0).reshape(self.slots.shape[1:])
        return list((used * np.arange(1, used.shape[1] + 1)).max(axis=1).tolist())

    def _load(self, plans: list[RequestEdits]) -> None:
        new: dict[bytes, PackedEdit] = {
            edit.key: edit
            for plan in plans
            if plan.layout != self._layout
            for edit in plan.edits
            if edit.key not in self._row_of
        }
        if len(new) > len(self._free):  # our scheduler sees to it that one batch's effects fit
            needed = {edit.key for plan in plans for edit in plan.edits}
            self._free += [self._row_of.pop(key) for key in self._row_of.keys() - needed]
            self._layout += 1
        if new:
            rows = [self._free.pop() for _ in new]
            self._row_of.update(zip(new, rows, strict=True))
            device = self.terms.device
            places = upload(np.array(rows), device)
            self.directions.flatten(1)[places] = on_device([edit.directions for edit in new.values()], device)
            self.terms[places] = on_device([edit.terms for edit in new.values()], device)
        for plan in plans:
            if plan.layout != self._layout:
                plan.place([self._row_of[edit.key] for edit in plan.edits], self._layout)
