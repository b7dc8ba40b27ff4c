"""A model taken apart for the shared path: its embedding, each block's own `forward` on our attention, and its head."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from steerline_data.sites import Component
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.attention.interface import (
    NAME,
    AttentionBackend,
    AttentionContext,
    Chunk,
    KeysStored,
    Layout,
)
from steerline_server.engines.torch.attention.tiled import TiledAttention
from steerline_server.engines.torch.kernels.attention import DIM_STEP, CompiledAttention
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.kernels.softmax import CompiledSoftmax, Softmax
from steerline_server.engines.torch.kernels.swap import Swapper
from steerline_server.engines.torch.models.architectures import CannotShare, Family, decoder_blocks, kv_shape
from steerline_server.engines.torch.models.float32_stream import cast_inputs_of_parts, in_dtype
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.readouts.head import all_float32_logits, float32_logits, is_plain_linear
from steerline_server.engines.torch.site_hooks import Visit


class Decoder:
    """Uses the model up: its blocks then run only here."""

    def __init__(self, model: Any, family: Family, sites: ModelSites, windows: Sequence[int | None]) -> None:
        self.sites = sites
        self._family, self._decoder, self._blocks = family, model.get_decoder(), list(decoder_blocks(model))
        config = self._config = model.config.get_text_config()
        self.windows, self.layers, self.hidden = windows, len(self._blocks), config.hidden_size
        self.dtype, self.device, self.kv_shape = model.dtype, model.device, kv_shape(config)
        self._kinds = [(config.layer_types[i],) if family.rotary == "by layer type" else () for i in range(self.layers)]
        self._rotary: dict[tuple[str, ...], Any] = {}
        self._positions = 0  # in the rotary tables
        self._decoder.set_attn_implementation(NAME)

        rows = _chunk_rows(self.hidden, self.device)
        kernels = find_kernels(self.dtype, self.device)
        compiled = kernels and self.kv_shape[1] % DIM_STEP == 0 and CompiledAttention(kernels, rows)
        self.attention: AttentionBackend = compiled or TiledAttention(rows, self.device)
        self._swapper = Swapper(kernels, self.dtype, self.device)
        self._fused = [False] * self.layers  # whether a block's attention is ours, with the rotary embedding inside
        self.softmax = CompiledSoftmax(kernels) if kernels else Softmax()
        others = [*["norm.c"] * family.llama_parts, "softmax.c"] if kernels else []
        self.kernels = (self._swapper.products, self.attention.name, *others)
        after = (getattr(self._decoder, name) for name in family.after_blocks)
        self._after_blocks = in_dtype(torch.nn.Sequential(*filter(None, after)), torch.float32)
        own_head = model.get_output_embeddings()
        self._head = self._swapper.head(own_head)
        self._plain_head = own_head if is_plain_linear(own_head) else None
        self.logit_count = own_head.out_features

    def use_kernels(self, layer: int) -> None:
        """Swaps the block's modules for faster ones. The originals' weights go when nothing else holds them."""
        block = self._blocks[layer]
        if self._family.llama_parts:
            activation = getattr(self._config, "hidden_act", None)
            self._fused[layer] = self._swapper.llama_parts(block, activation, self.attention)
        self._swapper.linears(block)
        if self.dtype != torch.float32:
            cast_inputs_of_parts(block, self.dtype)
        self._positions = 0  # a fused block needs rotary tables of another form

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The stream starts in float32, and stays so."""
        embedded: torch.Tensor = self._family.embed(self._decoder, tokens[None], positions[None])[0]
        return embedded.float()

    def reach(self, positions: int) -> None:
        """Makes the rotary tables cover so many positions."""
        if self._family.rotary == "none" or positions <= self._positions:
            return
        count = max(positions, min(2 * positions, self._config.max_position_embeddings))
        like, ids = torch.zeros(1, dtype=self.dtype, device=self.device), torch.arange(count, device=self.device)[None]
        for kind in set(self._kinds):
            tables = self._decoder.rotary_emb(like, ids, *kind)
            angles = torch.stack([table[0] for table in tables], 1).float() if any(self._fused) else None
            if angles is not None and angles.shape[2] != self.kv_shape[1]:
                raise CannotShare("its rotary embedding turns only a part of each head")
            self._rotary[kind] = tables, angles
        self._positions = count

    def block(
        self,
        layer: int,
        h: torch.Tensor,
        lent: torch.Tensor,
        layout: Layout,
        pool: torch.Tensor,
        pause: Callable[[], None],
        visits: Mapping[Component, Visit],  # of the sites inside the block
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output for the attending rows `h`, which it may overwrite, and the KV buffer of those and of `lent`."""
        gathered = 0 if layout.gathered is None else len(layout.gathered)
        buffer = h.new_empty(layout.rows + gathered, 2, *self.kv_shape, dtype=self.dtype)
        if layout.gathered is not None:
            # A packed token lies past the end of a sliding layer, which masks it: any filled cell will do.
            cells = layout.gathered % len(pool) if self.windows[layer] else layout.gathered
            torch.index_select(pool, 0, cells, out=buffer[layout.rows :].flatten(1))
        for chunk, x in zip(layout.lending, _split(lent, layout.lending), strict=True):
            pause()
            with suppress(KeysStored):
                self._forward(layer, x, chunk, buffer, pool)
        start = 0
        for chunk, x in zip(layout.attending, _split(h, layout.attending), strict=True):
            pause()  # with no hook attached, since another batch may run here
            visitors = {component: partial(visit, start=start) for component, visit in visits.items()}
            with self.sites.hooks(self._blocks[layer], visitors) if visitors else nullcontext():
                out = self._forward(layer, x, chunk, buffer, pool)
            start += chunk.count
            if len(layout.attending) == 1:
                return out, buffer
            x.copy_(out)
        return h, buffer

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        if self.dtype == torch.float32 or self._plain_head is None:
            return self.sampling_logits(h)
        return self._family.logits(self._config, all_float32_logits(self._plain_head, self._after_blocks(h.float())))

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        if self._plain_head is None:  # a quantised one gives all of its logits or none
            return in_parts(lambda part: self.logits(part)[:, tokens], 128, h)
        states = self._after_blocks(h.float())
        return self._family.logits(self._config, float32_logits(self._plain_head, states, tokens))

    def sampling_logits(self, h: torch.Tensor) -> torch.Tensor:
        """From a product in the model's dtype, which a step of generation cannot afford to widen."""
        states = self._after_blocks(h.float())
        return self._family.logits(self._config, self._head(states.to(self.dtype)).float())

    def _forward(self, layer: int, x: torch.Tensor, chunk: Chunk, buffer: torch.Tensor, pool: torch.Tensor) -> Any:
        context = AttentionContext(self.attention, chunk, buffer, pool, self.windows[layer])
        if self._family.rotary == "none":
            return self._blocks[layer](x[None], attention_mask=context)[0]
        tables, rotary = self._rotary[kind := self._kinds[layer]]
        if not self._fused[layer]:
            if kind not in chunk.rotary:
                chunk.rotary[kind] = tuple(table.index_select(1, chunk.position) for table in tables)
            rotary = chunk.rotary[kind]
        return self._blocks[layer](x[None], attention_mask=context, position_embeddings=rotary)[0]


def _chunk_rows(hidden: int, device: torch.device) -> int:
    """On a CPU, a chunk's intermediate results stay in cache. Elsewhere a layer's rows go all at once."""
    return 384 * max(64 // hidden, 1) * torch.get_num_threads() if device.type == "cpu" else 1 << 30


def _split(h: torch.Tensor, chunks: list[Chunk]) -> Sequence[torch.Tensor]:
    return h.split([chunk.count for chunk in chunks]) if len(chunks) > 1 else [h] * len(chunks)
