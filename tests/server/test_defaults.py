"""Defaults that guard against a misleading number, a wrong piece of advice, or a server that cannot go on."""

import asyncio
import multiprocessing
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import steerline as sl
from conformance.scores import TEXTS
from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_server.engines.base import OutOfMemory
from steerline_server.scheduling.chunks import Usage
from support.in_process import InProcess
from support.reference import assert_scores_equal


@pytest.mark.parametrize(
    ("positions", "names_0"),
    [("all", False), ("prompt", False), (":3", False), ("1:,answer", False), ("0,all", True), ("0:3", True)],
)
def test_a_relative_steer_takes_position_0_only_by_name(client, vectors, positions, names_0):
    def first_state(*steers):
        return client.capture(TEXTS[:1], layers=[1], positions="0", steers=steers, vectors=vectors).to_numpy()

    def moves_position_0(scale):
        steer = sl.Steer("a", [1], scale=scale, positions=positions)
        return not np.allclose(first_state(steer), first_state(), atol=1e-4)

    assert moves_position_0("relative") == names_0
    covers_0 = not positions.startswith("1")
    assert moves_position_0("absolute") == covers_0


def test_a_sweep_over_grpc_gives_steered_rows_their_logprobs_and_mass(stub, reference):
    request = pb.SweepRequest(prompts=[{"text": TEXTS[0]}], choices=[" Yes"], vectors=["held"], layers=[2], alphas=[1])
    rows = []
    for reply in stub.Sweep(request):
        if reply.arrow:
            rows += wire.table_from_wire(reply.arrow).to_pylist()
    _, steered_row = rows
    held = {"held": np.ones((4, 64), np.float32)}
    assert steered_row["mass"] is not None
    assert_scores_equal(steered_row, reference.logprobs(TEXTS[0], [" Yes"], [sl.Steer("held", [2])], held))


def test_a_steer_under_which_the_choices_lose_their_mass_is_named(client, reference):
    tokens = [reference.encode(choice, special=False)[0] for choice in "12"]
    towards_digits = reference.model.lm_head.weight[tokens].sum(0) * reference.model.model.norm.weight
    vectors = sl.Vectors({"digits": {3: towards_digits.detach().numpy()}})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        client.sweep(TEXTS[:1], ["1", "2"], vectors, alphas=[1], scale="relative")
        assert not [warning for warning in caught if "digits" in str(warning.message)]
        client.sweep(TEXTS[:1], ["1", "2"], vectors, alphas=[1, -3], scale="relative")
    assert "under 'digits layer=3 alpha=-3.0', the choices hold only" in str(caught[-1].message)


@pytest.mark.parametrize(("op", "sums"), [("add", True), ("project_out", False), ("clamp", False)])
def test_only_additions_are_told_to_add_their_vectors(client, vectors, op, sums):
    with pytest.raises(sl.SteerlineError, match="--limit steers_per_layer") as refusal:
        client.score(TEXTS, ["1", "2"], steers=[sl.Steer("a", [1], op=op)] * 257, vectors=vectors)
    assert ("add their vectors together" in str(refusal.value)) == sums


def test_a_model_that_can_serve_nothing_is_refused_at_the_start(tiny_model, vectors):
    with pytest.raises(sl.SteerlineError, match="not one residual stream"):
        InProcess(tiny_model("gemma3n"), vectors)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return InProcess(tiny_model(), None).engine


@pytest.mark.parametrize(("error", "alive"), [(sl.SteerlineError, True), (OutOfMemory, True), (RuntimeError, False)])
def test_an_engine_that_refuses_is_not_dead(engine, monkeypatch, error, alive):
    def refuse(items, pause):
        raise error

    monkeypatch.setattr(engine, "run", refuse)
    assert engine.is_alive() == alive


def test_bloom_admits_only_the_prompts_whose_attention_fits_in_memory(tiny_model, vectors):
    tokens = InProcess(tiny_model("bloom"), vectors).engine.default_prompt_tokens
    assert tokens >= 2048
    heads = 16
    bytes_per_score = 4 * 4  # four copies in float32
    assert heads * tokens**2 * bytes_per_score <= 2 << 30


def test_a_sweep_on_the_plain_path_is_bulk_work_that_a_small_call_overtakes(tiny_model, vectors):
    served = InProcess(tiny_model("falcon"), vectors)
    cases = [[sl.Steer("a", [0], alpha=alpha, positions="all")] for alpha in range(200)]
    sweep = served.item(range(2, 302), cases, [[5], [6]])
    small = served.item([5], choices=[[5]])
    finished = []

    async def call(scheduler, name, item, delay):
        await asyncio.sleep(delay)
        async for _ in scheduler.run([item], Usage()):
            finished.append(name)

    async def call_both(scheduler):
        await asyncio.gather(call(scheduler, "sweep", sweep, delay=0), call(scheduler, "small", small, delay=0.05))

    served.scheduled(call_both)
    assert finished == ["small", "sweep"]


def page_faults():
    """Returns the fewest page faults that it takes to fill a new tensor of 40 MB."""
    counts = []
    for _ in range(12):  # an aligned block takes some tries to find its own place again
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(40 << 20, dtype=torch.uint8)
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)


def page_faults_after_running_out(folder, vectors):
    """Returns a large tensor's page faults just after an engine has run out of memory, and ten batches later."""
    served = InProcess(folder, vectors)
    with pytest.raises(OutOfMemory):
        served.run([served.item([5, 6], choices=[[5]])], pause=lambda: torch.empty(1 << 50))
    at_once = page_faults()
    for _ in range(10):
        served.run([served.item([5, 6], choices=[[5]])])
    return at_once, page_faults()


def test_freed_memory_is_reused_again_some_batches_after_running_out(tiny_model, vectors):
    """It takes a new process, since the heap and its settings are shared with every test that ran before."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        at_once, later = process.submit(page_faults_after_running_out, tiny_model(), vectors).result()
    assert at_once >= 100  # the allocator maps each tensor anew
    assert later < 50
