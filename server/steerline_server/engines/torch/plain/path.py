"""The plain path, for any causal model: right-padded batches through its whole forward pass, with hooks."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import CacheInfo, Following, ModelInfo, Pause
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput, Output
from steerline_server.engines.torch.models.architectures import decoder_blocks, kv_shape
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.attention_reads import AttentionReads
from steerline_server.engines.torch.plain.forward_pass import PlainPass, SequenceRead
from steerline_server.engines.torch.plain.generation import PlainGenerator, PlainStream, TokenBudget
from steerline_server.engines.torch.plain.head import PlainHead
from steerline_server.engines.torch.plain.hooks import FedSequence, PlainHooks
from steerline_server.engines.torch.plain.padded import run_padded
from steerline_server.engines.torch.plain.sequences import Sequences, TokenSequence
from steerline_server.engines.torch.readouts.batch import READERS, BatchReaders
from steerline_server.engines.torch.readouts.sampler import Sampler


def token_bytes(model: PreTrainedModel) -> int:
    """Estimates what a token takes in the model's own cache."""
    values = 0
    for layer_config in model.config.get_text_config().per_layer_config:
        keys_and_values = 2 * math.prod(kv_shape(layer_config))
        # The hidden width stands in for a cache of any other kind.
        values += keys_and_values or layer_config.hidden_size
    return values * model.dtype.itemsize


class PlainPath:
    def __init__(self, model: PreTrainedModel, info: ModelInfo, sites: ModelSites, kv_cache_bytes: int) -> None:
        self._model = model
        self._info = info
        self._sites = sites
        self._blocks = decoder_blocks(model)
        self.head = PlainHead(model)
        self.reader_types = dict(READERS)  # to which the engine may add
        self._generator = PlainGenerator(model, info, sites)
        self._token_bytes = token_bytes(model)
        self._kv_cache_bytes = kv_cache_bytes
        self._budget = TokenBudget(kv_cache_bytes // self._token_bytes)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._kv_cache_bytes, used_bytes=self._budget.reserved * self._token_bytes)

    def stream(self, generation: Generation) -> Stream:
        return PlainStream(generation, self._budget, Sampler(generation))

    def run(self, items: Sequence[Item], pause: Pause, following: Following) -> BatchOutput:
        """Runs each generation's step by itself, and then the other items together. It plans nothing ahead."""
        outputs: dict[int, Output] = {}
        others: dict[int, Item] = {}
        work = 0.0
        for number, item in enumerate(items):
            if isinstance(item.stream, PlainStream):
                pause()
                step = self._generator.step(item.stream, item.tokens)
                outputs[number] = Output((step.token,))
                work += step.computed_tokens
            else:
                others[number] = item
        if others:
            batch = self._run_together(list(others.values()), pause)
            outputs.update(zip(others, batch.outputs, strict=True))
            work += batch.work
        return BatchOutput([outputs[number] for number in range(len(items))], work)

    def _run_together(self, items: Sequence[Item], pause: Pause) -> BatchOutput:
        layers = len(self._blocks)
        sequences = Sequences(self._info)
        rows = [sequences.add(item) for item in items]
        forward = PlainPass(sequences.all, self._info, self.head)
        readers = BatchReaders(items, rows, forward, self.reader_types)
        final_states = forward.allocate_final_states()
        work = 0.0
        for batch in sequences.batches():
            pause()
            depth = 1 + max(sequence.item.last_layer(layers) for sequence in batch)
            work += len(batch) * len(batch[0].tokens) * depth / layers
            self._run_padded(batch, depth, forward)
        return BatchOutput([Output(results) for results in readers.results(final_states)], work)

    def _run_padded(self, batch: Sequence[TokenSequence], depth: int, forward: PlainPass) -> None:
        """Runs the sequences through the first `depth` blocks, and hands each of their reads its states."""
        fed = [FedSequence(sequence.case, len(sequence.item.tokens), range(len(sequence.tokens))) for sequence in batch]

        # Readers get their states only after the pass, since one that uses the head runs the model again.
        held: list[tuple[SequenceRead, torch.Tensor]] = []

        def hold(read: SequenceRead, states: torch.Tensor) -> None:
            held.append((read, states))

        hooks = PlainHooks(self._model, self._sites, fed)
        for number, sequence in enumerate(batch):
            for read in forward.reads[sequence]:
                hooks.read(read.site, number, read.positions, partial(hold, read))
        attention_reads = [forward.attention_reads[sequence] for sequence in batch]
        attention = AttentionReads(self._model, attention_reads, padded_width=len(batch[0].tokens))
        with hooks.attached(), attention.attached():
            run_padded(self._model, [sequence.tokens for sequence in batch], self._blocks[depth - 1])
        for read, states in held:
            read.take(states)
