"""What the workers read out, in this process, where a preemption can be seen. Run once for each model runner."""

from dataclasses import replace

import msgspec
import numpy as np
from offline import engine, params, preemptions, random_ids
from running import BLOCK, MAX_READ

import steerline as sl
from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.vllm.payloads import (
    Instructions,
    PackedCapture,
    PackedMonitor,
    WorkerReport,
    floats,
    pack_edits,
)
from support.reference import Reference, assert_states_equal, projection

STEERS = [sl.Steer("a", [1], alpha=0.5, scale="relative", when={"vector": "b", "above": 0})]
LENGTH = 2 * BLOCK - 8
COUNT = 32  # of generated tokens
HIDDEN = 64
CAPTURED_LAYER = 2
MONITORED_LAYER = 3


def take_reports(llm):
    [packed] = llm.collective_rpc("take_steerline_reports")
    return msgspec.msgpack.decode(packed, type=list[WorkerReport])


def values_of(reports, ticket, kind):
    return np.concatenate([floats(report.data) for report in reports if (report.ticket, report.kind) == (ticket, kind)])


def test_each_position_is_read_once_and_rightly_though_preemption_computes_it_again(tiny_model, vectors):
    model = ModelInfo("tiny", "", "llama", 4, 64, 384, 1024, "float32", "vllm", "eager", "cpu", {"resid_post": 64})
    resolver = VectorResolver(model, [vectors])
    reference = Reference(tiny_model())
    monitored = resolver.probe("b", Site(MONITORED_LAYER))
    instructions = Instructions(
        context=LENGTH,
        edits=pack_edits(make_case(STEERS, resolver, 4), HIDDEN),
        capture=PackedCapture([CAPTURED_LAYER], list(range(LENGTH)), pooled=False, directions=None),
        monitors=[PackedMonitor(MONITORED_LAYER, monitored.tobytes())],
        gated=[0],
    )
    tickets = range(1, 13)
    with engine(tiny_model(), {"_reads": True, "max_read_tokens": MAX_READ}, enable_prefix_caching=False) as llm:
        prompts = [{"prompt_token_ids": random_ids(LENGTH, seed=ticket)} for ticket in tickets]
        outputs = llm.generate(prompts, [params(replace(instructions, ticket=ticket), COUNT) for ticket in tickets])
        assert preemptions(llm) > 0
        reports = take_reports(llm)
        assert not take_reports(llm)
        llm.generate(prompts[0], params(count=1))
        assert llm.collective_rpc(lambda worker: worker.steerline.reads) == [{}]
    assert max(report.count for report in reports) == MAX_READ

    all_gates = []
    for ticket, output in zip(tickets, outputs, strict=True):
        ids = [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]
        states, _ = reference.run(ids, LENGTH, STEERS, vectors)
        captured = values_of(reports, ticket, "states").reshape(-1, HIDDEN)
        assert_states_equal(captured, states[CAPTURED_LAYER, :LENGTH])
        readings = values_of(reports, ticket, "monitors")
        for reading, state in zip(readings, states[MONITORED_LAYER, LENGTH - 1 :], strict=True):
            assert abs(reading - projection(state, vectors["b"][MONITORED_LAYER])) < 1e-4 * np.linalg.norm(state)
        gates = values_of(reports, ticket, "gates").tolist()
        assert gates == [(LENGTH - 1 + index, 0) in reference.acted for index in range(COUNT)]
        all_gates += gates
    assert 0 < np.mean(all_gates) < 1
