"""The Triton kernel against float64: on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.torch.attention import triton_kernel
from steerline_server.engines.torch.attention.in_triton import TritonAttention
from steerline_server.engines.torch.models.architectures import KVShape, attention_heads, kv_shape
from steerline_server.engines.torch.shared import decoder
from steerline_server.engines.torch.shared.attention_choice import checked_triton
from support.dense_attention import (
    ALL_ROWS,
    LAYER_KINDS,
    LayerKind,
    check_attention,
    forest_of,
    long_prompts,
    mixed_forest,
    random_layer,
    step_of_generations,
)
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.reference import Reference

ON_A_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_A_GPU else "cpu")
# The interpreter is silently wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, torch.bfloat16] if ON_A_GPU else [torch.float32, torch.float16]
H100_SHARED_BYTES = 227 << 10


def check(dtype, kind, forest, attends=None):
    torch.manual_seed(0)
    attends = np.ones(forest.row_count, bool) if attends is None else attends
    check_attention(lambda _: TritonAttention(kind.groups, DEVICE), dtype, kind, forest, {ALL_ROWS: attends}, DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_it_equals_attention_under_a_dense_mask(kind, dtype):
    check(dtype, LAYER_KINDS[kind], step_of_generations())
    branching = forest_of({(5, 3, 8): [range(40), [0, 1, 50, 51]], (): [[1, 2], [3]]})
    check(dtype, LAYER_KINDS[kind], branching, attends=np.arange(branching.row_count) % 3 != 1)


@pytest.mark.parametrize("forest", [mixed_forest, long_prompts])
@pytest.mark.parametrize("window", [None, 130])
def test_it_passes_over_other_branches_to_each_ancestor(forest, window):
    check(torch.float32, LayerKind(groups=1, dim=16, window=window), forest())


@pytest.mark.parametrize("seed", range(8))
def test_it_equals_dense_attention_on_random_forests(seed):
    check(torch.float32, *random_layer(seed))


def test_it_compiles_for_an_h100_and_fits_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_for_sm_90.py")
    printed = subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE, check=True).stdout
    shared_bytes = list(map(int, printed.split()))
    assert len(shared_bytes) == 6
    assert max(shared_bytes) <= H100_SHARED_BYTES


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_the_check_at_the_start_falls_back_to_the_tiles_and_says_why(fault, monkeypatch):
    launch = triton_kernel.launch

    def faulty(out, q, context, scoring):
        if fault == "missing":
            raise RuntimeError("Failed to find C compiler.\nMore")
        launch(out, q, context, scoring)
        if context.window and len(q) == 3:  # only in a step, and only in one of its rows
            out[1] *= 1.001

    monkeypatch.setattr(triton_kernel, "launch", faulty)
    backend, reason = checked_triton(1, KVShape(1, 16), torch.float32, DEVICE)
    assert backend.name == "torch-attention"
    assert reason.endswith("with an error of 0.001" if fault == "wrong" else "Failed to find C compiler.)")


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_model_on_it_equals_the_reference(name, tiny_model, vectors, monkeypatch):
    def as_on_a_gpu(config, kernels, dtype, device):
        return checked_triton(attention_heads(config), kv_shape(config), dtype, device)

    if not ON_A_GPU:
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setattr(decoder, "choose_attention", as_on_a_gpu)
    served = InProcess(tiny_model(name), vectors)
    reference = Reference(tiny_model(name))
    assert (served.info.path_reason, served.info.kernels_reason) == ("", "")
    assert "triton-attention" in served.info.kernels

    prompt = list(range(10, 22))
    steers = [sl.Steer("a", [1], alpha=0.3, scale="relative", positions="answer")]
    choices = [[9], [10, 11]]
    [output] = served.run([served.item(prompt, [[], steers], choices)])
    expected = [reference_logprobs(reference, prompt, choices, case, vectors) for case in ([], steers)]
    np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, expected, atol=1e-3, rtol=0)
    count = 24 if name == "gpt_oss" else 4  # for which tokens that the window has passed are packed
    [tokens] = served.generate([served.generation(prompt, steers, count)])
    assert_greedy(reference, prompt, steers, vectors, tokens)
