"""The plain path, for any causal model: right-padded batches through its whole forward pass, with hooks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.base import CacheInfo, ModelInfo, Pause
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item, Output
from steerline_server.engines.planner.plan import last_layer
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.models.architectures import decoder_blocks, kv_shape
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.generation import PlainGenerator, PlainStream, Room
from steerline_server.engines.torch.plain.head import PlainHead
from steerline_server.engines.torch.plain.hooks import Fed, PlainHooks
from steerline_server.engines.torch.readouts.head import score
from steerline_server.engines.torch.readouts.sampling import Sampler
from steerline_server.engines.torch.readouts.states import StateReader

_PADDED_TOKENS = 2048


@dataclass
class _Sequence:
    """One case of an item, followed by one branch of its choices."""

    tokens: Ids
    item: Item
    case: Case
    reader: StateReader | None = None
    scored: dict[int, int] = field(default_factory=dict)  # position -> row among the final states


class _DeepEnough(Exception):
    """Leaves the forward pass once the deepest layer asked for has been read."""


def token_bytes(model: Any) -> int:
    """An estimate of what a token takes in the model's own cache. Its hidden width stands in for any other kind."""
    layers = model.config.get_text_config().per_layer_config
    return int(sum(2 * math.prod(kv_shape(layer)) or layer.hidden_size for layer in layers) * model.dtype.itemsize)


class PlainPath:
    def __init__(self, model: Any, info: ModelInfo, sites: ModelSites, kv_cache_bytes: int) -> None:
        self._model, self._info, self._sites, self._device = model, info, sites, model.device
        self._blocks, self.head = decoder_blocks(model), PlainHead(model)
        self._token_bytes, self._budget = token_bytes(model), kv_cache_bytes
        self._generator, self._room = PlainGenerator(model, info, sites), Room(kv_cache_bytes // self._token_bytes)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._budget, used_bytes=self._room.reserved * self._token_bytes)

    def stream(self, generation: Generation) -> Stream:
        return PlainStream(generation, self._room, Sampler(generation.sample, self._device))

    def run(self, items: Sequence[Item], pause: Pause) -> tuple[list[Output], float]:
        outputs, work = [Output() for _ in items], 0.0
        readers = [StateReader([item.states], self._info, self.head) if item.states else None for item in items]
        sequences: list[_Sequence] = []
        picks = {}  # by item, [cases, its predicted tokens]: the row of `finals` that predicts each
        count = 0
        for index, (item, reader) in enumerate(zip(items, readers, strict=True)):
            own: list[list[int]] = []
            if isinstance(item.stream, PlainStream):
                pause()
                outputs[index].token, computed = self._generator.step(item, item.stream)
                work += computed
            for case in () if item.stream else item.cases:
                made, rows = self._sequences(item, case, reader, count)
                sequences += made
                count += sum(len(one.scored) for one in made)
                own.append(rows)
            if item.predicted:
                picks[index] = np.array(own, np.int64)

        finals = torch.empty(count, self._info.hidden, device=self._device)  # the last block's output
        for batch in self._batches(sequences):
            pause()
            depth = 1 + max(last_layer(sequence.item, len(self._blocks)) for sequence in batch)
            work += len(batch) * len(batch[0].tokens) * depth / len(self._blocks)
            self._forward(batch, depth, finals)
        if picks:
            score(self.head, finals, items, picks, outputs)
        for reader, output in zip(readers, outputs, strict=True):
            output.states = reader.results()[0] if reader else None
        return outputs, work

    def _sequences(
        self, item: Item, case: Case, reader: StateReader | None, first_row: int
    ) -> tuple[list[_Sequence], list[int]]:
        """The sequences that score one case, and for each token of each choice the row that predicts it.

        Choices that begin alike share a sequence, unless LongRoPE would switch for one and not for the other.
        """
        if item.tokens_scored:
            scored = {at: first_row + index for index, at in enumerate(item.read_positions)}
            return [_Sequence(item.tokens, item, case, scored=scored)], list(scored.values())
        length, sequences = len(item.tokens), []
        row_of: dict[tuple[bool, Ids], int] = {}
        for choice in sorted(item.endings, key=len, reverse=True):
            long = self._is_long(length + len(choice) - 1)
            if (long, choice[:-1]) not in row_of:
                sequences.append(_Sequence(item.tokens + choice[:-1], item, case))
                for depth in (depth for depth in range(len(choice)) if (long, choice[:depth]) not in row_of):
                    row_of[long, choice[:depth]] = sequences[-1].scored[length - 1 + depth] = first_row + len(row_of)
        if reader and (not sequences or self._is_long(len(sequences[-1].tokens)) != self._is_long(length)):
            sequences.append(_Sequence(item.tokens, item, case))
        if reader:
            sequences[-1].reader = reader
        sides = [self._is_long(length + len(choice) - 1) for choice in item.endings]
        return sequences, [
            row_of[long, c[:at]] for long, c in zip(sides, item.endings, strict=True) for at in range(len(c))
        ]

    def _is_long(self, length: int) -> bool:
        return 0 < self._info.rope_switch < length

    def _batches(self, sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Longest first, so that a batch's first sequence gives its width."""
        batch: list[_Sequence] = []
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.tokens)):
            if batch and (
                (len(batch) + 1) * len(batch[0].tokens) > _PADDED_TOKENS
                or self._is_long(len(sequence.tokens)) != self._is_long(len(batch[0].tokens))
            ):
                yield batch
                batch = []
            batch.append(sequence)
        if batch:
            yield batch

    def _forward(self, batch: list[_Sequence], depth: int, finals: torch.Tensor) -> None:
        ids = torch.zeros(len(batch), len(batch[0].tokens), dtype=torch.long)
        mask = torch.zeros_like(ids)
        fed = [Fed(sequence.case, len(sequence.item.tokens), range(len(sequence.tokens))) for sequence in batch]
        hooks = PlainHooks(self._model, self._sites, fed)
        found: list[tuple[Callable[[torch.Tensor], None], torch.Tensor]] = []  # for afterwards: a lens runs the model

        def keep(take: Callable[[torch.Tensor], None], states: torch.Tensor) -> None:
            found.append((take, states))

        def put_finals(rows: list[int], states: torch.Tensor) -> None:
            finals[rows] = states.float()

        def stop(module: object, args: object, output: object) -> None:
            raise _DeepEnough

        for index, sequence in enumerate(batch):
            ids[index, : len(sequence.tokens)] = torch.tensor(sequence.tokens)
            mask[index, : len(sequence.tokens)] = 1
            if sequence.scored:
                take = partial(put_finals, list(sequence.scored.values()))
                hooks.read(Site(len(self._blocks) - 1), index, list(sequence.scored), take)
            if sequence.reader and (wanted := sequence.item.states):
                for slot, site in enumerate(wanted.sites):
                    hooks.read(site, index, wanted.positions, partial(keep, partial(sequence.reader.put, slot)))
        with suppress(_DeepEnough), hooks.attached(), self._blocks[depth - 1].register_forward_hook(stop):
            self._model(input_ids=ids.to(self._device), attention_mask=mask.to(self._device), use_cache=False)
        for put, states in found:
            put(states)
