"""Reading attention's weights inside a model's own forward pass. A block attends in one of two ways.

Either it calls PyTorch's `scaled_dot_product_attention`, whose arguments give any row of the weights, whatever the
family has done to its queries, keys and mask. Or it writes the weights out, and its attention module returns them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from steerline_server.engines.planner.indices import Positions
from steerline_server.engines.torch.attention.interface import Scoring
from steerline_server.engines.torch.attention.weights import QueriesAndKeys, TakeWeights, causal_mask, runs_of_queries
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import FAILURES, trial_tokens

_TRIAL_TOKENS = 7  # which no head's width is, so that a recurrent layer's square state cannot pass for weights
_SUM_TOLERANCE = 0.02  # by which a row that is rounded to half precision may exceed 1


class WantedWeights(NamedTuple):
    layer: int
    positions: Positions  # of the queries in their sequence, ascending
    heads: torch.Tensor | None  # on the device; None for all
    take: TakeWeights

    @property
    def key_count(self) -> int:
        return int(self.positions[-1]) + 1


class _ReadOnDevice(NamedTuple):
    sequence: int  # its place in the batch
    read: WantedWeights
    positions: torch.Tensor

    def rows_of(self, table: torch.Tensor, run: slice) -> torch.Tensor:
        """Takes a run of its queries from [sequences, heads, queries, keys], as [queries, its heads, its keys]."""
        rows = table[self.sequence, :, :, : self.read.key_count].transpose(0, 1).index_select(0, self.positions[run])
        return rows if self.read.heads is None else rows.index_select(1, self.read.heads)


class AttentionReads(TorchFunctionMode):
    """For one forward pass over a batch that is padded on the right."""

    def __init__(self, model: PreTrainedModel, reads: Sequence[Sequence[WantedWeights]], padded_width: int) -> None:
        """`reads` has each sequence's."""
        super().__init__()
        self._blocks = decoder_blocks(model)
        self._padded_width = padded_width
        self._by_layer: dict[int, list[_ReadOnDevice]] = defaultdict(list)
        for sequence, of_sequence in enumerate(reads):
            for read in of_sequence:
                self._by_layer[read.layer].append(_ReadOnDevice(sequence, read, upload(read.positions, model.device)))
        self._at_hand: Sequence[_ReadOnDevice] = ()  # the reads of the block that is running

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, reads in self._by_layer.items():
                block = self._blocks[layer]
                hooks.enter_context(block.register_forward_pre_hook(partial(self._set_at_hand, reads)))
                hooks.enter_context(block.register_forward_hook(partial(self._set_at_hand, ())))
                for part in block.children():
                    hooks.enter_context(part.register_forward_hook(self._on_output))
            if self._by_layer:
                hooks.enter_context(self)
            yield

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        named: Mapping[str, Any] | None = None,
    ) -> object:
        """PyTorch calls this in place of each of its functions."""
        named = named or {}
        if function is scaled_dot_product_attention and self._at_hand:
            self._from_arguments(*args, **named)
        return function(*args, **named)

    def _set_at_hand(self, reads: Sequence[_ReadOnDevice], *hook_arguments: object) -> None:
        self._at_hand = reads

    def _from_arguments(
        self,
        query: torch.Tensor,  # [sequences, query heads, tokens, dim]
        key: torch.Tensor,  # [sequences, kv heads, tokens, dim]
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        """Takes what `scaled_dot_product_attention` does."""
        if not query.shape[2] == key.shape[2] == self._padded_width:
            raise TypeError("its attention has not one query and one key for each token")
        if attn_mask is None and not is_causal and self._padded_width > 1:
            raise TypeError("its attention is not causal")
        scoring = Scoring(query.shape[3] ** -0.5 if scale is None else scale)
        for asked in self._at_hand:
            read = asked.read
            q = query[asked.sequence].transpose(0, 1).index_select(0, asked.positions)
            k = key[asked.sequence].transpose(0, 1)[: read.key_count]
            inputs = QueriesAndKeys(q, k, scoring).of_heads(read.heads)
            for run in inputs.runs():
                if attn_mask is None:
                    mask = causal_mask(asked.positions[run], read.key_count)
                else:
                    mask = asked.rows_of(attn_mask.broadcast_to(*query.shape[:3], self._padded_width), run)
                read.take(run, inputs.weights(run, mask))

    def _on_output(self, module: object, args: object, output: object) -> None:
        """Looks for the weights, [sequences, heads, tokens, tokens], after the output of a part of the block."""
        weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
        if not isinstance(weights, torch.Tensor) or weights.shape[2:] != (self._padded_width, self._padded_width):
            return
        for asked in self._at_hand:
            for run in runs_of_queries(len(asked.positions), weights.shape[1] * asked.read.key_count):
                asked.read.take(run, asked.rows_of(weights, run).float())


@torch.inference_mode()
def layers_with_attention(model: PreTrainedModel, heads: int) -> tuple[int, ...]:
    """Returns the layers that in a trial give, just once, the weights of causal attention with so many heads."""
    seen: list[list[torch.Tensor]] = [[] for _ in decoder_blocks(model)]

    def take(layer: int, run: slice, weights: torch.Tensor) -> None:
        seen[layer].append(weights)

    reads = [WantedWeights(layer, np.arange(_TRIAL_TOKENS), None, partial(take, layer)) for layer in range(len(seen))]
    try:
        with AttentionReads(model, [reads], _TRIAL_TOKENS).attached():
            model(input_ids=trial_tokens(model, _TRIAL_TOKENS)[None], use_cache=False)
    except FAILURES as error:
        if is_out_of_memory(error):
            raise
        return ()
    return tuple(layer for layer, given in enumerate(seen) if len(given) == 1 and _are_weights(given[0], heads))


def _are_weights(weights: torch.Tensor, heads: int) -> bool:
    if weights.shape != (_TRIAL_TOKENS, heads, _TRIAL_TOKENS):
        return False
    looks_ahead = weights.transpose(0, 1).triu(1).any()
    are_shares = (weights >= 0).all() and (weights.sum(2) <= 1 + _SUM_TOLERANCE).all()
    return bool(are_shares and not looks_ahead)
