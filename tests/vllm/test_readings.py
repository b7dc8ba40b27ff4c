"""What the workers read out, in this process, where a preemption can be seen. Run once for each model runner."""

import msgspec
import numpy as np
from offline import engine, params, preemptions, random_ids
from running import BLOCK, MAX_READ

import steerline as sl
from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.vllm.payloads import Capture, Job, Part, floats, pack_edits
from support.reference import Reference, assert_states_equal, projection

STEERS = [sl.Steer("a", [1], alpha=0.5, scale="relative", when={"vector": "b", "above": 0})]
LENGTH, COUNT = 2 * BLOCK - 8, 32


def test_each_position_is_read_once_and_rightly_though_preemption_computes_it_again(tiny_model, vectors):
    model = ModelInfo("tiny", "", "llama", 4, 64, 384, 1024, "float32", "vllm", "eager", "cpu", {"resid_post": 64})
    resolver, reference = VectorResolver(model, [vectors]), Reference(tiny_model())
    reads = {"capture": Capture([2], list(range(LENGTH)), False, None), "gated": [0]}
    reads["probes"] = [(3, resolver.direction("b", Site(3))[0].unit.tobytes())]
    jobs = [Job(LENGTH, pack_edits(make_case(STEERS, resolver, 4), 64), n, **reads) for n in range(1, 13)]
    with engine(tiny_model(), {"_reads": True, "max_read_tokens": MAX_READ}, enable_prefix_caching=False) as llm:
        prompts = [{"prompt_token_ids": random_ids(LENGTH, job.ticket)} for job in jobs]
        outputs = llm.generate(prompts, [params(job, COUNT) for job in jobs])
        assert preemptions(llm) > 0
        parts, left = (
            msgspec.msgpack.decode(*llm.collective_rpc("take_steerline_parts"), type=list[Part]) for _ in "12"
        )
        llm.generate(prompts[0], params(count=1))
        assert llm.collective_rpc(lambda worker: worker.steerline.requests) == [{}]
    assert not left
    assert max(part.count for part in parts) == MAX_READ

    gates = []
    for job, output in zip(jobs, outputs, strict=True):
        read = {
            kind: np.concatenate(
                [floats(part.data) for part in parts if (part.ticket, part.kind) == (job.ticket, kind)]
            )
            for kind in ("states", "probes", "gates")
        }
        states = reference.run([*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]], LENGTH, STEERS, vectors)[
            0
        ]
        assert_states_equal(read["states"].reshape(-1, 64), states[2, :LENGTH])
        for reading, h in zip(read["probes"], states[3, LENGTH - 1 :], strict=True):
            assert abs(reading - projection(h, vectors["b"][3])) < 1e-4 * np.linalg.norm(h)
        assert read["gates"].tolist() == [(LENGTH - 1 + index, 0) in reference.acted for index in range(COUNT)]
        gates += read["gates"].tolist()
    assert 0 < np.mean(gates) < 1
