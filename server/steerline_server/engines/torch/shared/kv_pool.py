"""The KV pool's tensor. `engines/cache/` decides which slot holds what, and this reads and writes the slots."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.base import CacheInfo
from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.cache.sliding import SlidingWindow
from steerline_server.engines.cache.transfers import Packing, SlotCopy
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.huge_pages import new_tensor
from steerline_server.engines.torch.shared.decoder import Decoder

_NODE_BYTES = 512  # about what the trie's Python objects take for one slot


def slot_bytes(decoder: Decoder) -> int:
    return decoder.layers * _slot_width(decoder) * decoder.dtype.itemsize + _NODE_BYTES


def _slot_width(decoder: Decoder) -> int:
    """Counts a token's numbers in one layer: a key and a value for each key-value head."""
    return 2 * math.prod(decoder.kv_shape)


class PoolWrite(NamedTuple):
    places: torch.Tensor | None  # [rows], in the tensor that is written from; None for all of it, as in a decode step
    slots: torch.Tensor  # [rows] for keys and values; [rows * the slots of a state] for hidden states


class KVPool:
    """One tensor [layers, slots, the slot's width], whose layers lie in an order that suits sliding windows.

    Each layer of full attention is followed by its share of the sliding ones, and together they are its *parts*.
    Once the window has passed a slot's token, nothing reads the slot's sliding layers. The full layer may then keep
    other passed tokens there, at the *address* `part * capacity + slot`. Part 0 is the full layer itself, so a slot's
    number is also an address. With two full layers and five sliding ones:

        in the model    s0  s1  F2  s3  s4  F5  s6
        in the tensor   F2  s0  s1  F5  s3  s4  s6        three parts for each full layer, and s6 left over
    """

    def __init__(self, decoder: Decoder, budget: int, prefix_budget: int) -> None:
        """Both budgets are in bytes. The second is the part of the first that finished calls may go on using."""
        self._budget = budget
        self._prefix_budget = min(prefix_budget, budget)
        self._slot_bytes = slot_bytes(decoder)
        self.cache = KVCache(budget // self._slot_bytes, most_idle=self._prefix_budget // self._slot_bytes)
        self._width = _slot_width(decoder)
        shape = (decoder.layers, self.cache.capacity, self._width)
        if decoder.device.type == "cpu":
            self._tensor = new_tensor(shape, decoder.dtype)
        else:
            self._tensor = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)

        # A hidden state is float32 whatever the keys are. It lies in its slots byte for byte, padded to fill the last.
        self._hidden = decoder.hidden
        self._floats_per_slot = self._width * decoder.dtype.itemsize // torch.float32.itemsize
        self.state_slots = math.ceil(self._hidden / self._floats_per_slot)  # for one token

        self._full_layers = sum(not window for window in decoder.windows)
        self._parts = decoder.layers // self._full_layers if self._full_layers else 0  # 0 if every layer slides
        self.layers = self._layer_views(decoder.windows)  # each [slots or addresses, the slot's width]
        widest_window = max(window or 0 for window in decoder.windows)
        self.sliding_window = SlidingWindow(widest_window, tokens_per_slot=self._parts) if widest_window else None

    def info(self) -> CacheInfo:
        return CacheInfo(
            kv_cache_bytes=self._budget,
            prefix_cache_bytes=self._prefix_budget,
            used_bytes=self.cache.used * self._slot_bytes,
            queried_tokens=self.cache.queried_tokens,
            hit_tokens=self.cache.hit_tokens,
        )

    def store_kv(self, layer: int, kv_buffer: torch.Tensor, write: PoolWrite) -> None:
        """`kv_buffer` is [rows, 2, key-value heads, a head's width]."""
        written = kv_buffer if write.places is None else kv_buffer.index_select(0, write.places)
        self.layers[layer].index_copy_(0, write.slots, written.flatten(1))

    def store_states(self, layer: int, states: torch.Tensor, write: PoolWrite) -> None:
        """`states` is the float32 output [rows, hidden] of that layer's block. On this path the stream is float32."""
        padding = self.state_slots * self._floats_per_slot - self._hidden
        written = states if write.places is None else states.index_select(0, write.places)
        padded = torch.nn.functional.pad(written, (0, padding))
        self.layers[layer].view(torch.float32).index_copy_(0, write.slots, padded.view(-1, self._floats_per_slot))

    def load_states(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        """Returns what `store_states` stored for that block, [tokens, hidden]. `slots` has each token's in turn."""
        padded = self.layers[layer].view(torch.float32).index_select(0, slots)
        return padded.view(-1, self.state_slots * self._floats_per_slot)[:, : self._hidden]

    def copy(self, copies: Sequence[SlotCopy]) -> None:
        by_last_layer: dict[int, list[SlotCopy]] = defaultdict(list)
        for copy in copies:
            by_last_layer[copy.last_layer].append(copy)
        for last_layer, alike in by_last_layer.items():
            sources = self._upload([copy.from_slot for copy in alike])
            targets = self._upload([copy.to_slot for copy in alike])
            for layer in self.layers[: last_layer + 1]:
                layer.index_copy_(0, targets, layer.index_select(0, sources))

    def pack(self, packings: Sequence[Packing]) -> None:
        """Copies each token's keys and values from its slot to its new address, in every layer of full attention."""
        if not packings:
            return
        slots = self._upload([packing.slot for packing in packings])
        addresses = self._upload([packing.address for packing in packings])
        with_parts = self._tensor[: self._full_layers * self._parts]  # [full layers * parts, slots, width]
        full_layers = with_parts.view(self._full_layers, -1, self._width)  # [full layers, addresses, width]
        full_layers.index_copy_(1, addresses, full_layers.index_select(1, slots))

    def _layer_views(self, windows: Sequence[int | None]) -> list[torch.Tensor]:
        """Returns each of the model's layers as a view of the tensor. `windows` has None for a full layer."""
        full_places = [number * self._parts for number in range(self._full_layers)]
        sliding_places = [place for place in range(len(windows)) if place not in full_places]
        views = []
        for window in windows:
            if window:
                views.append(self._tensor[sliding_places.pop(0)])
            else:
                place = full_places.pop(0)
                views.append(self._tensor[place : place + self._parts].flatten(0, 1))
        return views

    def _upload(self, slots: list[int]) -> torch.Tensor:
        return upload(np.array(slots), self._tensor.device)
