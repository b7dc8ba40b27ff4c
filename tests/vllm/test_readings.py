"""What the workers read out, in this process, where a preemption can be seen. Run once for each model runner."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from offline import engine, params, preemptions, random_ids
from running import BLOCK, MAX_READ

import steerline as sl
from steerline_data.sites import Site
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.vllm import options
from steerline_server.engines.vllm.packing import CasePacker
from steerline_server.engines.vllm.payloads import (
    PackedCapture,
    PackedMonitor,
    PackedPatch,
    WorkerReport,
    floats,
)
from steerline_server.engines.vllm.plugin import hooks
from support.reference import Reference, assert_states_equal, projection
from support.reference_sites import on_output

STEERS = [sl.Steer("a", [1], alpha=0.5, scale="relative", when={"vector": "b", "above": 0})]
LENGTH = 2 * BLOCK - 8
COUNT = 32  # of generated tokens
HEAD_WIDTH = 32
CAPTURED_LAYER = 2
MONITORED_LAYER = 3
PATCHED_POSITIONS = [2, 3, 45]
PATCH = np.random.default_rng(0).normal(size=(len(PATCHED_POSITIONS), HEAD_WIDTH)).astype(np.float32)


def take_reports(llm):
    [packed] = llm.collective_rpc("take_steerline_reports")
    return msgspec.msgpack.decode(packed, type=list[WorkerReport])


def values_of(reports, ticket, kind):
    return np.concatenate([floats(report.data) for report in reports if (report.ticket, report.kind) == (ticket, kind)])


def instructions_for(config, vectors):
    model = options.model_info(config)
    resolver = VectorResolver(model, [vectors])
    steering = CasePacker(model, options.PluginOptions.of(config)).instructions(make_case(STEERS, resolver, 4), LENGTH)
    monitored = Site(MONITORED_LAYER)
    return replace(
        steering,
        patches=[PackedPatch(Site(0, "heads", (1,)), PATCHED_POSITIONS, PATCH.tobytes())],
        captures={"states": PackedCapture([Site(CAPTURED_LAYER, "heads")], list(range(LENGTH)))},
        monitors=[PackedMonitor(monitored, resolver.probe("b", monitored).tobytes())],
        gated=[0],
    )


def patch(layer, heads):
    if layer == 0:
        heads[PATCHED_POSITIONS, HEAD_WIDTH : 2 * HEAD_WIDTH] = torch.tensor(PATCH)


@pytest.mark.parametrize("graph_tokens", [0, 24, 56], ids=["no graphs", "short steps as in graphs", "all as in graphs"])
def test_each_position_is_read_once_and_rightly_though_preemption_computes_it_again(
    tiny_model, vectors, graph_tokens, monkeypatch
):
    """A CPU has no CUDA graphs, but it can run the code that they would record."""
    monkeypatch.setattr(options, "graph_tokens", lambda config: graph_tokens)
    monkeypatch.setattr(hooks, "_ROWS_AT_ONCE", 15)
    reference = Reference(tiny_model())
    tickets = range(1, 13)
    with engine(tiny_model(), {"_reads": True, "max_read_tokens": MAX_READ}, enable_prefix_caching=False) as llm:
        instructions = instructions_for(llm.llm_engine.vllm_config, vectors)
        prompts = [{"prompt_token_ids": random_ids(LENGTH, seed=ticket)} for ticket in tickets]
        outputs = llm.generate(prompts, [params(replace(instructions, ticket=ticket), COUNT) for ticket in tickets])
        assert preemptions(llm) > 0
        reports = take_reports(llm)
        assert not take_reports(llm)
        llm.generate(prompts[0], params(count=1))
        [readouts] = llm.collective_rpc(lambda worker: worker.steerline.readouts)
        assert (readouts.reads, readouts.patches) == ({}, {})
    assert max(report.count for report in reports) == MAX_READ

    monitored = []

    def keep(stream):
        monitored.append(stream[0].numpy())
        return stream

    all_gates = []
    for ticket, output in zip(tickets, outputs, strict=True):
        ids = [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]
        with on_output(reference.layers[MONITORED_LAYER], keep):
            heads, _ = reference.run(ids, LENGTH, STEERS, vectors, "heads", patch)
        captured = values_of(reports, ticket, "states").reshape(LENGTH, -1)
        assert_states_equal(captured, heads[CAPTURED_LAYER, :LENGTH])
        readings = values_of(reports, ticket, "monitors")
        for reading, state in zip(readings, monitored.pop()[LENGTH - 1 :], strict=True):
            assert abs(reading - projection(state, vectors["b"][MONITORED_LAYER])) < 1e-4 * np.linalg.norm(state)
        gates = values_of(reports, ticket, "gates").tolist()
        assert gates == [(LENGTH - 1 + index, 0) in reference.acted for index in range(COUNT)]
        all_gates += gates
    assert 0 < np.mean(all_gates) < 1
