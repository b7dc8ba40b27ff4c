"""ScoreEdges and Faithfulness: which edges carry a prompt's answer to its source's, and how far some of them do."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_data.specs import CircuitSpec, EdgeScoresSpec, FaithfulnessSpec
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.pairs import check_can_differentiate, check_pairs, run_pairs
from steerline_server.calls.prompts import CheckedPrompt, key_columns
from steerline_server.calls.score import Scores, low_mass_warning
from steerline_server.engines.edge_graph import EdgeGraph
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.attribution import (
    CircuitMeasures,
    Circuits,
    EdgeScores,
    Pair,
    PairReadout,
    RunCircuits,
    ScoreEdges,
)
from steerline_server.scheduling.chunks import Usage


async def score_edges(
    backend: Backend, spec: EdgeScoresSpec, request: Request, usage: Usage
) -> AsyncGenerator[NextRows]:
    backend.model.require("edges")
    graph = EdgeGraph(backend.model)
    make_readout = partial(ScoreEdges, edge_count=graph.edge_count, integrated=spec.method == "integrated")
    prompts, readouts = await asyncio.to_thread(_checked, backend, spec, request, make_readout)
    totals = np.zeros(graph.edge_count)
    async with aclosing(run_pairs(backend, prompts, readouts, usage)) as outputs:
        async for place, output in outputs:
            of_pair = output.of(EdgeScores)
            # Each pair is turned to face one way, or pairs whose answers are swapped would cancel.
            totals += np.sign(of_pair.source - of_pair.prompt) * of_pair.scores
            yield NextRows(None, prompts_done=place)
    for table in _edge_tables(graph, totals / len(prompts), len(prompts)):
        yield NextRows(table, prompts_done=len(prompts) - 1)
    yield NextRows(None, prompts_done=len(prompts))


async def faithfulness(
    backend: Backend, spec: FaithfulnessSpec, request: Request, usage: Usage
) -> AsyncGenerator[NextRows]:
    backend.model.require("edges")
    edges = await asyncio.to_thread(EdgeGraph(backend.model).numbers, spec.edges)
    make_readout = partial(RunCircuits, circuits=Circuits(edges, spec.sizes))
    prompts, readouts = await asyncio.to_thread(_checked, backend, spec, request, make_readout)
    count = len(spec.sizes)
    warned = False
    async with aclosing(run_pairs(backend, prompts, readouts, usage)) as outputs:
        async for place, output in outputs:
            measures = output.of(CircuitMeasures)
            own_run = Output((measures.own_scores,))
            scores = Scores.of(prompts[place], own_run)
            if not warned and (warning := low_mass_warning(backend, prompts[place], own_run, scores)):
                warned = True
                yield NextRows(None, place, warning)
            columns = {
                **key_columns([prompts[place]], count),
                "edges": list(spec.sizes),
                "measure": [_measure_of(readouts[place].pair)] * count,
                "prompt": [measures.prompt] * count,
                "source": [measures.source] * count,
                "circuit": measures.circuits.tolist(),
            }
            yield NextRows(pa.table(columns, schemas.FAITHFULNESS), prompts_done=place + 1)


def _checked(
    backend: Backend, spec: CircuitSpec, request: Request, make_readout: Callable[[Pair], PairReadout]
) -> tuple[list[CheckedPrompt], list[PairReadout]]:
    prompts = []
    readouts: list[PairReadout] = []
    for given, pair in zip(request.prompts, check_pairs(backend, spec, request), strict=True):
        request.check_cancelled()
        # Choices that are numbers have those as their values, which count here only if they were given as such.
        values = pair.prompt.values if spec.values or given.values else None
        with error_context(str(pair.prompt)):
            pair.check_side_by_side("a circuit")
            if pair.prompt.case:
                raise SteerlineError("a circuit has no edges for steers; leave its steers out")
            readout = make_readout(pair.for_gradients(pair.shared_start(backend.model), values))
            _check_measure(readout.pair, readouts)
            check_can_differentiate(backend, readout)
        prompts.append(pair.prompt)
        readouts.append(readout)
    return prompts, readouts


def _measure_of(pair: Pair) -> str:
    if pair.values is not None:
        return "expected"
    return "logprob" if len(pair.prompt.choices) == 1 else "first choice's log-odds"


def _check_measure(pair: Pair, earlier: Sequence[PairReadout]) -> None:
    if pair.values is not None and len(pair.values) == 1:
        raise SteerlineError("the expected value of a lone choice never changes; give more choices, or no values")
    if earlier and _measure_of(pair) != _measure_of(earlier[0].pair):
        raise SteerlineError(
            f"its measure is {_measure_of(pair)!r} and the first pair's {_measure_of(earlier[0].pair)!r}; give values "
            "to all or to none, and several choices to all or to none"
        )


def _edge_tables(graph: EdgeGraph, scores: NDArray[np.float64], pairs: int) -> Iterator[pa.Table]:
    """Yields the edges into each group of inputs."""
    writers = pa.array(graph.writers)
    for group in graph.groups:
        target, writer = np.indices((len(group.targets), group.writer_count)).reshape(2, -1)  # each [edges]
        columns = {
            "source": writers.take(writer),
            "target": pa.array(group.targets).take(target),
            "input": pa.repeat(pa.scalar(group.input_name, pa.string()), len(target)),
            "score": scores[group.edges],
            "pairs": pa.repeat(pairs, len(target)),
        }
        yield pa.table(columns, schemas.EDGE_SCORES)
