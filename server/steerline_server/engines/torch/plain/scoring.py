"""Runs the sequences of a batch's items, other than generations: whole, or from a copy of a prefix that they share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from steerline_server.engines.base import Pause
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.attention_reads import AttentionReads
from steerline_server.engines.torch.plain.batching import Batching, Scored, Split
from steerline_server.engines.torch.plain.cached_model import CachedModel
from steerline_server.engines.torch.plain.caches import CachedRows, copying_by_layer
from steerline_server.engines.torch.plain.forward_pass import PlainPass, SequenceRead
from steerline_server.engines.torch.plain.hooks import FedSequence, PlainHooks
from steerline_server.engines.torch.plain.late_starts import EMBEDDING, Fork, LateStarts, find_forks
from steerline_server.engines.torch.plain.padded import run_padded
from steerline_server.engines.torch.plain.prefix_pass import run_prefixes
from steerline_server.engines.torch.plain.prefixes import Candidate, Prefix, find_prefixes
from steerline_server.engines.torch.plain.sequences import TokenSequence

_Starts = Mapping[TokenSequence, int]  # the first position of each sequence that is not in its prefix
_Cut = Callable[[Mapping[TokenSequence, Scored]], Iterator[list[TokenSequence]]]  # into the batches of passes


class SequenceRunner:
    """For one batch, once its readers have asked for their states."""

    def __init__(
        self, model: CachedModel, sites: ModelSites, batching: Batching, forward: PlainPass, pause: Pause
    ) -> None:
        self._model = model
        self._sites = sites
        self._batching = batching
        self._forward = forward
        self._pause = pause
        self._blocks = decoder_blocks(model.model)
        self._sequences = forward.sequences
        self._candidates = [self._candidate(sequence) for sequence in self._sequences]
        self._work = 0.0

    def run(self) -> float:
        """Hands each read its states. Returns the work, in tokens through the whole model, padding included."""
        prefixes = find_prefixes(self._candidates, self._may_start_at)
        splits = {prefix: Split(prefix.length, self._longest_rest(prefix)) for prefix in prefixes}
        for of_one_cache in self._batching.prefills(splits):
            self._run_from_prefixes(of_one_cache)

        have_a_prefix = {self._sequences[place] for prefix in prefixes for place in prefix.members}
        self._run_whole([sequence for sequence in self._sequences if sequence not in have_a_prefix])
        return self._work

    def _candidate(self, sequence: TokenSequence) -> Candidate:
        firsts_read = [int(read.positions.min()) for read in self._forward.reads[sequence]]
        unread = min(firsts_read, default=len(sequence.tokens) - 1)
        if self._forward.attention_reads[sequence]:  # which needs a query and a key for each token
            unread = 0
        share_of_layers = self._depth([sequence]) / len(self._blocks)
        return Candidate(sequence.tokens, unread, sequence.case, len(sequence.item.tokens), share_of_layers)

    def _may_start_at(self, place: int, length: int) -> bool:
        return self._batching.may_split(Split(length, rest=len(self._sequences[place].tokens) - length))

    def _longest_rest(self, prefix: Prefix) -> int:
        return max(len(self._sequences[place].tokens) for place in prefix.members) - prefix.length

    def _run_whole(self, sequences: Sequence[TokenSequence]) -> None:
        model = self._model.model
        starts = dict.fromkeys(sequences, 0)
        batches, late_starts = self._plan(starts, self._batching.uncached)
        for batch in batches:
            attention_reads = [self._forward.attention_reads[sequence] for sequence in batch]
            attention = AttentionReads(model, attention_reads, padded_width=len(batch[0].tokens))
            with self._pass(batch, starts, late_starts) as layers, attention.attached():
                run_padded(model, [sequence.tokens for sequence in batch], self._blocks[layers.stop - 1])

    def _run_from_prefixes(self, prefixes: Sequence[Prefix]) -> None:
        self._pause()
        cached = run_prefixes(self._model, self._sites, prefixes, self._candidates)
        self._work += len(prefixes) * max(cached.lengths)

        row_of = {self._sequences[place]: row for row, prefix in enumerate(prefixes) for place in prefix.members}
        starts = {sequence: cached.lengths[row] for sequence, row in row_of.items()}
        batches, late_starts = self._plan(starts, partial(self._batching.rests, cache_width=max(cached.lengths)))
        for batch in batches:
            rests = [sequence.tokens[starts[sequence] :] for sequence in batch]
            rows = CachedRows(cached, [row_of[sequence] for sequence in batch])
            with (
                self._pass(batch, starts, late_starts) as layers,
                copying_by_layer(rows, self._blocks, layers) as copies,
            ):
                self._model.run_after(copies, rests, self._blocks[layers.stop - 1])

    def _plan(self, starts: _Starts, cut: _Cut) -> tuple[list[list[TokenSequence]], LateStarts]:
        """Returns the batches of the passes in turn, and where each may start."""
        if self._batching.sharing.late_start:
            forks = find_forks(starts, self._forward)
        else:
            forks = {sequence: Fork(sequence, EMBEDDING) for sequence in starts}
        scored = {}
        for sequence, start in starts.items():
            scored[sequence] = Scored(fed_tokens=len(sequence.tokens) - start, fork_layer=forks[sequence].layer)
        batches = list(cut(scored))
        return batches, LateStarts(self._blocks, self._forward.block_forms, batches, forks)

    @contextmanager
    def _pass(self, batch: Sequence[TokenSequence], starts: _Starts, late_starts: LateStarts) -> Iterator[range]:
        """Steers and reads one pass. Yields the layers whose blocks it must run, which may be none."""
        self._pause()
        fork_layer = late_starts.fork_layer(batch)
        layers = range(fork_layer + 1, self._depth(batch))
        fed = []
        for sequence in batch:
            case = tuple(edit for edit in sequence.case if edit.site.fork_layer >= fork_layer)  # its twin had the rest
            fed.append(FedSequence(case, len(sequence.item.tokens), range(starts[sequence], len(sequence.tokens))))
        fed_counts = {sequence: len(sequence.tokens) - starts[sequence] for sequence in batch}
        self._work += len(batch) * max(fed_counts.values()) * len(layers) / len(self._blocks)

        # Readers get their states only after the pass, since one that uses the head runs the model again.
        held: list[tuple[SequenceRead, torch.Tensor]] = []

        def hold(read: SequenceRead, states: torch.Tensor) -> None:
            held.append((read, states))

        hooks = PlainHooks(self._model.model, self._sites, fed)
        for number, sequence in enumerate(batch):
            for read in self._forward.reads[sequence]:
                hooks.read(read.site, number, read.positions, partial(hold, read))
        with hooks.attached(), late_starts.attached(fed_counts):
            yield layers
        for read, states in held:
            read.take(states)

    def _depth(self, batch: Sequence[TokenSequence]) -> int:
        return 1 + max(sequence.item.last_layer(len(self._blocks)) for sequence in batch)
