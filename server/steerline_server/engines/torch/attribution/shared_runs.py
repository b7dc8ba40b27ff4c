"""Runs of pairs on the shared path.

The tokens before a pair's start are the same in its prompt and its source, and no gradient is wanted there. So they run
once, for their keys and values. Every later token has a row of its own in each text: a row that two prompts shared
would get the sum of their gradients.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import Pause
from steerline_server.engines.torch.attribution.runs import BlockGradients, Differentiated, PairRuns, Probes
from steerline_server.engines.torch.attribution.texts import CallbacksByLayer, Text, TextHooks
from steerline_server.engines.torch.gradients.attention import TextAttention
from steerline_server.engines.torch.gradients.blocks import BlockGraphs, TextBlocks
from steerline_server.engines.torch.gradients.footprint import Footprint, GraphSizes
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.readouts.head import Head
from steerline_server.engines.torch.shared.decoder import Decoder


class SharedRunMaker:
    def __init__(self, decoder: Decoder, model: PreTrainedModel) -> None:
        self.head: Head = decoder
        self._decoder = decoder
        self._modules = list(decoder_blocks(model))
        self._sizes = GraphSizes.of(model.config)

    def footprint(self, texts: Sequence[Text]) -> Footprint:
        return self._sizes.on_shared_path([text.varying for text in texts], self._decoder.layers)

    def row_count(self, texts: Sequence[Text]) -> int:
        return sum(len(text.varying) for text in texts)

    def runs(self, prompts: Sequence[Text], sources: Sequence[Text], keeps_graphs: bool, pause: Pause) -> PairRuns:
        of_beginning = self._earlier_keys_and_values([*prompts, *sources], pause)

        def run_of(texts: Sequence[Text]) -> _SharedRun:
            earlier = [of_beginning[text.beginning] for text in texts]
            return _SharedRun(self._decoder, self._modules, keeps_graphs, pause, texts, earlier)

        runs = PairRuns(run_of(prompts), run_of(sources))
        runs.prompts.work += sum(keys_and_values.shape[1] for keys_and_values in of_beginning.values())
        return runs

    def _earlier_keys_and_values(self, texts: Sequence[Text], pause: Pause) -> dict[Hashable, torch.Tensor]:
        """Returns [layers, its tokens, 2, kv heads, dim] for each of the texts' distinct beginnings."""
        decoder = self._decoder
        text_with = {text.beginning: text for text in texts}
        computed = {}
        for beginning, text in text_with.items():
            shape = (decoder.layers, text.start, 2, *decoder.kv_shape)
            computed[beginning] = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)

        if running := [text for text in text_with.values() if text.start]:
            blocks = TextBlocks(decoder, [range(text.start) for text in running])
            hooks = TextHooks(running, blocks.rows, self._modules, decoder.sites)
            destinations = [computed[text.beginning] for text in running]
            states = blocks.embed([text.tokens for text in running])
            for layer in range(decoder.layers):
                pause()
                attention = TextAttention(blocks.rows.lengths)
                with hooks.attached(layer, {}):
                    if layer < decoder.layers - 1:
                        states = blocks.run(layer, states, attention)
                    else:
                        blocks.run_to_keys(layer, states, attention)
                by_text = attention.keys_and_values.split(blocks.rows.lengths)
                for destination, keys_and_values in zip(destinations, by_text, strict=True):
                    destination[layer] = keys_and_values
        return computed


class _SharedRun:
    """A `TextRun`."""

    def __init__(
        self,
        decoder: Decoder,
        modules: Sequence[torch.nn.Module],
        keeps_graphs: bool,
        pause: Pause,
        texts: Sequence[Text],
        earlier: Sequence[torch.Tensor],
    ) -> None:
        self.work = 0.0
        self._layers = decoder.layers
        self._keeps_graphs = keeps_graphs
        self._pause = pause
        self._earlier = earlier
        self._blocks = TextBlocks(decoder, [text.varying for text in texts])
        self.rows = self._blocks.rows
        self._hooks = TextHooks(texts, self.rows, modules, decoder.sites)
        self.embeddings = self._blocks.embed([text.tokens for text in texts])

    def forward(self, callbacks: CallbacksByLayer) -> torch.Tensor:
        return self._through(range(self._layers), self.embeddings, callbacks)

    def differentiate(
        self, callbacks: CallbacksByLayer, probes: Probes, embeddings: torch.Tensor | None = None
    ) -> Differentiated:
        lowest = probes.layers[0]
        with_graphs = range(lowest, self._layers)
        probed_block = partial(self._block, lambda layer: probes.after(callbacks(layer), layer))
        graphs = BlockGraphs(probed_block, self._keeps_graphs, self._pause)
        states = self._through(range(lowest), self.embeddings if embeddings is None else embeddings, callbacks)
        for layer in with_graphs:
            states = graphs.forward(layer, states)

        def backward(gradient: torch.Tensor) -> Iterator[tuple[int, BlockGradients]]:
            for layer in reversed(with_graphs):
                zeros = probes.zeros.get(layer, {})
                if layer > lowest:
                    gradient, *at_probes = graphs.backward(layer, gradient, list(zeros.values()))
                else:
                    at_probes = graphs.back_to_leaves(layer, gradient, list(zeros.values()))
                self.work += self.rows.count / self._layers
                if zeros:
                    yield layer, dict(zip(zeros, at_probes, strict=True))

        return Differentiated(states, backward)

    def _through(self, layers: range, states: torch.Tensor, callbacks: CallbacksByLayer) -> torch.Tensor:
        states = states.clone()  # a block may change its input
        for layer in layers:
            self._pause()
            states = self._block(callbacks, layer, states)
        return states

    def _block(self, callbacks: CallbacksByLayer, layer: int, states: torch.Tensor) -> torch.Tensor:
        self.work += self.rows.count / self._layers
        attention = TextAttention(self.rows.lengths, [of_text[layer] for of_text in self._earlier])
        with self._hooks.attached(layer, callbacks(layer)):
            return self._blocks.run(layer, states, attention)
