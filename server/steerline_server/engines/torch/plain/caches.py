"""A model's own cache for a batch of texts, and new batches made of copies of its rows.

Texts of different lengths end in the same column, so the shorter are padded on the left. A recurrent or convolution
state has no columns, and is only copied.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from steerline_server.engines.planner.indices import Places
from steerline_server.engines.torch.copies import upload

# A layer of transformers' `DynamicCache`. The kinds have no common class, and not every release has all of them.
Layer = Any

# The kinds whose whole content is known here. A subclass may hold more, such as a sparse attention's index.
_KNOWN_LAYERS = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
STATE_KINDS = ("conv_states", "recurrent_states")  # a layer's attributes, each a dict of [texts, ...] or None


@dataclass(frozen=True, eq=False)
class CachedTexts:
    cache: Any  # the model's own. A pass that is given it writes to it.
    lengths: tuple[int, ...]  # of each text

    @property
    def is_padded(self) -> bool:
        """Says whether any keys are padding."""
        return len(set(self.lengths)) > 1 and any(map(_has_keys, self.cache.layers))

    @property
    def can_be_copied(self) -> bool:
        if type(self.cache) is not DynamicCache:
            return False
        has_additions = not vars(self.cache).keys() <= vars(DynamicCache()).keys()  # which its model has put there
        return not has_additions and all(type(layer).__name__ in _KNOWN_LAYERS for layer in self.cache.layers)

    def states(self, kind: str) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields the states of one of the `STATE_KINDS`, each with its layer's number."""
        for number, layer in enumerate(self.cache.layers):
            for state in _states(layer, kind).values():
                yield number, state


class CachedRows(NamedTuple):
    texts: CachedTexts
    rows: Sequence[int]  # in any order, and perhaps repeated


def copy_rows(sources: Sequence[CachedRows]) -> CachedTexts:
    """Returns a cache of the sources' rows in turn, as wide as the longest of them. It shares no tensor with them."""
    copied = _without_layers(sources)
    for layer in range(len(sources[0].texts.cache.layers)):
        _append_layer(copied, sources, layer)
    return copied


@torch.inference_mode()
def move_rows(groups: Sequence[Sequence[CachedRows]]) -> list[CachedTexts]:
    """Returns `copy_rows` of each group. It uses the sources up, even if it fails.

    A layer of the sources is freed as soon as it has been copied, so only one layer is ever held twice.
    """
    moved = [_without_layers(sources) for sources in groups]
    used_up = {source.texts for sources in groups for source in sources}
    for layer in range(len(groups[0][0].texts.cache.layers)):
        for copied, sources in zip(moved, groups, strict=True):
            _append_layer(copied, sources, layer)
        for texts in used_up:
            texts.cache.layers[layer] = None
    return moved


@contextmanager
def copying_by_layer(source: CachedRows, blocks: torch.nn.ModuleList, layers: range) -> Iterator[CachedTexts]:
    """Yields a cache as `copy_rows` would, for one pass through these layers, after which it is of no use.

    A layer's rows are copied as its block starts, and dropped as it ends, so the copies take one layer's memory.
    Otherwise a layer holds a copy of just the longest row, which tells the model how wide its masks must be.
    """
    lengths = tuple(source.texts.lengths[row] for row in source.rows)
    rows = np.array(source.rows, np.int64)
    longest_row = source.rows[lengths.index(max(lengths))]
    cache = copy_rows([CachedRows(source.texts, [longest_row])]).cache
    stand_ins = list(cache.layers)

    def copy_layer(layer: int, *hook_arguments: object) -> None:
        cache.layers[layer] = _copy_layer([source.texts.cache.layers[layer]], [rows], max(lengths))

    def drop_layer(layer: int, *hook_arguments: object) -> None:
        cache.layers[layer] = stand_ins[layer]

    with ExitStack() as hooks:
        for layer in layers:
            if layer < len(stand_ins):  # the last blocks may use an earlier one's keys, and have no layer
                hooks.enter_context(blocks[layer].register_forward_pre_hook(partial(copy_layer, layer)))
                hooks.enter_context(blocks[layer].register_forward_hook(partial(drop_layer, layer)))
        yield CachedTexts(cache, lengths)


def _without_layers(sources: Sequence[CachedRows]) -> CachedTexts:
    cache = copy.copy(sources[0].texts.cache)
    cache.layers = []
    return CachedTexts(cache, tuple(source.texts.lengths[row] for source in sources for row in source.rows))


def _append_layer(copied: CachedTexts, sources: Sequence[CachedRows], layer: int) -> None:
    layers = [source.texts.cache.layers[layer] for source in sources]
    rows = [np.array(source.rows, np.int64) for source in sources]
    copied.cache.layers.append(_copy_layer(layers, rows, max(copied.lengths)))


def _copy_layer(sources: Sequence[Layer], rows: Sequence[Places], width: int) -> Layer:
    """Copies one layer of each source's cache into a single layer, which has seen `width` tokens."""
    # Only the first source's settings and counters are wanted from `deepcopy`. It takes whatever is in its memo as
    # copied already, so the large tensors stay the source's own until their chosen rows take their place below.
    not_to_copy = {id(tensor): tensor for tensor in _tensors_by_text(sources[0])}
    layer = copy.deepcopy(sources[0], memo=not_to_copy)
    if _has_keys(layer):
        columns = min(width, max(source.keys.shape[-2] for source in sources))  # fewer, under a sliding window
        layer.keys = _joined_rows([_last_columns(source.keys, columns) for source in sources], rows)
        layer.values = _joined_rows([_last_columns(source.values, columns) for source in sources], rows)
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = width
    for kind in STATE_KINDS:
        for index in _states(layer, kind):
            getattr(layer, kind)[index] = _joined_rows([_states(source, kind)[index] for source in sources], rows)
    if hasattr(layer, "cumulative_length_linear"):  # a recurrent layer's count, in later releases of transformers
        layer.cumulative_length_linear.fill_(width)
    return layer


def _joined_rows(tensors: Sequence[torch.Tensor], rows: Sequence[Places]) -> torch.Tensor:
    parts = [tensor.index_select(0, upload(its, tensor.device)) for tensor, its in zip(tensors, rows, strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _last_columns(keys: torch.Tensor, columns: int) -> torch.Tensor:
    """Cuts or pads keys or values, [texts, heads, columns, dim], on the left."""
    missing = columns - keys.shape[-2]
    if missing > 0:
        return pad(keys, (0, 0, missing, 0))
    return keys[..., -missing:, :]


def _has_keys(layer: Layer) -> bool:
    return getattr(layer, "keys", None) is not None


def _states(layer: Layer, kind: str) -> dict[int, torch.Tensor]:
    return {index: state for index, state in getattr(layer, kind, {}).items() if state is not None}


def _tensors_by_text(layer: Layer) -> Iterator[torch.Tensor]:
    if _has_keys(layer):
        yield layer.keys
        yield layer.values
    for kind in STATE_KINDS:
        yield from _states(layer, kind).values()
