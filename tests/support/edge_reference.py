"""The reference for circuits: the graph written out, with one run of a block for each input of each of its nodes."""

from contextlib import ExitStack
from functools import partial

import torch

from support.attribution_reference import MIDPOINTS, logprob_of, measure_of, written_by_heads
from support.reference_sites import find_block_modules, hook_inside, on_output


class Graph:
    """One text's graph. A target is a node's name and its input, as in ("a1.h0", "q") or ("m1", None)."""

    def __init__(self, reference, ids, parallel):
        self._reference = reference
        self._ids = torch.tensor([ids])
        self._parallel = parallel
        self._sublayers = find_block_modules(reference.model, reference.layers)
        self._heads = reference.model.config.get_text_config().num_attention_heads
        self._calls = []  # each block's arguments

        def keep(block, args, named):
            self._calls.append((args, named))

        with ExitStack() as hooks, torch.no_grad():
            for block in reference.layers:
                hooks.enter_context(block.register_forward_pre_hook(keep, with_kwargs=True))
            reference.model(self._ids, use_cache=False)
        self.embeddings = self._calls[0][0][0][0]

    def run(self, embeddings, input_of):
        """Returns the logits, and what each node wrote. `input_of(target, written so far)` gives each input."""
        written = {"input": embeddings}
        for layer in range(len(self._calls)):
            before = dict(written)
            projected = {site: self._projected(layer, site, before, input_of) for site in "qkv"}
            sites = self._block(layer, embeddings, projected)
            projection = self._sublayers[layer].attention.last_projection
            by_head, bias = written_by_heads(projection, sites["heads"], sites["attn_out"], self._heads)
            written |= {f"a{layer}.h{head}": part + bias / self._heads for head, part in enumerate(by_head)}
            mlp_input = input_of((f"m{layer}", None), before if self._parallel else dict(written))
            written[f"m{layer}"] = self._block(layer, mlp_input, {"attn_out": torch.zeros_like(bias)})["mlp_out"]
        final = input_of(("logits", None), written)
        with on_output(self._reference.layers[-1], lambda _: final[None]):
            return self._reference.model(self._ids, use_cache=False).logits[0], written

    def _projected(self, layer, site, written, input_of):
        """Returns q, k or v, of which each head is made from an input of its own."""
        widths = {name: len(part.columns) for name, part in self._sublayers[layer].qkv.items()}
        count = widths[site] * self._heads // widths["q"]
        letters = "h" if count == self._heads else "kv"
        parts = []
        for head in range(count):
            own_input = input_of((f"a{layer}.{letters}{head}", site), written)
            parts.append(self._block(layer, own_input, {})[site].chunk(count, 1)[head])
        return torch.cat(parts, 1)

    def _block(self, layer, stream, replaced):
        """Runs one block on the stream, with some sites' states replaced. Returns every site's."""
        sites = {}

        def edit(site, tensor):
            sites[site] = replaced.get(site, tensor).reshape(len(stream), -1)
            return sites[site].view(tensor.shape)

        block = self._reference.layers[layer]
        (_, *args), named = self._calls[layer]
        multiplier = getattr(self._reference.model.config, "residual_multiplier", 1)
        with ExitStack() as hooks:
            hook_inside(hooks, block, self._sublayers[layer], multiplier, edit)
            block(stream[None], *args, **named)
        return sites


def _whole_stream(target, written):
    return sum(written.values())


class PairGraphs:
    """A prompt and its source, each followed by each choice. Edges are tuples (source, target, input)."""

    def __init__(self, reference, prompt, source, choices, parallel, values=None):
        self._length = len(prompt)
        self._choices = choices
        self._values = values
        self._endings = list(dict.fromkeys(tuple(choice[:-1]) for choice in choices))
        self._graphs = {ending: Graph(reference, [*prompt, *ending], parallel) for ending in self._endings}
        sources = {ending: Graph(reference, [*source, *ending], parallel) for ending in self._endings}
        self._source_embeddings = {ending: graph.embeddings for ending, graph in sources.items()}
        with torch.no_grad():
            own = {ending: graph.run(graph.embeddings, _whole_stream) for ending, graph in self._graphs.items()}
            other = {ending: graph.run(graph.embeddings, _whole_stream) for ending, graph in sources.items()}
        self._own_written = {ending: written for ending, (_, written) in own.items()}
        self._source_written = {ending: written for ending, (_, written) in other.items()}
        self.prompt_measure = self._measure(own).item()
        self.source_measure = self._measure(other).item()

    def scores(self, integrated):
        """Returns each edge's score, with the sign that makes a move towards the source positive."""
        shares = MIDPOINTS if integrated else [0.0]
        sign = 1 if self.source_measure > self.prompt_measure else -1
        scores = {}
        for share in shares:
            for ending, target, writers, gradient in self._gradients_at_inputs(share):
                for writer in writers:
                    change = self._source_written[ending][writer] - self._own_written[ending][writer]
                    score = sign * (change * gradient).sum().item() / len(shares)
                    scores[writer, *target] = scores.get((writer, *target), 0) + score
        return scores

    @torch.no_grad()
    def measure_with(self, edges):
        """Returns the measure where these edges carry the run from the source's tokens, and the others the prompt's."""

        def input_of(ending, target, written):
            own = self._own_written[ending]
            return sum(written[writer] if (writer, *target) in edges else own[writer] for writer in written)

        runs = {}
        for ending, graph in self._graphs.items():
            runs[ending] = graph.run(self._source_embeddings[ending], partial(input_of, ending))
        return self._measure(runs).item()

    def _gradients_at_inputs(self, share):
        """Returns (ending, target, the names of its writers, the measure's gradient there) for every input."""
        inputs = []
        probes = []

        def input_of(ending, target, written):
            inputs.append((ending, target, list(written)))
            probes.append(torch.zeros_like(written["input"], requires_grad=True))
            return sum(written.values()) + probes[-1]

        runs = {}
        for ending, graph in self._graphs.items():
            embeddings = torch.lerp(graph.embeddings, self._source_embeddings[ending], share)
            runs[ending] = graph.run(embeddings, partial(input_of, ending))
        gradients = torch.autograd.grad(self._measure(runs), probes)
        return [(*described, gradient) for described, gradient in zip(inputs, gradients, strict=True)]

    def _measure(self, runs):
        logprobs = [logprob_of(runs[tuple(choice[:-1])][0], self._length, choice) for choice in self._choices]
        return measure_of(torch.stack(logprobs), self._values)
