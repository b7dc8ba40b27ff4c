"""Runs the sequences of a batch's items, other than generations: whole, or from a copy of a prefix that they share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from steerline_server.engines.base import Pause
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.attention_reads import AttentionReads
from steerline_server.engines.torch.plain.batching import Batching, Extent
from steerline_server.engines.torch.plain.cached_model import CachedModel
from steerline_server.engines.torch.plain.caches import CachedRows, copy_rows
from steerline_server.engines.torch.plain.forward_pass import PlainPass, SequenceRead
from steerline_server.engines.torch.plain.hooks import FedSequence, PlainHooks
from steerline_server.engines.torch.plain.padded import run_padded
from steerline_server.engines.torch.plain.prefix_pass import run_prefixes
from steerline_server.engines.torch.plain.prefixes import Candidate, Prefix, find_prefixes
from steerline_server.engines.torch.plain.sequences import TokenSequence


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
        extents = {prefix: Extent(prefix.length, self._longest_rest(prefix)) for prefix in prefixes}
        for of_one_cache in self._batching.prefills(extents):
            self._run_from_prefixes(of_one_cache)

        sharing = {self._sequences[place] for prefix in prefixes for place in prefix.members}
        lengths = {sequence: len(sequence.tokens) for sequence in self._sequences if sequence not in sharing}
        for batch in self._batching.uncached(lengths):
            self._run_whole(batch)
        return self._work

    def _candidate(self, sequence: TokenSequence) -> Candidate:
        firsts_read = [int(read.positions.min()) for read in self._forward.reads[sequence]]
        unread = min(firsts_read, default=len(sequence.tokens) - 1)
        if self._forward.attention_reads[sequence]:  # which needs a query and a key for each token
            unread = 0
        share_of_layers = self._depth([sequence]) / len(self._blocks)
        return Candidate(sequence.tokens[:unread], sequence.case, len(sequence.item.tokens), share_of_layers)

    def _may_start_at(self, place: int, length: int) -> bool:
        return self._batching.may_split(Extent(length, rest=len(self._sequences[place].tokens) - length))

    def _longest_rest(self, prefix: Prefix) -> int:
        return max(len(self._sequences[place].tokens) for place in prefix.members) - prefix.length

    def _run_whole(self, batch: Sequence[TokenSequence]) -> None:
        model = self._model.model
        attention_reads = [self._forward.attention_reads[sequence] for sequence in batch]
        attention = AttentionReads(model, attention_reads, padded_width=len(batch[0].tokens))
        with self._pass(dict.fromkeys(batch, 0)) as last_block, attention.attached():
            run_padded(model, [sequence.tokens for sequence in batch], last_block)

    def _run_from_prefixes(self, prefixes: Sequence[Prefix]) -> None:
        self._pause()
        cached = run_prefixes(self._model, self._sites, prefixes, self._candidates)
        self._work += len(prefixes) * max(cached.lengths)

        row_of = {self._sequences[place]: row for row, prefix in enumerate(prefixes) for place in prefix.members}
        extents = {}
        for sequence, row in row_of.items():
            extents[sequence] = Extent(cached.lengths[row], rest=len(sequence.tokens) - cached.lengths[row])
        for batch in self._batching.rests(extents):
            starts = {sequence: extents[sequence].cached for sequence in batch}
            rests = [sequence.tokens[start:] for sequence, start in starts.items()]
            rows = CachedRows(cached, [row_of[sequence] for sequence in batch])
            with self._pass(starts) as last_block:
                self._model.run_after(copy_rows([rows]), rests, last_block)

    @contextmanager
    def _pass(self, starts: Mapping[TokenSequence, int]) -> Iterator[torch.nn.Module]:
        """Steers and reads a pass that is fed each sequence from its start on. Yields the last block that it needs."""
        self._pause()
        fed = []
        for sequence, start in starts.items():
            fed.append(FedSequence(sequence.case, len(sequence.item.tokens), range(start, len(sequence.tokens))))
        depth = self._depth(list(starts))
        width = max(len(sequence.positions) for sequence in fed)
        self._work += len(fed) * width * depth / len(self._blocks)

        # Readers get their states only after the pass, since one that uses the head runs the model again.
        held: list[tuple[SequenceRead, torch.Tensor]] = []

        def hold(read: SequenceRead, states: torch.Tensor) -> None:
            held.append((read, states))

        hooks = PlainHooks(self._model.model, self._sites, fed)
        for number, sequence in enumerate(starts):
            for read in self._forward.reads[sequence]:
                hooks.read(read.site, number, read.positions, partial(hold, read))
        with hooks.attached():
            yield self._blocks[depth - 1]
        for read, states in held:
            read.take(states)

    def _depth(self, batch: Sequence[TokenSequence]) -> int:
        return 1 + max(sequence.item.last_layer(len(self._blocks)) for sequence in batch)
