"""Before each step, tells the hooks which effects apply to which of the batch's rows.

An effect is what one edit does to a state: a row of the table on the device, which requests with the same edit share.
Each token has `max_steers` effects at each layer, most of them `NO_EFFECT`. Here those are laid side by side as
columns: a request's second edit at the worker's third layer is in column `2 * max_steers + 1`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_data.positions import parse_positions
from steerline_server.engines.edits.arithmetic import TERMS
from steerline_server.engines.edits.coverage import cover_positions
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.payloads import Instructions, PackedEdit, on_device

Effects = NDArray[np.int32]  # rows of the table of effects
NO_EFFECT = 0  # the table's first row, which stays zero


@dataclass(frozen=True)
class StepBatch:
    """The requests of one of vLLM's steps. Each has a row for each of its tokens, after the previous request's rows."""

    request_ids: Sequence[str]
    row_counts: NDArray[np.int64]  # [requests]
    first_positions: NDArray[np.int64]  # [requests]: the position in its sequence of each request's first row


class RequestEdits:
    """One request's edits at the layers that this worker holds."""

    def __init__(self, instructions: Instructions, layers: range, max_steers: int) -> None:
        self.context = instructions.context
        self.column_of_edit = _columns(instructions.edits, layers, max_steers)
        self.edits = [instructions.edits[index] for index in self.column_of_edit]
        self._columns = np.array(list(self.column_of_edit.values()), np.int64)  # [edits]
        column_count = len(layers) * max_steers

        positions = tuple(parse_positions(edit.positions, edit.skip_sink) for edit in self.edits)
        coverage = cover_positions(positions, instructions.context)
        self._run_starts = np.array(coverage.starts)  # [runs]: the first of each run of positions that are edited alike
        self._covers = np.zeros((len(coverage.starts), column_count), bool)  # [runs, columns]
        for run, covering_edits in enumerate(coverage.edits):
            self._covers[run, self._columns[list(covering_edits)]] = True

        # `set_effects` fills these in.
        self._effects: Effects = np.full(column_count, NO_EFFECT, np.int32)  # [columns]
        self.effects_after_context = self._effects  # [columns]: those of every token that follows the prompt
        self.table_version: int | None = None  # the version of the table for which they hold

    def set_effects(self, effects: list[int], table_version: int) -> None:
        """Notes the row that each of `edits` has in this version of the table."""
        self._effects[self._columns] = effects
        [self.effects_after_context] = self.effects_at(np.array([self.context]))
        self.table_version = table_version

    def effects_at(self, positions: NDArray[np.int64]) -> Effects:
        """Returns the effects [positions, columns] that act on the tokens at these positions."""
        runs = self._run_starts.searchsorted(positions, "right") - 1
        return np.where(self._covers[runs], self._effects, NO_EFFECT)


class SteeringTables:
    """What the hooks read. Effects stay in the table until it is full, so most steps upload only `effects`."""

    def __init__(
        self, layers: int, max_steers: int, tokens: int, max_effects: int, hidden: int, device: torch.device
    ) -> None:
        self.effects = torch.zeros(tokens, layers, max_steers, dtype=torch.int32, device=device)
        self.directions = torch.zeros(1 + max_effects, 2, hidden, dtype=torch.float32, device=device)
        self.terms = torch.zeros(1 + max_effects, TERMS, dtype=torch.float32, device=device)
        self._effect_by_key: dict[bytes, int] = {}
        self._free_effects = list(range(max_effects, NO_EFFECT, -1))
        self._version = 0  # counts the times that rows of the table were taken back
        self._rows_filled = 0  # the rows of `effects` that the last step wrote
        self._unsteered: Effects = np.full(layers * max_steers, NO_EFFECT, np.int32)  # [columns]

    def fill(self, batch: StepBatch, requests: Sequence[RequestEdits | None]) -> list[int]:
        """Writes this step's effects, where None is a plain request. Returns how many columns each layer uses."""
        _, layers, max_steers = self.effects.shape
        steered = [request for request in requests if request]
        if not steered:
            self._clear_from(0)
            return [0] * layers

        if any(request.table_version != self._version for request in steered):
            self._load(steered)
        effects = self._effects_of_rows(batch, requests)
        self.effects[: len(effects)].flatten(1).copy_(torch.from_numpy(effects), non_blocking=True)
        self._clear_from(len(effects))

        in_use = effects.any(axis=0).reshape(layers, max_steers)
        columns_needed = np.where(in_use, np.arange(1, max_steers + 1), 0)  # to reach each column that is in use
        return list(columns_needed.max(axis=1).tolist())

    def _effects_of_rows(self, batch: StepBatch, requests: Sequence[RequestEdits | None]) -> Effects:
        """Returns [rows, columns]. Most requests are generating, so only those still in their prompt are looked up."""
        after_context = [request.effects_after_context if request else self._unsteered for request in requests]
        effects = np.array(after_context).repeat(batch.row_counts, axis=0)

        contexts = [request.context if request else 0 for request in requests]
        row_stops = batch.row_counts.cumsum()
        for index in np.flatnonzero(batch.first_positions < contexts).tolist():
            request = requests[index]
            assert request is not None
            count = batch.row_counts[index]
            positions = batch.first_positions[index] + np.arange(count)
            effects[row_stops[index] - count : row_stops[index]] = request.effects_at(positions)
        return effects

    def _clear_from(self, row: int) -> None:
        """Clears what the last step left in `effects` from this row on."""
        if self._rows_filled > row:
            self.effects[row : self._rows_filled] = NO_EFFECT
        self._rows_filled = row

    def _load(self, requests: list[RequestEdits]) -> None:
        """Puts the effects of these requests in the table, and tells each request where its own are."""
        missing: dict[bytes, PackedEdit] = {}
        for request in requests:
            if request.table_version != self._version:
                missing.update((edit.key, edit) for edit in request.edits if edit.key not in self._effect_by_key)
        if len(missing) > len(self._free_effects):  # our scheduler sees to it that one batch's effects fit
            self._free_all_but({edit.key for request in requests for edit in request.edits})
        if missing:
            self._upload(list(missing.values()))
        for request in requests:
            if request.table_version != self._version:
                request.set_effects([self._effect_by_key[edit.key] for edit in request.edits], self._version)

    def _free_all_but(self, needed_keys: set[bytes]) -> None:
        for key in self._effect_by_key.keys() - needed_keys:
            self._free_effects.append(self._effect_by_key.pop(key))
        self._version += 1

    def _upload(self, edits: list[PackedEdit]) -> None:
        for edit in edits:
            self._effect_by_key[edit.key] = self._free_effects.pop()
        device = self.terms.device
        effects = upload(np.array([self._effect_by_key[edit.key] for edit in edits]), device)
        self.directions.flatten(1)[effects] = on_device([edit.directions for edit in edits], device)
        self.terms[effects] = on_device([edit.terms for edit in edits], device)


def _columns(edits: Sequence[PackedEdit], layers: range, max_steers: int) -> dict[int, int]:
    """Returns the column of each edit that is at one of these layers, by the edit's index."""
    next_column = {layer: index * max_steers for index, layer in enumerate(layers)}
    columns = {}
    for index, edit in enumerate(edits):
        if edit.layer in layers:
            columns[index] = next_column[edit.layer]
            next_column[edit.layer] += 1
    return columns
