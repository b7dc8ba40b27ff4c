"""A model taken apart for the shared path: its embedding, each block's own `forward` on our attention, and its head.

The model's own forward pass is never called, since rows fork, are steered and are dropped between its blocks. What that
pass does outside the blocks differs between models, and a `Family` describes it.

States are [rows, hidden] in float32 here. A block takes them as one sequence, [1, rows, hidden], and only our attention
knows which rows belong together.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_data.sites import KV_SITES, Component
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.attention.interface import (
    NAME,
    AttentionContext,
    KeysStored,
    LayerLayout,
    RowChunk,
    Scoring,
)
from steerline_server.engines.torch.kernels.block import WholeBlock, can_run_whole
from steerline_server.engines.torch.kernels.library import Kernels, find_kernels
from steerline_server.engines.torch.kernels.modules import Linear
from steerline_server.engines.torch.kernels.softmax import CompiledSoftmax, Softmax
from steerline_server.engines.torch.kernels.swap import Swapper
from steerline_server.engines.torch.models.architectures import CannotShare, Family, decoder_blocks, kv_shape
from steerline_server.engines.torch.models.float32_stream import cast_inputs_of_parts, in_dtype
from steerline_server.engines.torch.models.sites import ModelSites, StatesCallback
from steerline_server.engines.torch.readouts.head import all_float32_logits, float32_logits, is_plain_linear
from steerline_server.engines.torch.shared.attention_choice import choose_attention
from steerline_server.engines.torch.shared.attention_reads import AttentionRead
from steerline_server.engines.torch.site_hooks import SiteHook

_QUANTISED_HEAD_ROWS = 128  # how many rows' logits over the whole vocabulary are held at once


class BlockOutput(NamedTuple):
    states: torch.Tensor  # [attending rows, hidden]
    kv_buffer: torch.Tensor  # the keys and values of all the layer's rows, as in AttentionContext.buffer


class _RotaryTables(NamedTuple):
    """The rotary embedding at every position so far, in the two forms that blocks take."""

    # For a block with the model's own attention module: the cosines and the sines, each [1, positions, dim].
    cos_and_sin: tuple[torch.Tensor, ...]
    # For a fused block, the same as one float32 tensor, [positions, 2, dim]. None if no block is fused.
    angles: torch.Tensor | None


class Decoder:
    """Runs a model's parts one at a time. It changes the model, whose own forward pass no longer works afterwards.

    So if the model turns out not to fit this path, which raises CannotShare, it must be loaded again for the plain one.
    """

    def __init__(
        self, model: PreTrainedModel, family: Family, sites: ModelSites, windows: Sequence[int | None]
    ) -> None:
        self._family = family
        self._config = model.config.get_text_config()
        self._backbone: PreTrainedModel = model.get_decoder()  # the model without its head, and any vision tower
        self._backbone.set_attn_implementation(NAME)
        self._blocks = list(decoder_blocks(model))

        self.sites = sites
        self.windows = windows  # each layer's sliding window, or None for full attention
        self.layers = len(self._blocks)
        self.hidden: int = self._config.hidden_size
        self.kv_shape = kv_shape(self._config)
        self.dtype = model.dtype
        self.device = model.device

        # Some families have a rotary embedding for each type of layer. In the others, every layer's type is None.
        self._layer_types: list[str | None] = [None] * self.layers
        if family.rotary == "by layer type":
            self._layer_types = list(self._config.layer_types[: self.layers])
        self._rotary_tables: dict[str | None, _RotaryTables] = {}  # by the type of layer
        self._rotary_positions = 0  # how many the tables cover
        # A block is *fused* once `use_kernels` has replaced its attention module with ours, which makes q, k and v in
        # one product and looks the rotary embedding up by itself.
        self._is_fused = [False] * self.layers
        self._whole_blocks: dict[int, WholeBlock] = {}  # by layer: those that can run in one call of the C

        kernels = find_kernels(self.dtype, self.device)
        self._swapper = Swapper(kernels, self.dtype, self.device)
        self.attention, self.kernels_reason = choose_attention(self._config, kernels, self.dtype, self.device)
        self.softmax = CompiledSoftmax(kernels) if kernels else Softmax()
        self.kernels = self._kernel_names(kernels)

        self._after_blocks = self._modules_after_blocks()
        model_head = model.get_output_embeddings()
        self.logit_count: int = model_head.out_features
        self._fast_head = self._swapper.head(model_head)  # which multiplies in the model's dtype
        # The weights of a plain linear head can be widened to float32. Those of a quantised one cannot.
        self._linear_head = model_head if is_plain_linear(model_head) else None

    def use_kernels(self, layer: int) -> None:
        """Swaps the block's modules for faster ones. The originals' weights are freed when nothing else holds them."""
        block = self._blocks[layer]
        if self._family.llama_parts:
            activation = getattr(self._config, "hidden_act", None)
            self._is_fused[layer] = self._swapper.fuse_llama_block(block, activation, self.attention)
        self._swapper.linears(block)
        if self.dtype != torch.float32:
            cast_inputs_of_parts(block, self.dtype)  # the new modules too must round the float32 stream that they get
        self._rotary_positions = 0  # so that the tables are made again, with the `angles` that a fused block takes

    def use_whole_block(self, layer: int) -> bool:
        """After `use_kernels`, lets the block run in one call wherever nothing is hooked or read. Says if it can."""
        block = self._blocks[layer]
        if can_run_whole(block):
            self._whole_blocks[layer] = WholeBlock(block)
        return layer in self._whole_blocks

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Returns the first block's input, [rows, hidden] in float32, for tokens and positions that are [rows]."""
        embedded: torch.Tensor = self._family.embed(self._backbone, tokens[None], positions[None])
        return embedded[0].float()

    def extend_rotary_tables(self, positions: int) -> None:
        """Makes the rotary tables cover at least so many positions. Call it before `block`."""
        if self._family.rotary == "none" or positions <= self._rotary_positions:
            return
        # Doubling spares a growing generation a new table at each step. It stops at the model's stated length, past
        # which some rotary embeddings change their frequencies.
        doubled = min(2 * positions, self._config.max_position_embeddings)
        count = max(positions, doubled)
        for layer_type in set(self._layer_types):
            self._rotary_tables[layer_type] = self._make_rotary_tables(layer_type, count)
        self._rotary_positions = count

    def block(
        self,
        layer: int,
        attending: torch.Tensor,
        kv_only: torch.Tensor,
        layout: LayerLayout,
        pool: torch.Tensor,
        pause: Callable[[], None],
        site_hooks: Mapping[Component, SiteHook],
        attention_reads: Sequence[AttentionRead] = (),
    ) -> BlockOutput:
        """Runs one layer's rows through its block, a chunk at a time.

        attending:   the states of the attending rows, [rows, hidden], which may be overwritten
        kv_only:     the states of the KV-only rows, [rows, hidden]; not read if the layout has none
        pool:        this layer's part of the KV pool, [slots, 2 * kv heads * dim]. For a layer of full attention
                     among sliding ones it is several times as long, to hold the addresses of packed tokens too.
        pause:       is called before each chunk, and may run a more urgent batch through this same decoder
        site_hooks:  steer and read at sites inside the block. Those at `k` and `v` see the KV-only rows and then the
                     attending ones, and the others see only the attending rows.
        """
        # A row attends only to rows with lower numbers. So if the KV-only rows go first, and then the attending rows in
        # order, every key is in the buffer by the time that it is needed.
        buffer = torch.empty(layout.row_count, 2, *self.kv_shape, dtype=self.dtype, device=self.device)
        window = self.windows[layer]
        kv_hooks = {component: hook for component, hook in site_hooks.items() if component in KV_SITES}
        kv_only_done = 0
        for chunk, states in zip(layout.kv_only, _split(kv_only, layout.kv_only), strict=True):
            pause()  # while no hook is attached, or it would steer the other batch
            context = AttentionContext(self.attention, chunk, buffer, pool, window)
            callbacks = {component: partial(hook, start=kv_only_done) for component, hook in kv_hooks.items()}
            with suppress(KeysStored):
                self._run_chunk(layer, states, context, callbacks)
            kv_only_done += chunk.count

        rows_done = 0
        for chunk, states in zip(layout.attending, _split(attending, layout.attending), strict=True):
            pause()
            read_queries = partial(_show_queries, attention_reads, rows_done) if attention_reads else None
            context = AttentionContext(self.attention, chunk, buffer, pool, window, read_queries)
            callbacks = {}
            for component, hook in site_hooks.items():
                start = kv_only_done + rows_done if component in KV_SITES else rows_done
                callbacks[component] = partial(hook, start=start)
            output = self._run_chunk(layer, states, context, callbacks)
            if len(layout.attending) == 1:
                return BlockOutput(output, buffer)  # which saves the copy below
            states.copy_(output)  # `states` is a view of `attending`
            rows_done += chunk.count
        return BlockOutput(attending, buffer)

    def block_on(self, layer: int, states: torch.Tensor, context: AttentionContext) -> torch.Tensor:
        """Runs the context's chunk through the block, on the context's attention. The states are [rows, hidden]."""
        block = self._blocks[layer]
        # The block hands its `attention_mask` on to our attention function, which finds all that it needs in it.
        if self._family.rotary == "none":
            output: torch.Tensor = block(states[None], attention_mask=context)
        else:
            rotary = self._rotary_for(layer, context.chunk)
            output = block(states[None], attention_mask=context, position_embeddings=rotary)
        return output[0]  # of [1, rows, hidden]

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        """Returns [rows, vocabulary] from the last block's output. The sums are in float32, unless quantised."""
        if self.dtype == torch.float32 or self._linear_head is None:
            return self.sampling_logits(h)  # there is nothing to widen
        states = self._after_blocks(h.float())
        if isinstance(self._fast_head, Linear):
            logits = self._fast_head.panels.product_of_float32(states)
        else:
            logits = all_float32_logits(self._linear_head, states)
        return self._family.logits(self._config, logits)

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Returns `logits(h)[:, tokens]`, without computing the other tokens' logits where that can be avoided."""
        if self._linear_head is None:  # a quantised head gives all of its logits or none
            return in_parts(lambda states: self.logits(states)[:, tokens], _QUANTISED_HEAD_ROWS, h)
        states = self._after_blocks(h.float())
        return self._family.logits(self._config, float32_logits(self._linear_head, states, tokens))

    def sampling_logits(self, h: torch.Tensor) -> torch.Tensor:
        """Returns `logits(h)` from states that are rounded to the model's dtype. Generation cannot afford more."""
        states = self._after_blocks(h.float())
        logits = self._fast_head(states.to(self.dtype))
        return self._family.logits(self._config, logits.float())

    def _kernel_names(self, kernels: Kernels | None) -> tuple[str, ...]:
        """Returns the names of the kernels in use, for the server's `Info`."""
        names = [self._swapper.products_name, self.attention.name]
        if kernels:
            if self._family.llama_parts:
                names.append("norm.c")
            names.append("softmax.c")
        return tuple(names)

    def _modules_after_blocks(self) -> torch.nn.Sequential:
        """Returns a float32 copy of what lies between the last block and the head: usually just the final norm."""
        modules = [getattr(self._backbone, name) for name in self._family.after_blocks]
        present = [module for module in modules if module is not None]  # a model's settings may leave one out
        return in_dtype(torch.nn.Sequential(*present), torch.float32)

    def _make_rotary_tables(self, layer_type: str | None, count: int) -> _RotaryTables:
        rotary_embedding = self._backbone.get_submodule("rotary_emb")
        example = torch.zeros(1, dtype=self.dtype, device=self.device)  # from which it takes only the dtype and device
        positions = torch.arange(count, device=self.device)[None]
        if layer_type is None:
            cos, sin = rotary_embedding(example, positions)
        else:
            cos, sin = rotary_embedding(example, positions, layer_type)
        if not any(self._is_fused):
            return _RotaryTables((cos, sin), angles=None)
        if cos.shape[-1] != self.kv_shape.head_dim:
            raise CannotShare("its rotary embedding turns only a part of each head")
        return _RotaryTables((cos, sin), angles=torch.stack([cos[0], sin[0]], 1).float())

    def _run_chunk(
        self, layer: int, states: torch.Tensor, context: AttentionContext, callbacks: Mapping[Component, StatesCallback]
    ) -> torch.Tensor:
        """Does as `block_on`, with these callbacks at their sites. It may overwrite `states`, or raise KeysStored."""
        if callbacks:
            with self.sites.hooks(self._blocks[layer], callbacks):
                return self.block_on(layer, states, context)
        whole_block = self._whole_blocks.get(layer)
        if whole_block is None or context.read_queries:
            return self.block_on(layer, states, context)
        angles = self._rotary_tables[self._layer_types[layer]].angles
        assert angles is not None  # since the block is fused
        whole_block.run(states, context, angles)
        return states

    def _rotary_for(self, layer: int, chunk: RowChunk) -> torch.Tensor | tuple[torch.Tensor, ...] | None:
        """Returns the block's `position_embeddings`: a fused block's whole table, or the chunk's cosines and sines."""
        layer_type = self._layer_types[layer]
        tables = self._rotary_tables[layer_type]
        if self._is_fused[layer]:
            return tables.angles
        if layer_type not in chunk.rotary:  # where the later layers that share the chunk will find them
            chunk.rotary[layer_type] = tuple(table.index_select(1, chunk.position) for table in tables.cos_and_sin)
        return chunk.rotary[layer_type]


def _show_queries(
    reads: Sequence[AttentionRead], start: int, q: torch.Tensor, context: AttentionContext, scoring: Scoring
) -> None:
    for read in reads:
        read.apply(q, start, context, scoring)


def _split(states: torch.Tensor, chunks: list[RowChunk]) -> Sequence[torch.Tensor]:
    """Returns a view of `states` for each chunk."""
    if not chunks:
        return []
    if len(chunks) == 1:
        return [states]
    return torch.split(states, [chunk.count for chunk in chunks])
