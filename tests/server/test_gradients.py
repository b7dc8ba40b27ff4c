"""The differentiable pass against autograd on the model as transformers loads it."""

import asyncio
import gc
import threading
from contextlib import aclosing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.reply_likelihood import Likelihood, ReplyLikelihood, SteeredText
from steerline_server.engines.torch.gradients import attention, footprint, shared
from steerline_server.engines.torch.gradients.support import why_no_gradients
from steerline_server.engines.torch.kernels import modules, onednn
from steerline_server.engines.torch.kernels.panels import LinearWeights
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage
from support import tiny
from support.autograd_reference import logprob_and_gradient
from support.checkpoints import save_adapter
from support.in_process import InProcess
from support.kernels import dtype, kernels  # noqa: F401
from support.peculiarities import IGNORED
from support.quantising import save_quantised
from support.reference import Reference

RANDOM = np.random.default_rng(0)
STEM = tuple(RANDOM.integers(2, 300, 30).tolist())
ROWS = RANDOM.normal(0, 0.3, (tiny.LAYERS, tiny.HIDDEN)).astype(np.float32)
PLAIN = ["falcon", "bloom", "phi3-longrope", "llama4", "gemma4", "lfm2", "minimax", "mamba", "jamba", "qwen3_next"]
COARSE = {"tolerance": 0.1, "logprob_tolerance": 0.1}  # for half precision and quantised weights


def texts_at(layers):
    return [
        SteeredText(STEM, range(18, 30), layers, steered=tuple(range(17, 29))),  # at `reply`, past a sliding window
        SteeredText(STEM[:24], range(18, 22), layers, steered=tuple(range(21))),  # at `all`, with tokens after it
        SteeredText(STEM[:14], range(4, 14), layers, steered=(6, 9)),  # the reply starts before the steer does
        SteeredText(STEM[3:6], range(2, 3), layers, steered=(0,)),
    ]


def items_of(texts, with_gradient=True):
    rows = ROWS[: len(texts[0].layers)]
    return [Item(text.tokens, CaseList([()]), (ReplyLikelihood(text, rows, with_gradient),)) for text in texts]


def likelihoods(served, texts, with_gradient=True, pause=lambda: None):
    return [output.of(Likelihood) for output in served.run(items_of(texts, with_gradient), pause)]


def assert_gradients_equal(served, reference, layers=(0, 2), tolerance=1e-4, logprob_tolerance=1e-3):
    texts = texts_at(layers)
    without_gradients = likelihoods(served, texts, with_gradient=False)
    for text, result, alone in zip(texts, likelihoods(served, texts), without_gradients, strict=True):
        logprob, gradient = logprob_and_gradient(reference, text, ROWS[: len(layers)])
        assert [result.logprob, alone.logprob] == pytest.approx([logprob] * 2, abs=logprob_tolerance)
        errors = np.linalg.norm(result.gradient - gradient, axis=1)
        assert (errors <= tolerance * np.linalg.norm(gradient, axis=1)).all()


@pytest.mark.parametrize("name", [*IGNORED, *PLAIN])
def test_gradients_equal_autograds_in_every_family(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    assert served.info.path == ("plain" if name in PLAIN else "shared")
    assert "gradients" in served.info.readouts
    assert_gradients_equal(served, Reference(tiny_model(name)))


@pytest.mark.parametrize(
    "name", ["llama", "llama-wide-heads", "gemma3", "gpt2", "olmo2", "mixtral", "gpt_oss", "deepseek_v3", "mamba"]
)
def test_a_blocks_graph_takes_no_more_than_its_estimate(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)

    def graph_bytes(rows):
        """Counts the weights too, which a difference takes out. So few rows have next to no attention scores."""
        saved = {}

        def keep(tensor):
            if tensor.shape[-1:] != (tiny.VOCABULARY,):  # the head is no block
                saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            likelihoods(served, [SteeredText(STEM[: rows + 1], range(1, rows + 1), (0,), tuple(range(rows)))])
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    row_bytes = (graph_bytes(12) - graph_bytes(8)) / 4 / (tiny.LAYERS - 1)
    assert 0.2 < row_bytes / footprint.GraphSizes.of(tiny.config(name)).row <= 1


@pytest.mark.parametrize("name", ["llama", "falcon"])
@pytest.mark.parametrize("layers", [(1,), (3,), (0, 1, 2, 3)])
def test_any_layers_may_be_steered(name, layers, tiny_model, vectors):
    assert_gradients_equal(InProcess(tiny_model(name), vectors), Reference(tiny_model(name)), layers)


@pytest.mark.parametrize("products", ["onednn", "torch-linear"])
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_gradients_equal_autograds_on_the_other_products(name, products, tiny_model, vectors, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    if products == "torch-linear":
        monkeypatch.setattr(onednn, "supports", lambda *_: False)
    served = InProcess(tiny_model(name), vectors, device="cpu")
    reference = Reference(tiny_model(name))
    assert served.info.kernels[0] == products
    assert_gradients_equal(served, reference)
    assert_gradients_equal(InProcess(tiny_model(name), vectors, "bfloat16", "cpu"), reference, **COARSE)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma2", "gpt2", "falcon"])
def test_half_precision_has_the_same_gradients_within_its_rounding(name, half, tiny_model, vectors):
    assert_gradients_equal(InProcess(tiny_model(name), vectors, half), Reference(tiny_model(name)), **COARSE)


@pytest.mark.parametrize("layer_count", [1, 2], ids=["plain", "gated"])
def test_a_packed_layer_passes_the_gradient_back_through_its_panels(layer_count, kernels, dtype):  # noqa: F811
    inputs, outputs = 70, 1100  # neither fills its panels, and the outputs are transposed in several runs
    layers = [
        LinearWeights(torch.randn(outputs, inputs).to(dtype) / 8, torch.randn(outputs)) for _ in range(layer_count)
    ]
    x = torch.randn(1, 13, inputs).to(dtype).requires_grad_()
    seed = torch.randn(1, 13, outputs).to(dtype)
    with torch.enable_grad():
        [ours] = torch.autograd.grad(modules.Linear(kernels, *layers)(x), x, seed)
        wide = x.double()
        first, *second = (wide @ weight.double().T + bias for weight, bias in layers)
        [exact] = torch.autograd.grad(torch.nn.functional.silu(first) * second[0] if second else first, wide, seed)
    assert (ours - exact).norm() <= (1e-6 if dtype == torch.float32 else 1e-2) * exact.norm()


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize(("bits", "on_bfloat16_units"), [(8, False), (4, False), (4, True)])
def test_a_model_quantised_with_bitsandbytes_has_its_own_weights_gradients_or_is_refused(
    name, bits, on_bfloat16_units, tiny_model, vectors, tmp_path, monkeypatch
):
    reference = save_quantised(tiny_model(name), tmp_path, bits)
    if on_bfloat16_units and not pytest.importorskip("bitsandbytes.functional").has_avx512bf16():
        pytest.skip("this CPU has no bfloat16 units")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: on_bfloat16_units)
    served = InProcess(tmp_path, vectors)
    if on_bfloat16_units:
        assert "gradients" not in served.info.readouts
        with pytest.raises(sl.SteerlineError, match="bitsandbytes' 4 bits does not support 'gradients'"):
            served.info.require("gradients")
    else:
        assert_gradients_equal(served, reference, **(COARSE if bits == 8 else {}))  # 8 bits also round their input


def test_a_merged_adapter_has_the_gradients_of_the_unmerged_one(tiny_model, vectors, tmp_path):
    adapted = save_adapter(tiny_model(), tmp_path).get_base_model()
    assert_gradients_equal(InProcess(tmp_path, vectors), SimpleNamespace(model=adapted, layers=adapted.model.layers))


def test_another_quantisation_is_refused_by_name(reference):
    assert "quantised with gptq does not support 'gradients'" in why_no_gradients(reference.model, "float32+gptq")


@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "falcon", "gemma4"])
def test_with_no_memory_to_spare_each_block_is_run_again_and_the_gradients_are_the_same(
    name, tiny_model, vectors, monkeypatch
):
    served = InProcess(tiny_model(name), vectors)
    likelihoods(served, texts_at((0, 2)))
    work_with_room = served.work
    monkeypatch.setattr(footprint, "PASS_BYTES", 0)
    monkeypatch.setattr(shared, "CACHE_BYTES", 0)
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 300)
    monkeypatch.setattr("steerline_server.engines.torch.readouts.head._LOGITS_AT_ONCE", 10 * tiny.VOCABULARY)
    assert_gradients_equal(served, Reference(tiny_model(name)))
    if served.info.path == "shared":  # the plain path also pads less
        assert served.work > work_with_room


def test_what_the_vectors_cannot_change_is_computed_once_and_goes_with_its_text(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    text = SteeredText(STEM, range(18, 30), layers=(1,), steered=tuple(range(17, 29)))
    [cold] = likelihoods(served, [text])
    assert served.work == 17 + 12 / 2 + 12  # the earlier tokens, the layers below, and those above in both directions
    [warm] = likelihoods(served, [text])
    assert served.work == 12
    assert np.array_equal(cold.gradient, warm.gradient)

    def fixed_parts():
        return sum(type(thing).__name__ == "_FixedPart" for thing in gc.get_objects())

    kept = fixed_parts()
    del text
    assert fixed_parts() == kept - 1


def test_a_text_that_no_pass_could_hold_is_refused(tiny_model, vectors):
    engine = InProcess(tiny_model(), vectors).engine
    length = 200_000
    engine.check_gradient_fits(texts_at((1,))[0])
    with pytest.raises(OverLimit, match=f"the gradient of its {length} tokens would take"):
        engine.check_gradient_fits(SteeredText((5,) * length, range(1, length), (1,), steered=(0,)))


def test_recomputation_never_takes_more_than_keeping_every_graph():
    sizes = [footprint.Footprint(fixed=1, block=10, blocks=blocks) for blocks in range(3)]
    assert [(size.with_recomputation, size.with_all_graphs) for size in sizes] == [(11, 11), (21, 21), (21, 31)]


@pytest.mark.parametrize("name", ["llama", "falcon"])
def test_a_batch_that_runs_in_a_pause_is_untouched_and_leaves_the_gradients_alone(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    score = served.item(STEM[:9], choices=[[5], [6, 7]])
    [alone] = served.run([score])
    texts = texts_at((0, 2))
    undisturbed = likelihoods(served, texts)
    scores = []

    def pause():
        assert not torch.is_grad_enabled()
        scores.extend(served.run([score]))

    paused = served.run([*items_of(texts_at((0, 2))), score], pause)
    assert len(scores) >= 3
    for output in [*scores, paused.pop()]:
        np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, alone.of(ChoiceLogprobs).logprobs, atol=1e-5)
    for output, expected in zip(paused, undisturbed, strict=True):
        assert np.array_equal(output.of(Likelihood).gradient, expected.gradient)


def test_a_batch_that_holds_both_kinds_of_item_may_be_planned_ahead(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    first, second = (served.item(STEM[:length], choices=[[5], [6, 7]]) for length in (9, 12))
    mixed = [*items_of(texts_at((1,))[:1]), second]
    served.engine.run([first], lambda: None, following=lambda: mixed)
    likelihood, score = served.run(mixed)
    again = served.run(mixed)
    assert likelihood.of(Likelihood).logprob == again[0].of(Likelihood).logprob
    np.testing.assert_allclose(score.of(ChoiceLogprobs).logprobs, again[1].of(ChoiceLogprobs).logprobs, atol=1e-5)


def test_the_scheduler_lets_a_small_call_through_a_step_and_drops_a_step_whose_caller_left(
    tiny_model, vectors, monkeypatch
):
    served = InProcess(tiny_model(), vectors)
    began = threading.Event()
    may_go_on = threading.Event()
    events = []
    score_replies = shared.score_replies

    def held_at_the_head(head, texts, states, with_gradient, pause):
        began.set()
        while not may_go_on.wait(0.01):
            pause()
        events.append("went on")
        return score_replies(head, texts, states, with_gradient, pause)

    monkeypatch.setattr(shared, "score_replies", held_at_the_head)

    async def work(scheduler):
        async def run(items, bulk):
            async with aclosing(scheduler.run(items, Usage(), bulk)) as stream:
                return [output async for outputs in stream for output in outputs]

        step = asyncio.create_task(run(items_of(texts_at((1,))), bulk=True))
        await asyncio.to_thread(began.wait)
        score = [served.item(STEM[:9], choices=[[5]])]
        await run(score, bulk=False)
        assert not step.done()
        step.cancel()
        await run(score, bulk=True)  # which must wait for the step to end

    try:
        served.scheduled(work)
    finally:
        may_go_on.set()
    assert events == []
