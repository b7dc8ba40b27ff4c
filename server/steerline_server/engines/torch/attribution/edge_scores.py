"""Computes `ScoreEdges`, which is known as edge attribution patching.

An edge's score is the change in what its writer adds to the stream, from the prompt to the source, dotted with the
gradient at its target's input. That input is the stream before the target's norm, as if each target had its own copy.

The changes are held as [writers, rows, hidden], and one layer's gradients as [targets, rows, hidden]. Their product
sums over rows and columns at once, so nothing is ever held for each edge and token.
"""

import torch

from steerline_data.sites import QKV
from steerline_server.engines.edge_graph import EdgeGraph, InputGroup
from steerline_server.engines.readouts.attribution import INTEGRATION_STEPS, EdgeScores
from steerline_server.engines.torch.attribution.open_block import OpenBlocks
from steerline_server.engines.torch.attribution.pair_pass import KeptStates, PairPass
from steerline_server.engines.torch.attribution.runs import BlockGradients, Probes
from steerline_server.engines.torch.attribution.texts import Hookable
from steerline_server.engines.torch.models.sites import ModelSites


class EdgeScorer:
    """Scores the edges of one pass's pairs. Prompts and sources are equally long, so their rows lie alike."""

    def __init__(self, pairs: PairPass, graph: EdgeGraph, blocks: OpenBlocks, sites: ModelSites) -> None:
        self._pairs = pairs
        self._graph = graph
        self._blocks = blocks
        self._layers = range(len(graph.layers))
        rows = pairs.prompts.run.rows
        hidden = sites.widths["resid_pre"]
        widths: dict[Hookable, int] = {component: sites.widths[component] for component in QKV}
        self._probes = Probes({layer: {**widths, "mlp_in": hidden} for layer in self._layers}, rows)
        self._mlp_stream: Hookable = "resid_mid" if graph.mlp_reads_attention else "resid_pre"
        self._rows_by_pair = [pairs.prompts.rows_of(pair) for pair in range(len(pairs.prompts.texts))]
        self._changes = torch.empty(len(graph.writers), rows.count, hidden, device=rows.device)
        self._scores = torch.zeros(len(self._rows_by_pair), graph.edge_count, device=rows.device)

    def results(self, integrated: bool) -> list[EdgeScores]:
        pairs = self._pairs
        of_prompts = KeptStates(self._layers, ["heads", "mlp_out"])
        of_sources = KeptStates(self._layers, ["heads", "mlp_out"])
        prompt_measures = pairs.prompts.measure.of(pairs.prompts.run.forward(of_prompts))
        source_measures = pairs.sources.measure.of(pairs.sources.run.forward(of_sources))
        self._fill_changes(of_prompts, of_sources)
        if integrated:
            for embeddings in pairs.embeddings_on_the_way():
                self._add_scores_at(embeddings, weight=1 / INTEGRATION_STEPS)
        else:
            self._add_scores_at(pairs.prompts.run.embeddings, weight=1)
        by_pair = zip(prompt_measures.tolist(), source_measures.tolist(), self._scores.cpu().numpy(), strict=True)
        return [EdgeScores(prompt, source, scores) for prompt, source, scores in by_pair]

    def _fill_changes(self, of_prompts: KeptStates, of_sources: KeptStates) -> None:
        """It uses the kept states up."""
        self._changes[0] = self._pairs.sources.run.embeddings - self._pairs.prompts.run.embeddings
        for layer in self._layers:
            self._pairs.pause()
            own = of_prompts.at.pop(layer)
            other = of_sources.at.pop(layer)
            self._changes[self._graph.heads_of(layer)] = self._blocks[layer].written_change(
                own["heads"], other["heads"]
            )
            self._changes[self._graph.mlp_of(layer)] = other["mlp_out"] - own["mlp_out"]

    def _add_scores_at(self, embeddings: torch.Tensor, weight: float) -> None:
        """Adds the scores by the gradients in the run from these embeddings."""
        prompts = self._pairs.prompts
        streams = KeptStates(self._layers, ["resid_pre", self._mlp_stream])
        run = prompts.run.differentiate(streams, self._probes, embeddings)
        seed = prompts.measure.with_gradient(run.final)
        factors = (weight * seed.units).tolist()
        self._add_group(self._graph.logits, seed.by_final[None], factors)
        for layer, gradients in run.backward(seed.by_final):
            self._add_layer(layer, gradients, streams.at[layer], factors)

    def _add_layer(
        self, layer: int, gradients: BlockGradients, streams: dict[Hookable, torch.Tensor], factors: list[float]
    ) -> None:
        block = self._blocks[layer]
        groups = self._graph.layers[layer]
        for component in QKV:
            weights = block.reading_weights(component)  # [heads, hidden, head width]
            by_head = gradients[component].float().unflatten(1, (len(weights), -1)).transpose(0, 1)
            after_the_norm = torch.bmm(by_head, weights.mT)  # [heads, rows, hidden]
            at_inputs = _back_through(block.attention_norm, streams["resid_pre"], after_the_norm)
            self._add_group(groups[component], at_inputs, factors)
        at_the_input = _back_through(block.mlp_norm, streams[self._mlp_stream], gradients["mlp_in"].float()[None])
        self._add_group(groups["mlp"], at_the_input, factors)

    def _add_group(self, group: InputGroup, gradients: torch.Tensor, factors: list[float]) -> None:
        """Takes the gradients at the group's inputs, [targets, rows, hidden], and a factor for each pair."""
        for pair, rows in enumerate(self._rows_by_pair):
            at_targets = gradients[:, rows].flatten(1)  # [targets, the pair's rows * hidden]
            of_writers = self._changes[: group.writer_count, rows].flatten(1)
            scores = self._scores[pair, group.edges].view(len(group.targets), group.writer_count)
            scores.addmm_(at_targets, of_writers.T, alpha=factors[pair])


def _back_through(norm: torch.nn.Module, stream: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    """Takes each target's gradient by the normed stream, [targets, rows, hidden], and returns that by the stream."""
    with torch.enable_grad():
        copies = stream.expand_as(gradients).contiguous().requires_grad_()
        [by_stream] = torch.autograd.grad(norm(copies), copies, gradients)
    return by_stream
