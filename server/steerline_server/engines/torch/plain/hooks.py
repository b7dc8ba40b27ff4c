"""Steering and reading inside a model's own forward pass, by hooks in its blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from steerline_data.errors import SteerlineError
from steerline_data.sites import Site
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.planner.indices import Positions
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.site_hooks import Read, Turn, Visit


class FedSequence(NamedTuple):
    """One sequence of a batch: how it is steered, and which of its positions this pass is fed."""

    case: Case
    prompt_length: int
    span: range


class PlainHooks:
    """For one forward pass over a batch that is padded on the right."""

    def __init__(self, model: Any, sites: ModelSites, batch: Sequence[FedSequence]) -> None:
        self._blocks, self._device, self._sites, self._batch = decoder_blocks(model), model.device, sites, batch
        self._length = max(len(fed.span) for fed in batch)
        self._visits: dict[Site, Visit] = defaultdict(Visit)
        self._last_turns: dict[tuple[int, int], Turn] = {}
        for sequence, (case, prompt_length, span) in enumerate(batch):
            for run, covering in cover(case, prompt_length).runs(span.start, span.stop):
                positions, places = np.array(run), self._places(sequence, run)
                for index in covering:
                    site = case[index].site
                    shape = sites.heads, sites.widths[site.component]
                    turn = Turn([case[index]], np.zeros_like(places), places, positions, shape, self._device)
                    self._visits[site.whole].turns.append(turn)
                    if run.stop == span.stop:
                        self._last_turns[sequence, index] = turn

    def read(self, site: Site, sequence: int, positions: Positions, take: Callable[[torch.Tensor], None]) -> None:
        """`take` gets the states [positions, width], after their site's edits."""
        self._visits[site.whole].reads.append(Read(self._places(sequence, positions), take, self._device))

    def acted(self, sequence: int, edit: int) -> bool:
        """Whether the edit acted on the sequence's last position."""
        turn = self._last_turns.get((sequence, edit))
        return turn is not None and (turn.opened is None or bool(turn.opened[-1]))

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for site, visit in self._visits.items():
                visitor = partial(self._visit, visit)
                hooks.enter_context(self._sites.hooks(self._blocks[site.layer], {site.component: visitor}))
            yield

    def _visit(self, visit: Visit, x: torch.Tensor) -> None:
        if len(x) != (tokens := len(self._batch) * self._length):
            raise SteerlineError(
                f"this model's layers give {len(x)} states for {tokens} tokens, not one residual stream"
            )
        visit(x)

    def _places(self, sequence: int, positions: Positions | range) -> np.ndarray[Any, np.dtype[np.int64]]:
        return np.array(positions, np.int64) - self._batch[sequence].span.start + sequence * self._length
