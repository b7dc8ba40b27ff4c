"""Passes that start above the first block, since none of their steers acts below.

Up to its fork layer, a sequence has the states of its *twin*: the same tokens under its item's first case. So once the
twin has run, a pass can go on from the twin's output of the lowest fork layer among the pass's sequences.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from steerline_server.engines.edits.edit import Case
from steerline_server.engines.tokens import common_prefix
from steerline_server.engines.torch.models.own_pass import stream_of
from steerline_server.engines.torch.plain.forward_pass import PlainPass
from steerline_server.engines.torch.plain.sequences import TokenSequence
from steerline_server.engines.torch.plain.skipping import BlockOutput, only_stream, returning

EMBEDDING = -1  # as a fork layer: no block can be left out


class Fork(NamedTuple):
    twin: TokenSequence
    layer: int  # the last whose block gives both the same output, and inside which nothing of this one is read


def find_forks(starts: Mapping[TokenSequence, int], forward: PlainPass) -> dict[TokenSequence, Fork]:
    """`starts` has the first position that each is fed. One with no twin that starts there too is its own."""
    twins = {}
    for sequence, start in starts.items():
        if sequence.case is sequence.item.cases[0]:
            twins[id(sequence.item), sequence.tokens, start] = sequence
    forks = {}
    for sequence, start in starts.items():
        twin = twins.get((id(sequence.item), sequence.tokens, start), sequence)
        if twin is sequence or forward.attention_reads[sequence]:
            forks[sequence] = Fork(sequence, EMBEDDING)
        else:
            sites = [edit.site for edit in _unlike_edits(sequence.case, twin.case)]
            sites += [read.site for read in forward.reads[sequence]]
            forks[sequence] = Fork(twin, min((site.fork_layer for site in sites), default=EMBEDDING))
    return forks


def _unlike_edits(case: Case, other: Case) -> Case:
    """Returns the edits of both, less those that they start with alike."""
    alike = common_prefix([id(edit) for edit in case], [id(edit) for edit in other])
    return case[alike:] + other[alike:]


class LateStarts:
    """For passes that run in the order given, in which no sequence comes before its twin."""

    def __init__(
        self,
        blocks: torch.nn.ModuleList,
        forms: Mapping[torch.nn.Module, BlockOutput],
        passes: Sequence[Sequence[TokenSequence]],
        forks: Mapping[TokenSequence, Fork],
    ) -> None:
        """`forms` has some output of each block."""
        self._blocks = blocks
        self._forms = forms
        self._forks = forks
        self._layers_wanted: dict[TokenSequence, set[int]] = defaultdict(set)  # of each twin
        self._outputs: dict[tuple[TokenSequence, int], torch.Tensor] = {}  # [fed tokens, hidden], before any edit
        for batch in passes:
            layer = self.fork_layer(batch)
            if layer != EMBEDDING:
                for sequence in batch:
                    self._layers_wanted[forks[sequence].twin].add(layer)

    def fork_layer(self, batch: Sequence[TokenSequence]) -> int:
        """Returns the last layer whose block the pass leaves out."""
        return min(self._forks[sequence].layer for sequence in batch)

    @contextmanager
    def attached(self, fed_counts: Mapping[TokenSequence, int]) -> Iterator[None]:
        """For one pass, which is fed so many tokens of each sequence: it starts late, or keeps what later ones need."""
        batch = list(fed_counts)

        def keep(row: int, layer: int, block: object, args: object, output: BlockOutput) -> None:
            twin = batch[row]
            self._outputs[twin, layer] = stream_of(output)[row, : fed_counts[twin]].clone()

        with ExitStack() as hooks:
            for row, sequence in enumerate(batch):
                for layer in self._layers_wanted[sequence]:
                    hook = partial(keep, row, layer)
                    hooks.enter_context(self._blocks[layer].register_forward_hook(hook, prepend=True))
            hooks.enter_context(returning(self._outputs_of_skipped(batch)))
            yield

    def _outputs_of_skipped(self, batch: Sequence[TokenSequence]) -> dict[torch.nn.Module, BlockOutput]:
        layer = self.fork_layer(batch)
        if layer == EMBEDDING:
            return {}
        states = [self._outputs[self._forks[sequence].twin, layer] for sequence in batch]
        stream = pad_sequence(states, batch_first=True)  # [sequences, width, hidden]
        unused = stream.clone()  # between two blocks, a model may change the stream in place
        outputs = {block: only_stream(self._forms[block], unused) for block in self._blocks[:layer]}
        last = self._blocks[layer]
        return outputs | {last: only_stream(self._forms[last], stream)}
