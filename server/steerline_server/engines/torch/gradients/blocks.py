"""The shared path's blocks under autograd.

Each block has a graph of its own. So a pass can pause between any two, and can make a block's graph again in place of
keeping it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from steerline_server.engines.base import Pause
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.attention.interface import AttentionContext, KeysStored, RowChunk
from steerline_server.engines.torch.gradients.attention import TextAttention
from steerline_server.engines.torch.gradients.rows import TextRows
from steerline_server.engines.torch.shared.decoder import Decoder


class TextBlocks:
    """Runs a run of positions from each of some texts. States are [rows, hidden]."""

    def __init__(self, decoder: Decoder, runs: Sequence[range]) -> None:
        self._decoder = decoder
        self.rows = TextRows(runs, decoder.device)
        positions = [position for run in runs for position in run]
        self._chunk = RowChunk(len(positions), torch.tensor(positions, device=decoder.device), attends=True)
        decoder.extend_rotary_tables(max(run.stop for run in runs))

    def embed(self, texts: Sequence[Ids]) -> torch.Tensor:
        tokens: list[int] = []
        for text, run in zip(texts, self.rows.runs, strict=True):
            tokens += text[run.start : run.stop]
        return self._decoder.embed(torch.tensor(tokens, device=self._decoder.device), self._chunk.position)

    def run(self, layer: int, states: torch.Tensor, attention: TextAttention) -> torch.Tensor:
        """Returns the block's output. It may change `states` in place."""
        return self._run(layer, states, attention, self._chunk)

    def run_to_keys(self, layer: int, states: torch.Tensor, attention: TextAttention) -> None:
        """Runs the block only until `attention` has its keys and values."""
        with suppress(KeysStored):
            self._run(layer, states, attention, replace(self._chunk, attends=False))

    def _run(self, layer: int, states: torch.Tensor, attention: TextAttention, chunk: RowChunk) -> torch.Tensor:
        unused = states.new_empty(0)  # this attention has neither a KV buffer nor a pool
        context = AttentionContext(attention, chunk, unused, unused, self._decoder.windows[layer])
        return self._decoder.block_on(layer, states, context)


class _Graph(NamedTuple):
    input: torch.Tensor
    output: torch.Tensor  # with its graph, if that was kept


class BlockGraphs:
    """Takes states forwards through blocks, and then a gradient back through the same ones. Autograd must be off."""

    def __init__(self, block: Callable[[int, torch.Tensor], torch.Tensor], keeps_graphs: bool, pause: Pause) -> None:
        """`block` takes a layer and its input, and gives its output."""
        self._block = block
        self._keeps_graphs = keeps_graphs
        self._pause = pause
        self._graphs: dict[int, _Graph] = {}

    def forward(self, layer: int, states: torch.Tensor) -> torch.Tensor:
        self._graphs[layer] = self._run(layer, states, self._keeps_graphs)
        return self._graphs[layer].output.detach()

    def backward(self, layer: int, gradient: torch.Tensor, leaves: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """Takes the gradient by the block's output. Returns that by its input, and then by each of the `leaves`."""
        graph = self._take_graph(layer)
        return list(torch.autograd.grad(graph.output, [graph.input, *leaves], gradient))

    def back_to_leaves(self, layer: int, gradient: torch.Tensor, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Does as `backward`, but for the gradient by the input. That spares all of the block below its leaves."""
        return list(torch.autograd.grad(self._take_graph(layer).output, leaves, gradient))

    def _take_graph(self, layer: int) -> _Graph:
        graph = self._graphs.pop(layer)
        if not self._keeps_graphs:
            graph = self._run(layer, graph.input, with_graph=True)
        self._pause()
        return graph

    def _run(self, layer: int, states: torch.Tensor, with_graph: bool) -> _Graph:
        self._pause()
        with torch.set_grad_enabled(with_graph):
            block_input = states.detach().requires_grad_(with_graph)
            output = self._block(layer, block_input.clone())  # which it may change in place
        return _Graph(block_input, output)
