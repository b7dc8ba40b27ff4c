"""The differentiable pass on the shared path.

Only a text's `varying` tokens, in the layers above its lowest, depend on the vectors. The rest is its *fixed part*,
which is computed once. With vectors at layer 1 from token c on, and a reply that ends with e:

    token      a    b    c    d    e
    layer 3    kv   kv   █    █            kv   keys and values, kept in the fixed part
    layer 2    kv   kv   █    █            in   the state that leaves the layer, kept in the fixed part
    layer 1    .    .    in   in           █    run forwards and backwards at every pass
    layer 0    .    .    .    .            .    computed once, and dropped

Each block has a graph of its own. So the pass can pause between any two, and can make a block's graph again in place
of keeping it.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import Pause
from steerline_server.engines.readouts.reply_likelihood import SteeredText
from steerline_server.engines.torch.attention.interface import AttentionContext, RowChunk
from steerline_server.engines.torch.gradients.attention import SCORES_AT_ONCE, TextAttention
from steerline_server.engines.torch.gradients.footprint import CACHE_BYTES, FLOAT_BYTES, Footprint, GraphSizes
from steerline_server.engines.torch.gradients.passes import PassResults, score_replies, typical_norm
from steerline_server.engines.torch.models.architectures import attention_heads
from steerline_server.engines.torch.shared.decoder import Decoder


class _FixedPart(NamedTuple):
    states: torch.Tensor  # [varying tokens, hidden]: as they leave the lowest layer, before any addition
    # [the layers above, the tokens before the varying ones, 2, kv heads, dim]
    keys_and_values: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + self.keys_and_values.nbytes


class _BlockGraph(NamedTuple):
    input: torch.Tensor  # [rows, hidden]
    output: torch.Tensor  # with its graph, if that was kept


class _Rows:
    """A run of positions from each text, laid end to end."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self._runs = runs
        self._device = device
        self.lengths = [len(run) for run in runs]
        self._first_rows = [0, *accumulate(self.lengths)]
        positions = torch.tensor([position for run in runs for position in run], device=device)
        self.chunk = RowChunk(len(positions), positions, attends=True)

    def at(self, positions_by_text: Sequence[Sequence[int]]) -> torch.Tensor:
        """Returns the rows that hold these positions of each text, in turn."""
        rows = []
        for number, positions in enumerate(positions_by_text):
            offset = self._first_rows[number] - self._runs[number].start
            rows += [offset + position for position in positions]
        return torch.tensor(rows, dtype=torch.long, device=self._device)


class SharedGradients:
    def __init__(self, decoder: Decoder, model: PreTrainedModel) -> None:
        self._decoder = decoder
        self._sizes = GraphSizes.of(model.config)
        self._heads = attention_heads(model.config.get_text_config())
        self._fixed_parts: WeakKeyDictionary[SteeredText, _FixedPart] = WeakKeyDictionary()

    def footprint(self, texts: Sequence[SteeredText]) -> Footprint:
        decoder = self._decoder
        blocks = decoder.layers - 1 - texts[0].layers[0]
        state_bytes = decoder.hidden * FLOAT_BYTES
        kv_bytes = 2 * math.prod(decoder.kv_shape) * FLOAT_BYTES  # of one token in one layer
        fixed = 0
        block = 0
        for text in texts:
            varying = len(text.varying)
            earlier = text.varying.start
            fixed += varying * (2 * blocks + 4) * state_bytes  # each block's input and output, and a few copies
            # The earlier tokens pass through each block once, without a graph, which takes about half as much.
            fixed += earlier * (blocks * kv_bytes + self._sizes.row // 2)
            scores = min(varying * (earlier + varying), SCORES_AT_ONCE // self._heads)
            block += varying * self._sizes.row + earlier * kv_bytes + scores * self._sizes.score
        return Footprint(fixed, block, blocks)

    def run(
        self, texts: Sequence[SteeredText], vectors: torch.Tensor, with_gradients: bool, pause: Pause
    ) -> PassResults:
        decoder = self._decoder
        decoder.extend_rotary_tables(max(text.varying.stop for text in texts))
        layers = texts[0].layers
        above = range(layers[0] + 1, decoder.layers)
        parts, work = self._fixed_parts_of(texts, pause)
        rows = _Rows([text.varying for text in texts], decoder.device)
        steered = rows.at([text.steered for text in texts])
        steered_counts = [len(text.steered) for text in texts]
        predicting = rows.at([text.predicting for text in texts])
        keeps_graphs = with_gradients and not self.footprint(texts).needs_recomputation

        def block(layer: int, states: torch.Tensor, with_graph: bool) -> _BlockGraph:
            pause()
            attention = TextAttention(rows.lengths, [part.keys_and_values[layer - above.start] for part in parts])
            with torch.set_grad_enabled(with_graph):
                block_input = states.detach().requires_grad_(with_graph)
                output = self._block(layer, block_input.clone(), rows, attention)  # which it may change in place
            return _BlockGraph(block_input, output)

        # Forwards. `states` is [rows, hidden], as it leaves each layer.
        states = torch.cat([part.states for part in parts])
        graphs: dict[int, _BlockGraph] = {}
        norms = []
        for layer in range(layers[0], decoder.layers):
            if layer in above:
                graph = block(layer, states, keeps_graphs)
                states = graph.output.detach()
                if with_gradients:
                    graphs[layer] = graph
            if layer in layers:
                steered_states = states[steered]
                norms.append(torch.stack(list(map(typical_norm, texts, steered_states.split(steered_counts)))))
                states = states.index_copy(0, steered, steered_states + vectors[layers.index(layer)])
        scores = score_replies(decoder, texts, states[predicting], with_gradients, pause)
        one_way = rows.chunk.count * len(above) / decoder.layers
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
                graph = graphs.pop(layer)
                if not keeps_graphs:
                    graph = block(layer, graph.input, with_graph=True)
                pause()
                [gradient] = torch.autograd.grad(graph.output, graph.input, gradient)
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
        rows = _Rows([range(text.varying.stop) for text in texts], decoder.device)
        tokens = [token for text in texts for token in text.tokens[: text.varying.stop]]
        states = decoder.embed(torch.tensor(tokens, device=decoder.device), rows.chunk.position)
        for layer in range(lowest + 1):
            pause()
            states = self._block(layer, states, rows, TextAttention(rows.lengths))
        parts = []
        for text, of_text in zip(texts, states.split(rows.lengths), strict=True):
            room = states.new_empty(len(above), text.varying.start, 2, *decoder.kv_shape, dtype=decoder.dtype)
            parts.append(_FixedPart(of_text[text.varying.start :].clone(), room))

        # The tokens before the varying ones go on, for their keys and values.
        earlier_runs = [range(text.varying.start) for text in texts]
        states = states[rows.at(earlier_runs)]
        if not len(states):
            return parts
        rows = _Rows([run for run in earlier_runs if run], decoder.device)
        for layer in above:
            pause()
            attention = TextAttention(rows.lengths)
            states = self._block(layer, states, rows, attention)
            by_text = attention.keys_and_values.split([len(run) for run in earlier_runs])
            for part, keys_and_values in zip(parts, by_text, strict=True):
                part.keys_and_values[layer - above.start] = keys_and_values
        return parts

    def _block(self, layer: int, states: torch.Tensor, rows: _Rows, attention: TextAttention) -> torch.Tensor:
        unused = states.new_empty(0)  # this attention has neither a KV buffer nor a pool
        context = AttentionContext(attention, rows.chunk, unused, unused, self._decoder.windows[layer])
        return self._decoder.block_on(layer, states, context)
