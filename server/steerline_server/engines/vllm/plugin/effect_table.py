"""The table of effects on the device, and which of them act on which of a step's tokens.

An effect is what one edit does to a state. It is a row of the table, which requests with the same edit share.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.edits.arithmetic import TERMS
from steerline_server.engines.edits.coverage import cover_positions
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.payloads import Instructions, PackedEdit, floats
from steerline_server.engines.vllm.plugin.step_table import NO_ENTRIES, Entries, RequestSpan, SiteColumns

NO_EFFECT = 0  # the table's first row, which stays zero


class RequestEdits:
    """One request's edits at the sites that this worker holds."""

    def __init__(self, instructions: Instructions, columns: Mapping[Site, SiteColumns]) -> None:
        self.edits = [edit for edit in instructions.edits if edit.site.whole in columns]
        self.only_adds = all(edit.only_adds for edit in self.edits)
        self._context = instructions.context
        own_columns = [columns[edit.site.whole].column_of(edit.site, edit.turn) for edit in self.edits]
        self._columns = np.array(own_columns, np.int64)  # [edits]

        positions = tuple(parse_positions(edit.positions, edit.skip_sink) for edit in self.edits)
        coverage = cover_positions(positions, instructions.context)
        self._run_starts = np.array(coverage.starts)  # [runs]: the first of each run of positions that are edited alike
        self._covers = np.zeros((len(coverage.starts), len(self.edits)), bool)  # [runs, edits]
        for run, covering_edits in enumerate(coverage.edits):
            self._covers[run, list(covering_edits)] = True

        # `set_effects` fills these in.
        self._effects = np.full(len(self.edits), NO_EFFECT, np.int64)  # [edits]
        self._of_a_new_token = NO_ENTRIES
        self.table_version: int | None = None  # the version of the table for which they hold

    def set_effects(self, effects: list[int], table_version: int) -> None:
        """Notes the row that each of `edits` has in this version of the table."""
        self._effects[:] = effects
        self._of_a_new_token = self._looked_up(self._context, self._context + 1)
        self.table_version = table_version

    def entries(self, span: RequestSpan) -> Entries:
        """Returns the request's entries in the step's table. Most steps are of one new token, and all those alike."""
        if span.start >= self._context and span.stop == span.start + 1:
            own = self._of_a_new_token
        else:
            own = self._looked_up(span.start, span.stop)
        return Entries(own.rows + span.first_row, own.columns, own.values)

    def _looked_up(self, start: int, stop: int) -> Entries:
        """Returns the entries for these positions, as if the first of them were row 0."""
        runs = self._run_starts.searchsorted(np.arange(start, stop), "right") - 1
        rows, edits = np.nonzero(self._covers[runs])
        return Entries(rows, self._columns[edits], self._effects[edits])


class EffectTable:
    """Is laid out as `effect_tables` does. Effects stay in it until it is full, so most steps upload none."""

    def __init__(self, max_effects: int, width: int, device: torch.device) -> None:
        # An effect that is narrower than the widest site has its directions at the start of its row.
        self.directions = torch.zeros(1 + max_effects, 2, width, dtype=torch.float32, device=device)
        self.terms = torch.zeros(1 + max_effects, TERMS, dtype=torch.float32, device=device)
        self._effect_by_key: dict[bytes, int] = {}
        self._free_effects = list(range(max_effects, NO_EFFECT, -1))
        self._version = 0  # counts the times that rows of the table were taken back

    def load(self, requests: Sequence[RequestEdits]) -> None:
        """Puts the effects of a step's requests in the table, and tells each request where its own are."""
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
        directions = np.zeros((len(edits), *self.directions.shape[1:]), np.float32)
        terms = np.zeros((len(edits), TERMS), np.float32)
        for place, edit in enumerate(edits):
            self._effect_by_key[edit.key] = self._free_effects.pop()
            own_directions = floats(edit.directions).reshape(2, -1)
            directions[place, :, : own_directions.shape[1]] = own_directions
            terms[place] = floats(edit.terms)
        device = self.terms.device
        effects = upload(np.array([self._effect_by_key[edit.key] for edit in edits]), device)
        self.directions[effects] = upload(directions, device)
        self.terms[effects] = upload(terms, device)
