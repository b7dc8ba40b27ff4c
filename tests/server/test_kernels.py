"""Attention, products and norms against float64, with each width of vector that this CPU can run."""

import copy
import platform

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mistral.modeling_mistral import MistralAttention, apply_rotary_pos_emb

from steerline_server.engines.base import Item
from steerline_server.engines.torch.attention import NAME, TorchAttention, make_slabs, tree_attention
from steerline_server.engines.torch.cpu import modules, onednn
from steerline_server.engines.torch.cpu.attention import CompiledAttention
from steerline_server.engines.torch.cpu.kernels import find_kernels
from steerline_server.engines.torch.plan import make_plan

CPU = torch.device("cpu")
ONE_TOKEN = ((7,), (8,))
COMPILERS = ["cc", *(["cc -mno-avx512f", "cc -mno-avx"] if platform.machine() == "x86_64" else [])]
ROUNDING = {torch.float32: 2**-24, torch.bfloat16: 2**-8}


@pytest.fixture(params=list(ROUNDING), ids=["float32", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


@pytest.fixture(params=COMPILERS)
def kernels(request, dtype, monkeypatch):
    monkeypatch.setenv("CC", request.param)
    return find_kernels(dtype, CPU)


def assert_rounded_once(ours, exact):
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[ours.dtype] + 2e-6, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("inputs", "outputs", "bias"), [(2, 1, True), (64, 96, False), (2090, 131, True), (8194, 70, False)]
)
def test_a_product_is_exact_for_any_shape_and_a_nan_stays_in_its_row(kernels, inputs, outputs, bias):
    gate, up = (torch.nn.Linear(inputs, outputs, bias, dtype=kernels.dtype) for _ in range(2))
    exact_gate, exact_up = copy.deepcopy(gate).double(), copy.deepcopy(up).double()
    plain, gated = modules.Linear(kernels, copy.deepcopy(up)), modules.Linear(kernels, gate, up)
    for rows in (0, 1, 5, 6, 7, 48, 49, 96, 97, 295):
        x = torch.randn(inputs, rows, dtype=kernels.dtype).T
        x[3:4, -1] = torch.nan
        assert_rounded_once(plain(x), exact_up(x.double()))
        assert_rounded_once(gated(x), torch.nn.functional.silu(exact_gate(x.double())) * exact_up(x.double()))


def test_silu_is_exact_far_from_zero(kernels):
    gate, up = (torch.nn.Linear(2, 1, False, dtype=kernels.dtype) for _ in range(2))
    gate.weight[0], up.weight[0] = torch.eye(2)
    gates = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30])]).to(kernels.dtype)
    ours = modules.Linear(kernels, gate, up)(torch.stack([gates, torch.ones_like(gates)], 1))[:, 0]
    exact = torch.nn.functional.silu(gates.double())
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[kernels.dtype] + 4e-7, atol=1e-35)


def test_a_kernel_refuses_a_tensor_that_it_would_misread(kernels):
    linear = modules.Linear(kernels, torch.nn.Linear(4, 4, dtype=kernels.dtype))
    for x in (torch.ones(1, 4, dtype=torch.float16), torch.ones(1, 6, dtype=kernels.dtype)):
        with pytest.raises(TypeError, match="rows of 4"):
            linear(x)


def test_onednn_gives_the_same_mlp():
    mlp = transformers.models.llama.modeling_llama.LlamaMLP(
        transformers.LlamaConfig(hidden_size=64, intermediate_size=96, mlp_bias=True)
    )
    x = torch.randn(37, 64)
    with torch.no_grad():
        exact = copy.deepcopy(mlp).double()(x.double())
        assert_rounded_once(onednn.GatedMLP(mlp)(x), exact)


@pytest.mark.parametrize(("kind", "offset"), [(LlamaRMSNorm, 0), (Gemma3RMSNorm, 1)])
@pytest.mark.parametrize("width", [7, 960])
def test_a_norm_is_exact(kernels, kind, offset, width):
    norm = kind(width, eps=0.01).to(kernels.dtype)
    norm.weight.normal_()
    x = (torch.randn(3, 50, width) * torch.logspace(-3, 4, 50)[:, None]).to(kernels.dtype)
    x[1, 2, 3] = torch.nan
    exact = torch.nn.functional.rms_norm(x.double(), [width], norm.weight.double() + offset, 0.01)
    assert_rounded_once(modules.Norm(kernels, norm)(x), exact)


def forest():
    """Prompts that share nothing, a little or a lot, and many that differ only in their last token."""
    prompts = [(*range(shared), *range(100 * own, 101 * own)) for shared in (0, 1, 45) for own in (3, 37, 70)]
    prompts += [(*prompts[-1], last) for last in range(40)]
    return make_plan([Item(prompt, [()], ONE_TOKEN) for prompt in prompts], 1)


def check_attention(make_attention, dtype, groups, window, bias):
    """Against attention under a dense mask. The module's projections only pick q, k and v out of its input."""
    plan, dim, widths = forest(), 24, [48 * groups, 48, 48]
    count, row = len(plan.end), np.arange(len(plan.end))
    sizes = {"num_attention_heads": 2 * groups, "num_key_value_heads": 2, "head_dim": dim, "hidden_size": sum(widths)}
    module = MistralAttention(transformers.MistralConfig(**sizes, sliding_window=window, attn_implementation=NAME), 0)
    module.scaling, module.o_proj = 0.3, torch.nn.Identity()
    for linear, picked in zip(module.children(), torch.eye(sum(widths)).split(widths), strict=False):
        linear.weight.data = picked
    x = torch.randn(count, sum(widths)).to(dtype)
    x.view(count, -1, dim)[:, :-2, :2] = bias
    turns = torch.randint(4, (1, plan.position.max() + 1, dim // 2)).repeat(1, 1, 2) * torch.pi / 2
    turns[..., [0, 1, dim // 2, dim // 2 + 1]] = 0
    cos, sin = turns.cos().round(), turns.sin().round()  # right angles, which need no rounding

    q, k, v = (part.double().view(1, count, -1, dim).transpose(1, 2) for part in x.split(widths, 1))
    q, k = apply_rotary_pos_emb(q, k, cos[:, plan.position], sin[:, plan.position])
    near = plan.position > plan.position[:, None] - (window or count)
    visible = torch.from_numpy((row <= row[:, None]) & (row[:, None] < plan.end) & near)
    dense = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=0.3, enable_gqa=True)
    for slab_rows in (32, 101, 1 << 30):
        attention = make_attention(module.to(dtype), slab_rows)
        seen, angles = attention.memory(module, x), attention.angles(cos.to(dtype), sin.to(dtype))
        for part in seen:
            part.fill_(torch.nan)
        slabs = attention.slabs(plan.end, plan.position)
        ours = torch.cat([attention.attend(module, x[slab.rows], angles, slab, seen) for slab in slabs])
        tolerance = 2e-4 if dtype == torch.float32 else 0.04
        torch.testing.assert_close(ours.double(), dense[0].transpose(0, 1).flatten(1), atol=tolerance, rtol=0)


CASES = [(3, None, 0), (1, 8, 0), (7, 70, 0), pytest.param(3, None, 30, id="scores in the hundreds, as Qwen2 has")]


@pytest.mark.parametrize(("groups", "window", "bias"), CASES)
def test_compiled_attention_equals_attention_under_a_dense_mask(kernels, groups, window, bias):
    check_attention(
        lambda module, rows: CompiledAttention(kernels, [module], rows), kernels.dtype, groups, window, bias
    )


@pytest.mark.parametrize(("groups", "window", "bias"), CASES)
def test_attention_in_torch_equals_attention_under_a_dense_mask(dtype, groups, window, bias):
    check_attention(lambda module, rows: TorchAttention(rows, CPU), dtype, groups, window, bias)


def test_attention_grows_with_the_batch_and_not_with_its_square():
    def pairs(prompts):
        plan = make_plan([Item(tuple(range(p, p + 50)), [()], ONE_TOKEN) for p in range(prompts)], 1)
        [slab] = make_slabs(plan.end, plan.position, 1 << 30, CPU)
        return sum(b.keys.numel() * b.queries.shape[1] for b in slab.buckets)

    assert pairs(200) < 11 * pairs(20)


def test_attention_refuses_an_argument_that_it_does_not_understand():
    x = torch.ones(1, 1, 1, 2)
    [slab] = make_slabs(np.array([1]), np.array([0]), 64, CPU)
    known = {"slab": slab, "seen": torch.empty(2, 1, 1, 2), "scaling": 1.0, "dropout": 0.0}
    assert torch.equal(tree_attention(None, x, x, x, None, **known)[0], x)
    with pytest.raises(TypeError, match="softcap"):
        tree_attention(None, x, x, x, None, **known, softcap=50.0)
    config = transformers.Gemma2Config(hidden_size=16, head_dim=8, attn_implementation=NAME)
    capped = transformers.models.gemma2.modeling_gemma2.Gemma2Attention(config, 0)
    with pytest.raises(TypeError, match="softcap"):
        CompiledAttention(find_kernels(torch.float32, CPU), [capped], 64)
