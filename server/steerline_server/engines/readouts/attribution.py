"""The readouts that compare a prompt's run with its source's: estimated patches, edges' scores, and circuits' runs.

Each follows one number, the *measure*: the first choice's log-odds or, for a pair with values, their expectation.
"""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from steerline_data.patching import Match
from steerline_data.sites import Component, Site
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.readouts.base import FLOAT32_BYTES, Readout, Result, last_output
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.token_tree import token_tree
from steerline_server.engines.tokens import Ids

INTEGRATION_STEPS = 5


@dataclass(frozen=True, eq=False)
class ScoredPrompt:
    tokens: Ids
    case: Case
    choices: tuple[Ids, ...]

    @cached_property
    def continuations(self) -> list[Ids]:
        """The fewest runs of tokens after the prompt along which every token of every choice is predicted."""
        return token_tree(tuple(choice[:-1] for choice in self.choices)).branches


@dataclass(frozen=True)
class Pair:
    prompt: ScoredPrompt
    source: ScoredPrompt
    # The two runs have the same states before this position, and nothing is read there. It is in both prompts.
    start: int
    values: Sequence[float] | None = None  # one for each choice


@dataclass(frozen=True, eq=False)
class PairReadout(Readout):
    """It is its item's only readout, and runs on the differentiable pass."""

    pair: Pair

    @property
    @abstractmethod
    def pass_key(self) -> Hashable:
        """What the readouts of one type must have in common to share a pass."""

    @property
    @abstractmethod
    def prompt_passes(self) -> int:
        """How often the prompt goes through the model, forwards or backwards. The source does so once."""

    @property
    def own_work(self) -> int:
        pair = self.pair

        def rows(scored: ScoredPrompt) -> int:
            return sum(len(scored.tokens) - pair.start + len(ending) for ending in scored.continuations)

        return pair.start + rows(pair.source) + self.prompt_passes * rows(pair.prompt)

    def sites_read(self, layers: int) -> Sequence[Site]:
        return (last_output(layers),)

    @property
    def positions_read(self) -> Sequence[int]:
        return (len(self.pair.prompt.tokens) - 1,)


@dataclass(frozen=True)
class EstimatedGrid:
    """What is patched, and which of it has estimates of its own. The rest is summed."""

    component: Component
    layers: tuple[int, ...]
    part_count: int  # the site is cut into so many heads or neurons, or is one part
    parts: tuple[int, ...] | range  # those that are patched
    by_part: bool
    by_position: bool
    integrated: bool


@dataclass(frozen=True, eq=False)
class EstimatePatches(PairReadout):
    """Gives `PatchEstimates`: the source's state less the prompt's, dotted with the measure's gradient there."""

    grid: EstimatedGrid
    matches: Sequence[Match]  # none is before the pair's start

    @property
    def pass_key(self) -> Hashable:
        return self.grid

    @property
    def prompt_passes(self) -> int:
        return 1 + 2 * INTEGRATION_STEPS if self.grid.integrated else 2

    @property
    def position_count(self) -> int:
        return len(self.matches) if self.grid.by_position else 1

    @property
    def case_bytes(self) -> int:
        part_count = len(self.grid.parts) if self.grid.by_part else 1
        return FLOAT32_BYTES * len(self.grid.layers) * part_count * self.position_count


@dataclass(frozen=True, slots=True)
class PatchEstimates(Result):
    prompt: ChoiceLogprobs
    source: ChoiceLogprobs
    changes: NDArray[np.float32]  # in the measure: [layers, parts or 1, matches or 1]

    def is_finite(self) -> bool:
        return self.prompt.is_finite() and self.source.is_finite() and bool(np.isfinite(self.changes).all())

    @property
    def message_bytes(self) -> int:
        return self.changes.nbytes


@dataclass(frozen=True, eq=False)
class ScoreEdges(PairReadout):
    """Gives `EdgeScores`."""

    edge_count: int
    integrated: bool

    @property
    def pass_key(self) -> Hashable:
        return self.integrated

    @property
    def prompt_passes(self) -> int:
        steps = INTEGRATION_STEPS if self.integrated else 1
        return 1 + 2 * steps

    @property
    def case_bytes(self) -> int:
        return FLOAT32_BYTES * self.edge_count


@dataclass(frozen=True, slots=True)
class EdgeScores(Result):
    prompt: float  # the measure in the prompt's own run
    source: float
    scores: NDArray[np.float32]  # the estimated change in the measure, for each edge of the `EdgeGraph`

    def is_finite(self) -> bool:
        return bool(np.isfinite([self.prompt, self.source]).all() and np.isfinite(self.scores).all())

    @property
    def message_bytes(self) -> int:
        return self.scores.nbytes


@dataclass(frozen=True, eq=False)
class Circuits:
    """Each circuit is the first so many of the edges."""

    edges: NDArray[np.int64]  # their numbers in the `EdgeGraph`
    sizes: Sequence[int]


@dataclass(frozen=True, eq=False)
class RunCircuits(PairReadout):
    """Gives `CircuitMeasures`."""

    circuits: Circuits

    @property
    def pass_key(self) -> Hashable:
        return self.circuits

    @property
    def prompt_passes(self) -> int:
        return 1 + len(self.circuits.sizes)

    @property
    def case_bytes(self) -> int:
        return FLOAT32_BYTES * len(self.circuits.sizes)


@dataclass(frozen=True, slots=True)
class CircuitMeasures(Result):
    prompt: float  # the measure in the prompt's own run
    source: float
    circuits: NDArray[np.float32]  # the measure in each circuit's run
    own_scores: ChoiceLogprobs  # of the prompt's own run

    def is_finite(self) -> bool:
        return bool(np.isfinite([self.prompt, self.source]).all() and np.isfinite(self.circuits).all())

    @property
    def message_bytes(self) -> int:
        return self.circuits.nbytes
