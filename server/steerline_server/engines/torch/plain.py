"""The plain path, for any causal model: right-padded batches through its whole forward pass, with hooks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import Item, Output, Variant
from steerline_server.engines.choices import choice_tree
from steerline_server.engines.operator import effect_tables, steer
from steerline_server.engines.torch.anatomy import decoder_blocks, rope_switch
from steerline_server.engines.torch.readout import StateReader, choice_logprobs, choice_tokens, exact_logits

_PADDED_TOKENS = 2048
_SCORED_ROWS = 128  # each holds the whole vocabulary in float32


@dataclass
class _Sequence:
    """One variant of an item, followed by one branch of its choice tree."""

    tokens: tuple[int, ...]
    item: Item
    variant: Variant
    reader: StateReader | None
    scored: dict[int, int] = field(default_factory=dict)  # position -> row of the table of logprobs


class _DeepEnough(Exception):
    """Leaves the forward pass once the deepest layer asked for has been read."""


class PlainPath:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._head = model.get_output_embeddings()
        self._device = self._head.weight.device
        config = model.config.get_text_config()
        self._hidden = config.hidden_size
        self._layers = decoder_blocks(model)
        self._rope_switch = rope_switch(config)

    def run(self, items: Sequence[Item], pause: Callable[[], None]) -> tuple[list[Output], float]:
        readers = [StateReader([item.read], self._hidden, self._device) if item.read else None for item in items]
        sequences: list[_Sequence] = []
        item_rows, count = [], 0
        for item, reader in zip(items, readers, strict=True):
            paths = choice_tree(item.choices).paths
            rows = count + np.arange(len(item.variants) * len(paths)).reshape(-1, len(paths))
            item_rows.append(rows)
            count += rows.size
            for variant, variant_rows in zip(item.variants, rows.tolist(), strict=True):
                left = dict(zip(paths, variant_rows, strict=True))
                while left:
                    branch = max(left, key=len)
                    sequences.append(_Sequence(item.context + branch, item, variant, reader if () in left else None))
                    nodes = {d: left.pop(branch[:d]) for d in range(len(branch) + 1) if branch[:d] in left}
                    if item.choices:
                        sequences[-1].scored = {len(item.context) - 1 + depth: row for depth, row in nodes.items()}

        tokens = choice_tokens(items)
        table, likeliest = np.empty((count, len(tokens)), np.float32), np.empty(count, np.int64)
        work = 0.0
        for batch in self._batches(sequences):
            pause()
            scored = [row for sequence in batch for row in sequence.scored.values()]
            depth = len(self._layers) if scored else 1 + max(max(s.item.read.layers) for s in batch if s.item.read)
            work += len(batch) * len(batch[0].tokens) * depth / len(self._layers)
            with suppress(_DeepEnough):
                logits = self._forward(batch, torch.from_numpy(tokens).to(self._device), None if scored else depth - 1)
                table[scored] = logits.log_softmax(-1)[:, tokens].cpu().numpy()
                likeliest[scored] = logits.argmax(-1).cpu().numpy()

        outputs = [Output(states=reader.results()[0] if reader else None) for reader in readers]
        for item, rows, output in zip(items, item_rows, outputs, strict=True):
            if item.choices:
                output.logprobs = choice_logprobs(item, rows, table, tokens)
                output.likeliest = int(likeliest[rows[0, 0]])
        return outputs, work

    def _batches(self, sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Longest first, so that a batch's first sequence gives its width."""
        batch: list[_Sequence] = []
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.tokens)):
            if batch and (
                (len(batch) + 1) * len(batch[0].tokens) > _PADDED_TOKENS
                or sum(len(member.scored) for member in batch) >= _SCORED_ROWS
                or len(sequence.tokens) <= self._rope_switch < len(batch[0].tokens)
            ):
                yield batch
                batch = []
            batch.append(sequence)
        yield batch

    def _forward(self, batch: list[_Sequence], tokens: torch.Tensor, stop_after: int | None) -> torch.Tensor:
        """The float32 logits [scored positions, vocabulary], after whatever scaling or capping the model applies."""
        ids = torch.zeros(len(batch), len(batch[0].tokens), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for index, sequence in enumerate(batch):
            ids[index, : len(sequence.tokens)] = torch.tensor(sequence.tokens)
            mask[index, : len(sequence.tokens)] = 1
        edits = defaultdict(list)
        for index, sequence in enumerate(batch):
            length = len(sequence.item.context)
            for edit in sequence.variant:
                after = range(length, len(sequence.tokens)) if edit.positions.after_prompt else ()
                edits[edit.effect.layer].append((index, [*edit.positions.resolve(length), *after], edit.effect))

        def after_layer(layer: int, module: object, args: object, output: Any) -> None:
            h = output if isinstance(output, torch.Tensor) else output[0]
            if h.shape != (*ids.shape, self._hidden):
                raise SteerlineError(f"this model's layers give {list(h.shape)}, which is not one residual stream")
            for index, positions, effect in edits[layer]:
                tables = effect_tables([effect], self._hidden, h.device)
                h[index, positions] = steer(h[index, positions], *tables)[0].to(h.dtype)
            for index, sequence in enumerate(batch):
                read = sequence.item.read
                if sequence.reader and read and layer in read.layers:
                    sequence.reader.put(read.layers.index(layer), h[index, list(read.positions)])
            if layer == stop_after:
                raise _DeepEnough

        def before_head(module: object, args: tuple[torch.Tensor]) -> torch.Tensor:
            return torch.cat([args[0][index, list(sequence.scored)] for index, sequence in enumerate(batch)])[None]

        def after_head(module: torch.nn.Linear, args: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            return output.float().index_copy(-1, tokens, exact_logits(module, args[0], tokens))

        with ExitStack() as hooks:
            for layer, module in enumerate(self._layers):
                hooks.enter_context(module.register_forward_hook(partial(after_layer, layer)))
            hooks.enter_context(self._head.register_forward_pre_hook(before_head))
            hooks.enter_context(self._head.register_forward_hook(after_head))
            output = self._model(input_ids=ids.to(self._device), attention_mask=mask.to(self._device), use_cache=False)
        logits: torch.Tensor = output.logits[0].float()
        return logits
