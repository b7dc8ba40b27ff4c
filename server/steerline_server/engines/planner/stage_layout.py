"""Where each token of each stage lies, for all the items that are steered alike.

An item's tokens here are its own from the first planned one on, and then those that its tree of continuations adds. A
token is named by how far *back* it is from their end: the last is 1 back. So one layout fits prompts of any length.

A *stage token* is one token of one stage. An item's stage tokens lie in a line, stage after stage, and are addressed by
their *offset* from the item's *origin*, which is where its unsteered tokens end. The line starts with one more entry,
marked ^, for whatever the first token follows: the end of a cached prefix, or nothing. With three tokens, a stage 1
that has the last two and a stage 2 that has the last one:

                                 origin
    stage     ^    0    0    0   |  1    1    2
    back      4    3    2    1   |  2    1    1
    offset   -4   -3   -2   -1   |  0    1    2        stage_end = [0, 2, 3], and offset = stage_end[stage] - back
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.planner.indices import EMBEDDING, Counts, Entries, Layers, int_array
from steerline_server.engines.token_tree import TokenTree

StageNumbers = NDArray[np.int64]
Backs = NDArray[np.int64]  # how far back from the end each token is
Offsets = NDArray[np.int64]  # of stage tokens, from their item's origin


class SteeredRun(NamedTuple):
    """Consecutive tokens that a stage steers alike."""

    length: int
    steering: int  # its entry in the batch's steerings
    # One number for the stage's fork layer, all of its runs before this one, and this one's steering. It means the
    # same in every layout of the batch.
    steering_history: int


class Stage(NamedTuple):
    source: int  # the number of the stage that it forks from
    fork_layer: int
    runs: tuple[SteeredRun, ...]  # from its first token to the item's end


UNSTEERED = 0  # the number of the stage that has an item's unsteered rows, and so all of its tokens
UNSTEERED_STAGE = Stage(source=UNSTEERED, fork_layer=EMBEDDING, runs=())


class SteeredTokens(NamedTuple):
    """The tokens of the steered stages, in the order of their offsets. Each array is [those tokens].

    Phase 3 gives one row to all stage tokens whose source, anchor and steering history are the same. It goes through
    them by their fork depth, so that a source has its row before anything forks from it.
    """

    source: Offsets  # the same token, as it was before this stage forked
    parent: Offsets  # the token that it follows
    anchor: Offsets  # the token that the stage's first token follows
    fork_layer: Layers
    fork_depth: Counts  # how many times the token had forked before this stage
    steering: Entries  # of the batch's steerings
    steering_history: Entries  # as in SteeredRun


class ReadOffsets(NamedTuple):
    """The stage tokens that a readout reads. Both arrays are [cases, sites, tokens], flattened."""

    offsets: Offsets
    layers: Layers  # of the site
    shape: tuple[int, ...]


class VersionOffsets(NamedTuple):
    """The stage tokens that stand for some consecutive tokens, in the layers after one stage has forked."""

    fork_layer: int
    offsets: Offsets


class StageLayout:
    def __init__(self, stages: Sequence[Stage], last_stages: Sequence[int], tree: TokenTree) -> None:
        """`stages` starts with UNSTEERED_STAGE, and `last_stages` has the number of each case's last stage."""
        self.stages = stages
        self._last_stages = int_array(last_stages)
        self._tree = tree
        # Each of these is [stages]. The unsteered stage has no steered tokens, and so ends at the origin.
        self._source = int_array([stage.source for stage in stages])
        self._fork_layer = int_array([stage.fork_layer for stage in stages])
        self._steered_length = int_array([sum(run.length for run in stage.runs) for stage in stages])
        self._stage_end = self._steered_length.cumsum()
        self.steered_count = int(self._stage_end[-1])
        # The answers of the two methods below, since most items ask the same.
        self._reads: dict[Hashable, ReadOffsets] = {}
        self._versions: dict[range, list[VersionOffsets]] = {}

    def read_offsets(self, sites: tuple[Site, ...], backs: tuple[int, ...]) -> ReadOffsets:
        """Returns, for each case, the stage tokens that hold these tokens' states at these sites."""
        key = (sites, backs)
        if key not in self._reads:
            stages = self._stages_at(sites)[:, :, None]
            offsets = self._offsets(stages, int_array(backs))
            site_layers = int_array([site.layer for site in sites])[None, :, None]
            layers = np.broadcast_to(site_layers, offsets.shape)
            self._reads[key] = ReadOffsets(offsets.ravel(), layers.ravel(), offsets.shape)
        return self._reads[key]

    def version_offsets(self, backs: range) -> list[VersionOffsets]:
        """Returns these tokens unsteered and then, if there is only one case, after each of its stages."""
        if backs not in self._versions:
            # A single case's stages are all that there are, and each forks from the one before it.
            stages = range(len(self.stages)) if len(self._last_stages) == 1 else [UNSTEERED]
            tokens = np.arange(backs.start, backs.stop, backs.step)
            self._versions[backs] = [
                VersionOffsets(self.stages[stage].fork_layer, self._offsets(int_array([stage]), tokens))
                for stage in stages
            ]
        return self._versions[backs]

    @cached_property
    def steered_tokens(self) -> SteeredTokens:
        stage = np.arange(len(self.stages)).repeat(self._steered_length)
        back = self._stage_end[stage] - np.arange(self.steered_count)
        runs = [run for one_stage in self.stages for run in one_stage.runs]
        run_lengths = [run.length for run in runs]
        return SteeredTokens(
            source=self._offsets(self._source[stage], back),
            parent=self._offsets(stage, self._parent_backs(back)),
            anchor=self._offsets(stage, self._steered_length[stage] + 1),
            fork_layer=self._fork_layer[stage],
            fork_depth=self._fork_depths(stage, back),
            steering=int_array([run.steering for run in runs]).repeat(run_lengths),
            steering_history=int_array([run.steering_history for run in runs]).repeat(run_lengths),
        )

    def _offsets(self, stage: StageNumbers, back: Backs) -> Offsets:
        """Returns the stage tokens that stand for these tokens in these stages. The two arrays are broadcast."""
        offsets: Offsets = self._stage_end[self._holding_stages(stage, back)] - back
        return offsets

    def _holding_stages(self, stage: StageNumbers, back: Backs) -> StageNumbers:
        """A stage has no token before its first. There, the stage that it forks from stands in, and so on."""
        while True:
            too_far_back = (stage != UNSTEERED) & (back > self._steered_length[stage])
            if not too_far_back.any():
                return stage
            stage = np.where(too_far_back, self._source[stage], stage)

    def _stages_at(self, sites: Sequence[Site]) -> StageNumbers:
        """Returns [cases, sites]: each case's last stage that has forked by the time that the site is reached."""
        finished_layers = int_array([site.fork_layer for site in sites])
        stage = self._last_stages[:, None].repeat(len(sites), axis=1)
        while True:
            forks_later = self._fork_layer[stage] > finished_layers
            if not forks_later.any():
                return stage
            stage = np.where(forks_later, self._source[stage], stage)

    def _parent_backs(self, back: Backs) -> Backs:
        """One of the item's own tokens follows the token before it. One that the tree adds follows its parent node."""
        nodes = len(self._tree.paths)  # node 0 is the item's last own token, and so node n is `nodes - n` back
        parent_back = back + 1
        added = np.flatnonzero(back < nodes)
        node = nodes - back[added]
        parent_node = int_array(self._tree.parents)[node]
        parent_back[added] = nodes - parent_node
        return parent_back

    def _fork_depths(self, stage: StageNumbers, back: Backs) -> Counts:
        """Counts the steered stages on the way from each stage token's source down to its unsteered token."""
        depth = np.zeros_like(stage)
        while True:
            stage = self._holding_stages(self._source[stage], back)
            is_steered = stage != UNSTEERED
            if not is_steered.any():
                return depth
            depth[is_steered] += 1
