"""Steering and reading inside a model's own forward pass, by hooks in its blocks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_data.sites import Site
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.planner.indices import Places, Positions
from steerline_server.engines.torch.batched_edits import BatchedEdits, edits_of_sequence
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.readouts.reader import TakeStates
from steerline_server.engines.torch.site_hooks import SiteHook, StateRead


class FedSequence(NamedTuple):
    """One sequence of a batch: how it is steered, and which of its positions this pass is fed."""

    case: Case
    prompt_length: int
    positions: range


class PlainHooks:
    """For one forward pass over a batch that is padded on the right. A hook sees it as [sequences * width, ...]."""

    def __init__(self, model: PreTrainedModel, sites: ModelSites, batch: Sequence[FedSequence]) -> None:
        self._blocks = decoder_blocks(model)
        self._device = model.device
        self._sites = sites
        self._batch = batch
        self._padded_width = max(len(fed.positions) for fed in batch)
        self._hooks: dict[Site, SiteHook] = defaultdict(SiteHook)
        # For each sequence: the edits that cover its last position, by their places in its case.
        self._on_last_position: list[dict[int, BatchedEdits]] = [{} for _ in batch]
        for sequence in range(len(batch)):
            self._add_edits(sequence)

    def read(self, site: Site, sequence: int, positions: Positions, take: TakeStates) -> None:
        """Arranges that `take` gets the states [positions, width], after their site's edits."""
        self._hooks[site.whole].reads.append(StateRead(self._places(sequence, positions), take, self._device))

    def acted(self, sequence: int, edit: int) -> bool:
        """Says, after the pass, whether the edit at this place in its case acted on the sequence's last position."""
        applied = self._on_last_position[sequence].get(edit)
        if applied is None:
            return False
        return applied.opened is None or bool(applied.opened[-1])

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as attachments:
            for site, hook in self._hooks.items():
                checked_hook = partial(self._run_hook, hook)
                attachments.enter_context(self._sites.hooks(self._blocks[site.layer], {site.component: checked_hook}))
            yield

    def _add_edits(self, sequence: int) -> None:
        fed = self._batch[sequence]
        first_place = sequence * self._padded_width
        edits = edits_of_sequence(fed.case, fed.prompt_length, fed.positions, first_place, self._sites, self._device)
        for edit in edits:
            site = fed.case[edit.place].site
            self._hooks[site.whole].edits.append(edit.applied)
            if edit.positions.stop == fed.positions.stop:
                self._on_last_position[sequence][edit.place] = edit.applied

    def _run_hook(self, hook: SiteHook, states: torch.Tensor) -> None:
        tokens = len(self._batch) * self._padded_width
        if len(states) != tokens:
            raise SteerlineError(
                f"this model's layers give {len(states)} states for {tokens} tokens, not one residual stream"
            )
        hook(states)

    def _places(self, sequence: int, positions: Positions) -> Places:
        columns = positions - self._batch[sequence].positions.start
        return sequence * self._padded_width + columns
