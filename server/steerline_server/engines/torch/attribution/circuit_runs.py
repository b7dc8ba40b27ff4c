"""Computes `RunCircuits`: runs in which only some edges carry the source's tokens.

Each input gets the prompt's own stream, plus the change in every writer from which the circuit has an edge to it. A
writer's change is what it adds to the stream in this very run, less what it adds in the prompt's. So with no edge the
run is the prompt's, and with all of them it is the source's.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_data.sites import QKV, Component
from steerline_server.engines.edge_graph import EdgeGraph, InputGroup
from steerline_server.engines.readouts.attribution import CircuitMeasures, Circuits
from steerline_server.engines.torch.attribution.open_block import OpenBlock, OpenBlocks
from steerline_server.engines.torch.attribution.pair_pass import KeptStates, PairPass
from steerline_server.engines.torch.attribution.texts import Callbacks, Hookable, no_callbacks
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.models.sites import StatesCallback


def run_circuits(circuits: Circuits, pairs: PairPass, graph: EdgeGraph, blocks: OpenBlocks) -> list[CircuitMeasures]:
    prompts = pairs.prompts
    sources = pairs.sources
    kept: list[Hookable] = ["resid_pre", "heads", "mlp_out"]
    if graph.mlp_reads_attention:
        kept.append("resid_mid")
    own_states = KeptStates(range(len(graph.layers)), kept)
    own_final = prompts.run.forward(own_states)
    source_final = sources.run.forward(no_callbacks)

    changes = own_final.new_empty(len(graph.writers), *own_final.shape)  # each run fills it anew, in order
    changes[0] = sources.run.embeddings - prompts.run.embeddings
    by_circuit = []
    for size in circuits.sizes:
        has_edge = np.zeros(graph.edge_count, bool)
        has_edge[circuits.edges[:size]] = True
        circuit = _Circuit(has_edge, graph, blocks, own_states, changes)
        prompts.run.forward(circuit.callbacks)
        by_circuit.append(prompts.measure.of(circuit.final_states(own_final)))

    prompt_measures = prompts.measure.of(own_final).tolist()
    source_measures = sources.measure.of(source_final).tolist()
    circuit_measures = torch.stack(by_circuit, 1).cpu().numpy()
    own_scores = prompts.measure.choice_logprobs(own_final)
    by_pair = zip(prompt_measures, source_measures, circuit_measures, own_scores, strict=True)
    return [CircuitMeasures(prompt, source, circuits, scores) for prompt, source, circuits, scores in by_pair]


class _Circuit:
    """Hooks a run of the prompts. Each block is given the prompt's stream, and what it adds to that is dropped."""

    def __init__(
        self,
        has_edge: NDArray[np.bool_],
        graph: EdgeGraph,
        blocks: OpenBlocks,
        own_states: KeptStates,
        changes: torch.Tensor,
    ) -> None:
        """`changes` is [writers, rows, hidden], and has the embeddings' already."""
        self._has_edge = has_edge
        self._graph = graph
        self._blocks = blocks
        self._own = own_states.at
        self._changes = changes

    def callbacks(self, layer: int) -> Callbacks:
        block = self._blocks[layer]
        own = self._own[layer]
        groups = self._graph.layers[layer]

        def restore_stream(stream: torch.Tensor) -> None:
            stream.copy_(own["resid_pre"])

        def note_heads(heads: torch.Tensor) -> None:
            self._changes[self._graph.heads_of(layer)] = block.written_change(own["heads"], heads)

        def feed_mlp(normed: torch.Tensor) -> None:
            own_stream = own["resid_mid" if self._graph.mlp_reads_attention else "resid_pre"]
            [carried] = self._carried(self._edges_into(groups["mlp"]))
            normed.copy_(block.mlp_norm(own_stream + carried))

        def note_mlp(output: torch.Tensor) -> None:
            self._changes[self._graph.mlp_of(layer)] = output - own["mlp_out"]

        callbacks: dict[Hookable, StatesCallback] = {
            "resid_pre": restore_stream,
            "heads": note_heads,
            "mlp_in": feed_mlp,
            "mlp_out": note_mlp,
        }
        for component in QKV:
            edges = self._edges_into(groups[component])
            if edges.any():
                callbacks[component] = partial(self._feed_heads, block, component, edges, own["resid_pre"])
        return callbacks

    def final_states(self, own_final: torch.Tensor) -> torch.Tensor:
        """Returns what the logits read, once the blocks have run."""
        return own_final + self._carried(self._edges_into(self._graph.logits))[0]

    def _feed_heads(
        self,
        block: OpenBlock,
        component: Component,
        edges: NDArray[np.bool_],
        own_stream: torch.Tensor,
        states: torch.Tensor,
    ) -> None:
        """Changes the prompt's own q, k or v to what each head that has any `edges` makes of its own input."""
        fed = np.flatnonzero(edges.any(axis=1))
        fed_heads = upload(fed, states.device)
        inputs = own_stream + self._carried(edges[fed])  # [fed heads, rows, hidden]
        normed_change = block.attention_norm(inputs) - block.attention_norm(own_stream)
        change = torch.bmm(normed_change, block.reading_weights(component)[fed_heads])  # [fed heads, rows, head width]
        by_head = states.unflatten(1, (len(edges), -1))
        by_head[:, fed_heads] = (by_head[:, fed_heads] + change.transpose(0, 1)).to(states.dtype)

    def _edges_into(self, group: InputGroup) -> NDArray[np.bool_]:
        """Returns [targets, writers]."""
        return self._has_edge[group.edges].reshape(-1, group.writer_count)

    def _carried(self, edges: NDArray[np.bool_]) -> torch.Tensor:
        """Sums the changes that reach each target. Takes [targets, writers], and returns [targets, rows, hidden]."""
        weights = upload(edges.astype(np.float32), self._changes.device)
        changes = self._changes[: edges.shape[1]]
        return (weights @ changes.flatten(1)).view(len(edges), *changes.shape[1:])
