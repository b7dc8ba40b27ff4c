"""The differentiable pass on the shared path.

Only a text's `varying` tokens, in the layers above its lowest, depend on the vectors. The rest is its *fixed part*,
which is computed once. With vectors at layer 1 from token c on, and a reply that ends with e:

    token      a    b    c    d    e
    layer 3    kv   kv   █    █            kv   keys and values, kept in the fixed part
    layer 2    kv   kv   █    █            in   the state that leaves the layer, kept in the fixed part
    layer 1    .    .    in   in           █    run forwards and backwards at every pass
    layer 0    .    .    .    .            .    computed once, and dropped
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import Pause
from steerline_server.engines.readouts.reply_likelihood import SteeredText
from steerline_server.engines.torch.gradients.attention import TextAttention
from steerline_server.engines.torch.gradients.blocks import BlockGraphs, TextBlocks
from steerline_server.engines.torch.gradients.footprint import CACHE_BYTES, Footprint, GraphSizes
from steerline_server.engines.torch.gradients.passes import PassResults, score_replies, typical_norm
from steerline_server.engines.torch.shared.decoder import Decoder


class _FixedPart(NamedTuple):
    states: torch.Tensor  # [varying tokens, hidden]: as they leave the lowest layer, before any addition
    # [the layers above, the tokens before the varying ones, 2, kv heads, dim]
    keys_and_values: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + self.keys_and_values.nbytes


class SharedGradients:
    def __init__(self, decoder: Decoder, model: PreTrainedModel) -> None:
        self._decoder = decoder
        self._sizes = GraphSizes.of(model.config)
        self._fixed_parts: WeakKeyDictionary[SteeredText, _FixedPart] = WeakKeyDictionary()

    def footprint(self, texts: Sequence[SteeredText]) -> Footprint:
        blocks = self._decoder.layers - 1 - texts[0].layers[0]
        return self._sizes.on_shared_path([text.varying for text in texts], blocks)

    def run(
        self, texts: Sequence[SteeredText], vectors: torch.Tensor, with_gradients: bool, pause: Pause
    ) -> PassResults:
        decoder = self._decoder
        layers = texts[0].layers
        above = range(layers[0] + 1, decoder.layers)
        parts, work = self._fixed_parts_of(texts, pause)
        blocks = TextBlocks(decoder, [text.varying for text in texts])
        rows = blocks.rows
        steered = rows.at([text.steered for text in texts])
        steered_counts = [len(text.steered) for text in texts]
        predicting = rows.at([text.predicting for text in texts])
        keeps_graphs = with_gradients and not self.footprint(texts).needs_recomputation

        def block(layer: int, states: torch.Tensor) -> torch.Tensor:
            earlier = [part.keys_and_values[layer - above.start] for part in parts]
            return blocks.run(layer, states, TextAttention(rows.lengths, earlier))

        # Forwards. `states` is [rows, hidden], as it leaves each layer.
        states = torch.cat([part.states for part in parts])
        graphs = BlockGraphs(block, keeps_graphs, pause)
        norms = []
        for layer in range(layers[0], decoder.layers):
            if layer in above:
                states = graphs.forward(layer, states)
            if layer in layers:
                steered_states = states[steered]
                norms.append(torch.stack(list(map(typical_norm, texts, steered_states.split(steered_counts)))))
                states = states.index_copy(0, steered, steered_states + vectors[layers.index(layer)])
        scores = score_replies(decoder, texts, states[predicting], with_gradients, pause)
        one_way = rows.count * len(above) / decoder.layers
        if not with_gradients:
            return PassResults(scores.logprobs, None, torch.stack(norms, 1), work + one_way)

        # Backwards. `gradient` is by the states that leave each layer, and a vector's is its sum where that is added.
        gradient = torch.zeros_like(states).index_copy(0, predicting, scores.gradient)
        gradients = states.new_empty(len(texts), *vectors.shape)
        for layer in reversed(range(layers[0], decoder.layers)):
            if layer in layers:
                sums = [of_text.sum(0) for of_text in gradient[steered].split(steered_counts)]
                gradients[:, layers.index(layer)] = torch.stack(sums) * scores.unit
            if layer in above:
                [gradient] = graphs.backward(layer, gradient)
        work += one_way * (2 if keeps_graphs else 3)
        return PassResults(scores.logprobs, gradients, torch.stack(norms, 1), work)

    def _fixed_parts_of(self, texts: Sequence[SteeredText], pause: Pause) -> tuple[list[_FixedPart], float]:
        """Returns each text's fixed part, and the work that those took which had not been kept.

        Once the cache is full it takes no more. Each round of training needs a text only once, so putting one out for
        another would lose a part that is yet to be used in this round, or one as good as the new one in the next.
        """
        parts = {text: self._fixed_parts[text] for text in texts if text in self._fixed_parts}
        work = 0.0
        if missing := [text for text in texts if text not in parts]:
            room = CACHE_BYTES - sum(part.nbytes for part in self._fixed_parts.values())
            for text, part in zip(missing, self._compute_fixed_parts(missing, pause), strict=True):
                parts[text] = part
                work += text.varying.start + len(text.varying) * (text.layers[0] + 1) / self._decoder.layers
                if part.nbytes <= room and part.states.isfinite().all():
                    self._fixed_parts[text] = part
                    room -= part.nbytes
        return [parts[text] for text in texts], work

    def _compute_fixed_parts(self, texts: Sequence[SteeredText], pause: Pause) -> list[_FixedPart]:
        decoder = self._decoder
        lowest = texts[0].layers[0]
        above = range(lowest + 1, decoder.layers)

        # All tokens go through the layers up to the lowest.
        blocks = TextBlocks(decoder, [range(text.varying.stop) for text in texts])
        rows = blocks.rows
        states = blocks.embed([text.tokens for text in texts])
        for layer in range(lowest + 1):
            pause()
            states = blocks.run(layer, states, TextAttention(rows.lengths))
        parts = []
        for text, of_text in zip(texts, states.split(rows.lengths), strict=True):
            room = states.new_empty(len(above), text.varying.start, 2, *decoder.kv_shape, dtype=decoder.dtype)
            parts.append(_FixedPart(of_text[text.varying.start :].clone(), room))

        # The tokens before the varying ones go on, for their keys and values.
        earlier_runs = [range(text.varying.start) for text in texts]
        states = states[rows.at(earlier_runs)]
        if not len(states):
            return parts
        blocks = TextBlocks(decoder, [run for run in earlier_runs if run])
        for layer in above:
            pause()
            attention = TextAttention(blocks.rows.lengths)
            states = blocks.run(layer, states, attention)
            by_text = attention.keys_and_values.split([len(run) for run in earlier_runs])
            for part, keys_and_values in zip(parts, by_text, strict=True):
                part.keys_and_values[layer - above.start] = keys_and_values
        return parts
