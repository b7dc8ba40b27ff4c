"""Products, norms and softmax against float64, with each width of vector that this CPU can run."""
# ruff: noqa: F811

import copy

import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from steerline_server.engines.torch.kernels import library, modules, onednn
from steerline_server.engines.torch.kernels.panels import LinearWeights, Panels
from steerline_server.engines.torch.kernels.parts import norm_weights
from steerline_server.engines.torch.kernels.softmax import CompiledSoftmax
from support.kernels import COMPILERS, CPU, dtype, kernels  # noqa: F401

ROUNDING = {torch.float32: 2**-24, torch.bfloat16: 2**-8}


def weights(linear):
    return LinearWeights(linear.weight, linear.bias)


def assert_rounded_once(ours, exact):
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[ours.dtype] + 2e-6, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("inputs", "outputs", "bias"), [(2, 1, True), (64, 96, False), (2090, 131, True), (8194, 70, False)]
)
def test_a_product_is_exact_for_any_shape_and_a_nan_stays_in_its_row(kernels, inputs, outputs, bias):
    gate, up = (torch.nn.Linear(inputs, outputs, bias, dtype=kernels.dtype) for _ in range(2))
    exact_gate, exact_up = copy.deepcopy(gate).double(), copy.deepcopy(up).double()
    plain = modules.Linear(kernels, weights(up))
    gated = modules.Linear(kernels, weights(gate), weights(up))
    unrounded = modules.Linear(kernels, weights(up), unrounded=True)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 48, 49, 72, 73, 96, 97, 295):
        x = torch.randn(inputs, rows, dtype=kernels.dtype).T
        x[3:4, -1] = torch.nan  # in row 3, if there is one
        assert_rounded_once(plain(x), exact_up(x.double()))
        assert unrounded(x).dtype == torch.float32
        assert_rounded_once(unrounded(x), exact_up(x.double()))
        assert_rounded_once(gated(x), torch.nn.functional.silu(exact_gate(x.double())) * exact_up(x.double()))


@torch.enable_grad()
def test_float32_inputs_keep_sixteen_bits_and_have_a_gradient(kernels):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 70, dtype=kernels.dtype)
    exact = copy.deepcopy(layer).double()
    x = torch.randn(9, 64, requires_grad=True)
    ours = Panels(kernels, weights(layer)).product_of_float32(x)
    expected = exact(x.double())
    torch.testing.assert_close(ours.double(), expected, rtol=0, atol=2**-16)
    [gradient] = torch.autograd.grad(ours.sum(), x)
    [expected_gradient] = torch.autograd.grad(expected.sum(), x)
    torch.testing.assert_close(gradient, expected_gradient, rtol=2**-8, atol=1e-6)


@pytest.mark.skipif(not library.has_wide_vectors(), reason="only such a CPU keeps weights in half precision")
@pytest.mark.parametrize("compiler", COMPILERS[:2])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer_count", [1, 2], ids=["plain", "gated"])
def test_half_precision_weights_give_the_very_bits_of_float32_ones(layer_count, half, compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    torch.manual_seed(0)
    inputs, outputs = 531, 1100  # neither fills its blocks or its panels
    sizes = torch.logspace(-9, 1, inputs)  # down among float16's subnormal numbers
    layers = [LinearWeights((torch.randn(outputs, inputs) * sizes).to(half), torch.randn(outputs))] * layer_count
    narrow = Panels(library.find_kernels(torch.float32, CPU, half), *layers)
    widened = [LinearWeights(weight.float(), bias) for weight, bias in layers]
    wide = Panels(library.find_kernels(torch.float32, CPU), *widened)
    assert 2 * narrow.weights.nbytes == wide.weights.nbytes

    x = torch.randn(200, inputs) / sizes
    expected = wide.product(x)
    for rows in (*range(14), 32, 97, 200):  # and a row's result does not depend on how many others there are
        assert torch.equal(narrow.product(x[:rows]), expected[:rows])
    x.requires_grad_()
    seed = torch.randn(200, outputs)
    with torch.enable_grad():
        gradients = [torch.autograd.grad(panels.product(x), x, seed)[0] for panels in (narrow, wide)]
    assert torch.equal(*gradients)


def test_silu_is_exact_far_from_zero(kernels):
    gate, up = (torch.nn.Linear(2, 1, False, dtype=kernels.dtype) for _ in range(2))
    gate.weight[0] = torch.tensor([1, 0])  # so the first input is the gate, and the second its value
    up.weight[0] = torch.tensor([0, 1])
    gates = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30])]).to(kernels.dtype)
    gated = modules.Linear(kernels, weights(gate), weights(up))
    ours = gated(torch.stack([gates, torch.ones_like(gates)], 1))[:, 0]
    exact = torch.nn.functional.silu(gates.double())
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[kernels.dtype] + 4e-7, atol=1e-35)


def test_a_kernel_refuses_a_tensor_that_it_would_misread(kernels):
    linear = modules.Linear(kernels, LinearWeights(torch.ones(4, 4, dtype=kernels.dtype), None))
    for x in (torch.ones(1, 4, dtype=torch.float16), torch.ones(1, 6, dtype=kernels.dtype)):
        with pytest.raises(TypeError, match="rows of 4"):
            linear(x)


def test_onednn_gives_the_same_mlp():
    mlp = LlamaMLP(transformers.LlamaConfig(hidden_size=64, intermediate_size=96, mlp_bias=True))
    x = torch.randn(37, 64)
    with torch.no_grad():
        gated = onednn.GatedLinear(weights(mlp.gate_proj), weights(mlp.up_proj))
        down = onednn.Linear(weights(mlp.down_proj))
        assert_rounded_once(down(gated(x)), copy.deepcopy(mlp).double()(x.double()))


@pytest.mark.parametrize(("kind", "offset"), [(LlamaRMSNorm, 0), (Gemma3RMSNorm, 1)])
@pytest.mark.parametrize("width", [7, 960])
def test_a_norm_is_exact(kernels, kind, offset, width):
    norm = kind(width, eps=0.01).to(kernels.dtype)
    norm.weight.normal_()
    x = (torch.randn(3, 50, width) * torch.logspace(-3, 4, 50)[:, None]).to(kernels.dtype)
    x[1, 2, 3] = torch.nan
    exact = torch.nn.functional.rms_norm(x.double(), [width], norm.weight.double() + offset, 0.01)
    assert_rounded_once(modules.Norm(kernels, norm_weights(norm))(x), exact)


@pytest.mark.parametrize("width", [1, 7, 129, 50257])
def test_logprobs_top_tokens_and_divergences_are_exact_and_a_nan_stays_in_its_row(kernels, width):
    softmax = CompiledSoftmax(kernels)
    logits = torch.randn(width, 9).T * torch.tensor([0, 1, 1, 3, 10, 100, 1, 1, 1])[:, None] - 100
    logits[2] = logits[1] + torch.randn(width) / 100
    logits[6, [width // 2, -1]] = 20  # a tie for the top token
    logits[7, -1] = 20
    logits[8, width // 2] = torch.nan
    exact = logits.double().log_softmax(-1)
    top = logits.argmax(-1)
    logprobs, our_top = softmax.logprobs(logits)
    assert_rounded_once(logprobs, exact)
    assert our_top[:8].tolist() == top[:8].tolist()
    bases, rows = torch.cartesian_prod(torch.arange(9), torch.arange(9)).T
    kls = softmax.divergences(logprobs, bases, rows)
    assert_rounded_once(kls, (exact[bases].exp() * (exact[bases] - exact[rows])).sum(-1))
    assert not kls[bases == rows][:8].any()


def test_a_torch_without_onednns_private_ops_does_without_them(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not onednn.supports(torch.float32, CPU)
    assert not onednn.supports(torch.bfloat16, CPU)


def test_kernels_are_compiled_once_and_kept_only_where_no_one_else_can_write(tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\necho >> {tmp_path}/runs\nexec cc "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def runs():
        """Loads the kernels as a new process would, and returns how often the compiler has run so far."""
        assert library._compile.__wrapped__(str(compiler), torch.float32, torch.float32)
        return len((tmp_path / "runs").read_text())

    assert [runs(), runs()] == [1, 1]
    (tmp_path / "steerline" / "kernels").chmod(0o777)
    assert runs() == 2
