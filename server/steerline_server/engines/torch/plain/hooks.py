"""Steering and reading inside a model's own forward pass, by hooks in its blocks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_data.sites import Site
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case, Edit
from steerline_server.engines.planner.indices import Places, Positions
from steerline_server.engines.torch.batched_edits import BatchedEdits, EditTargets, batching_key
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.readouts.reader import TakeStates
from steerline_server.engines.torch.site_hooks import SiteHook, StateRead


class FedSequence(NamedTuple):
    """One sequence of a batch: how it is steered, and which of its positions this pass is fed."""

    case: Case
    prompt_length: int
    positions: range


class _Turn(NamedTuple):
    """Names edits that are applied together. No token has two of them."""

    site: Site  # a whole one
    rank: int  # how many edits have acted on the token at this site before
    batching_key: Hashable


class _EditedRun(NamedTuple):
    """An edit, and a run of one sequence's positions that it covers."""

    sequence: int
    place: int  # of the edit in its case
    edit: Edit
    positions: range


class _Target(NamedTuple):
    applied: BatchedEdits
    number: int  # among its targets


class PlainHooks:
    """For one forward pass over a padded batch. A hook sees it as [sequences * width, ...]."""

    def __init__(
        self, model: PreTrainedModel, sites: ModelSites, batch: Sequence[FedSequence], padded_on_left: bool = False
    ) -> None:
        self._blocks = decoder_blocks(model)
        self._device = model.device
        self._sites = sites
        self._batch = batch
        self._padded_width = max(len(fed.positions) for fed in batch)
        self._padded_on_left = padded_on_left
        self._hooks: dict[Site, SiteHook] = defaultdict(SiteHook)
        # For each sequence: its last position as a target of each edit that covers it, by the edit's place in its case.
        self._on_last_position: list[dict[int, _Target]] = [{} for _ in batch]
        turns = self._turns()
        for turn in sorted(turns, key=lambda turn: turn.rank):
            self._add_edits(turn.site, turns[turn])

    def read(self, site: Site, sequence: int, positions: Positions, take: TakeStates) -> None:
        """Arranges that `take` gets the states [positions, width], after their site's edits."""
        self._hooks[site.whole].reads.append(StateRead(self._places(sequence, positions), take, self._device))

    def read_last(self, site: Site, sequences: Sequence[int], take: TakeStates) -> None:
        """Does as `read`, for the last position of each of these sequences."""
        places = [self._places(sequence, np.array(self._batch[sequence].positions[-1:])) for sequence in sequences]
        self._hooks[site.whole].reads.append(StateRead(np.concatenate(places), take, self._device))

    def acted(self, sequence: int, edit: int) -> bool:
        """Says, after the pass, whether the edit at this place in its case acted on the sequence's last position."""
        target = self._on_last_position[sequence].get(edit)
        if target is None:
            return False
        return target.applied.opened is None or target.applied.gates_were_open[target.number]

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as attachments:
            for site, hook in self._hooks.items():
                checked_hook = partial(self._run_hook, hook)
                attachments.enter_context(self._sites.hooks(self._blocks[site.layer], {site.component: checked_hook}))
            yield

    def _turns(self) -> dict[_Turn, list[_EditedRun]]:
        """Sorts the batch's edits into turns. Each turn's runs are in the order of their places."""
        turns = defaultdict(list)
        for sequence, fed in enumerate(self._batch):
            coverage = cover(fed.case, fed.prompt_length)
            for positions, covering in coverage.runs(fed.positions.start, fed.positions.stop):
                edits_so_far: Counter[Site] = Counter()
                for place in covering:
                    edit = fed.case[place]
                    site = edit.site.whole
                    turn = _Turn(site, edits_so_far[site], batching_key(edit))
                    turns[turn].append(_EditedRun(sequence, place, edit, positions))
                    edits_so_far[site] += 1
        return turns

    def _add_edits(self, site: Site, runs: Sequence[_EditedRun]) -> None:
        lengths = [len(run.positions) for run in runs]
        targets = EditTargets(
            places=np.concatenate([self._places(run.sequence, np.array(run.positions)) for run in runs]),
            positions=np.concatenate([run.positions for run in runs]),
            edit=np.arange(len(runs)).repeat(lengths),
        )
        applied = BatchedEdits([run.edit for run in runs], targets, self._sites, self._device)
        self._hooks[site].edits.append(applied)
        for run, targets_through_run in zip(runs, accumulate(lengths), strict=True):
            if run.positions.stop == self._batch[run.sequence].positions.stop:
                self._on_last_position[run.sequence][run.place] = _Target(applied, targets_through_run - 1)

    def _run_hook(self, hook: SiteHook, states: torch.Tensor) -> None:
        tokens = len(self._batch) * self._padded_width
        if len(states) != tokens:
            raise SteerlineError(
                f"this model's layers give {len(states)} states for {tokens} tokens, not one residual stream"
            )
        hook(states)

    def _places(self, sequence: int, positions: Positions) -> Places:
        fed = self._batch[sequence].positions
        padding = self._padded_width - len(fed) if self._padded_on_left else 0
        columns = padding + positions - fed.start
        return sequence * self._padded_width + columns
