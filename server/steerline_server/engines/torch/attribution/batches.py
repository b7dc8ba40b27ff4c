"""Cuts a batch's pairs into passes that keep to the memory budget, and runs each by its type of readout."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import cast

import torch

from steerline_server import metrics
from steerline_server.engines.base import ModelInfo, Pause
from steerline_server.engines.edge_graph import EdgeGraph
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.readouts.attribution import EstimatePatches, Pair, PairReadout, RunCircuits, ScoreEdges
from steerline_server.engines.readouts.base import Result
from steerline_server.engines.torch.attribution.circuit_runs import run_circuits
from steerline_server.engines.torch.attribution.edge_scores import EdgeScorer
from steerline_server.engines.torch.attribution.open_block import OpenBlocks
from steerline_server.engines.torch.attribution.pair_pass import PairPass, prompt_texts, source_texts
from steerline_server.engines.torch.attribution.patch_estimates import estimate_patches
from steerline_server.engines.torch.attribution.runs import RunMaker
from steerline_server.engines.torch.gradients.footprint import FLOAT_BYTES, Footprint
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.limits import OverLimit

# Counts of arrays that are held beside a pass, for each row.
_ESTIMATE_ARRAYS = 3  # of each patched layer's site: its states in both runs, and on the plain path its gradient
_CIRCUIT_STREAM_ARRAYS = 4  # of each layer, as wide as the stream or the heads
_CIRCUIT_HEAD_ARRAYS = 6  # as wide as the stream, for each head of the layer at hand


class Attribution:
    def __init__(
        self, maker: RunMaker, blocks: OpenBlocks, sites: ModelSites, info: ModelInfo, pass_bytes: int
    ) -> None:
        self._maker = maker
        self._blocks = blocks
        self._sites = sites
        self._info = info
        self._pass_bytes = pass_bytes

    def check_fits(self, readout: PairReadout) -> None:
        """Does what `Engine.check_gradient_fits` says."""
        needed = self._footprint([readout]).with_recomputation
        if needed > self._pass_bytes:
            varying = len(readout.pair.prompt.tokens) - readout.pair.start
            raise OverLimit(
                f"its gradients would take {needed >> 20} MiB, and the limit is {self._pass_bytes >> 20}; that grows "
                f"with the {varying} tokens from where it first differs from its source, and with choices of several "
                "tokens, so shorten those"
            )

    def run(self, items: Sequence[Item], pause: Pause) -> BatchOutput:
        """Runs items whose only readout is a `PairReadout`. Autograd is off at every pause."""
        readouts = [cast("PairReadout", item.readouts[0]) for item in items]
        results: dict[PairReadout, Result] = {}
        work = 0.0
        with metrics.stage("model"), torch.inference_mode(False), torch.no_grad():
            for together in self._passes(readouts):
                keeps_graphs = self._footprint(together).with_all_graphs <= self._pass_bytes
                pairs = PairPass([readout.pair for readout in together], self._maker, keeps_graphs, pause)
                results.update(zip(together, self._results(together, pairs), strict=True))
                work += pairs.prompts.run.work + pairs.sources.run.work
                del pairs  # before the next is made
        return BatchOutput([Output((results[readout],)) for readout in readouts], work)

    def _results(self, readouts: Sequence[PairReadout], pairs: PairPass) -> Sequence[Result]:
        first = readouts[0]
        if isinstance(first, ScoreEdges):
            return EdgeScorer(pairs, self._graph, self._blocks, self._sites).results(first.integrated)
        if isinstance(first, RunCircuits):
            return run_circuits(first.circuits, pairs, self._graph, self._blocks)
        estimates = cast("Sequence[EstimatePatches]", readouts)
        return estimate_patches(estimates, pairs, self._sites.by_layer)

    def _passes(self, readouts: Sequence[PairReadout]) -> Iterator[Sequence[PairReadout]]:
        """Yields the readouts of each pass: as many as can keep all their graphs, or else one alone."""
        by_kind: dict[Hashable, list[PairReadout]] = defaultdict(list)
        for readout in readouts:
            # LongRoPE chooses its frequencies by the longest text of a run.
            past_rope_switch = tuple(map(self._info.is_past_rope_switch, _lengths(readout.pair)))
            by_kind[type(readout), readout.pass_key, past_rope_switch].append(readout)
        for alike in by_kind.values():
            # Texts of one shape share their attention's operations, and little is padded.
            waiting = sorted(alike, key=lambda readout: (_lengths(readout.pair), readout.pair.start))
            while waiting:
                count = self._count_that_fits(waiting)
                yield waiting[:count]
                waiting = waiting[count:]

    def _count_that_fits(self, waiting: Sequence[PairReadout]) -> int:
        def peak(count: int) -> int:
            return self._footprint(waiting[:count]).with_all_graphs

        counts = range(1, len(waiting) + 1)
        how_many_fit = bisect_right(counts, self._pass_bytes, key=peak)  # which is also the largest that does
        return max(how_many_fit, 1)

    def _footprint(self, readouts: Sequence[PairReadout]) -> Footprint:
        pairs = [readout.pair for readout in readouts]
        prompts = prompt_texts(pairs)
        of_prompts = self._maker.footprint(prompts)
        of_sources = self._maker.footprint(source_texts(pairs))
        held = self._maker.row_count(prompts) * self._floats_held_per_row(readouts[0]) * FLOAT_BYTES
        result_bytes = sum(readout.case_bytes for readout in readouts)
        # The sources run first, with no graph, and their pass is over by the time that the prompts' has any states.
        of_either_pass = max(of_prompts.fixed, of_sources.fixed + of_sources.block)
        fixed = of_either_pass + held + result_bytes
        graphs = 0 if isinstance(readouts[0], RunCircuits) else of_prompts.blocks
        return Footprint(fixed, of_prompts.block, graphs)

    def _floats_held_per_row(self, readout: PairReadout) -> int:
        info = self._info
        if isinstance(readout, EstimatePatches):
            grid = readout.grid
            return _ESTIMATE_ARRAYS * sum(info.by_layer.at(layer, grid.component) for layer in grid.layers)
        streams = _CIRCUIT_STREAM_ARRAYS * info.layers * max(info.hidden, info.site_widths["heads"])
        return streams + (len(self._graph.writers) + _CIRCUIT_HEAD_ARRAYS * info.heads) * info.hidden

    @cached_property
    def _graph(self) -> EdgeGraph:
        return EdgeGraph(self._info)


def _lengths(pair: Pair) -> tuple[int, int]:
    return len(pair.prompt.tokens), len(pair.source.tokens)
