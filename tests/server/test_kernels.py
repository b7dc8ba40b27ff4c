"""Attention, products, norms and softmax against float64, with each width of vector that this CPU can run."""

import copy
import platform

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Choices, Item
from steerline_server.engines.planner.plan import Past, make_plan
from steerline_server.engines.torch.attention.interface import NAME, AttentionContext, Forest, Scoring
from steerline_server.engines.torch.attention.tiled import TiledAttention
from steerline_server.engines.torch.kernels import library, modules, onednn
from steerline_server.engines.torch.kernels.attention import CompiledAttention
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.kernels.softmax import CompiledSoftmax

CPU = torch.device("cpu")
ONE_TOKEN = Choices(((7,), (8,)))
COMPILERS = ["cc", *(["cc -mno-avx512f", "cc -mno-avx"] if platform.machine() == "x86_64" else [])]
POOL = 200  # cells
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


def weights(linear):
    return linear.weight, linear.bias


def assert_rounded_once(ours, exact):
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[ours.dtype] + 2e-6, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("inputs", "outputs", "bias"), [(2, 1, True), (64, 96, False), (2090, 131, True), (8194, 70, False)]
)
def test_a_product_is_exact_for_any_shape_and_a_nan_stays_in_its_row(kernels, inputs, outputs, bias):
    gate, up = (torch.nn.Linear(inputs, outputs, bias, dtype=kernels.dtype) for _ in range(2))
    exact_gate, exact_up = copy.deepcopy(gate).double(), copy.deepcopy(up).double()
    plain, gated = modules.Linear(kernels, weights(up)), modules.Linear(kernels, weights(gate), weights(up))
    unrounded = modules.Linear(kernels, weights(up), unrounded=True)
    for rows in (0, 1, 5, 6, 7, 48, 49, 72, 73, 96, 97, 295):
        x = torch.randn(inputs, rows, dtype=kernels.dtype).T
        x[3:4, -1] = torch.nan
        assert_rounded_once(plain(x), exact_up(x.double()))
        assert unrounded(x).dtype == torch.float32
        assert_rounded_once(unrounded(x), exact_up(x.double()))
        assert_rounded_once(gated(x), torch.nn.functional.silu(exact_gate(x.double())) * exact_up(x.double()))


def test_silu_is_exact_far_from_zero(kernels):
    gate, up = (torch.nn.Linear(2, 1, False, dtype=kernels.dtype) for _ in range(2))
    gate.weight[0], up.weight[0] = torch.eye(2)
    gates = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30])]).to(kernels.dtype)
    ours = modules.Linear(kernels, weights(gate), weights(up))(torch.stack([gates, torch.ones_like(gates)], 1))[:, 0]
    exact = torch.nn.functional.silu(gates.double())
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[kernels.dtype] + 4e-7, atol=1e-35)


def test_a_kernel_refuses_a_tensor_that_it_would_misread(kernels):
    linear = modules.Linear(kernels, (torch.ones(4, 4, dtype=kernels.dtype), None))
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
        assert_rounded_once(
            onednn.Linear(weights(mlp.down_proj))(onednn.GatedLinear(weights(mlp.gate_proj), weights(mlp.up_proj))(x)),
            exact,
        )


@pytest.mark.parametrize(("kind", "offset"), [(LlamaRMSNorm, 0), (Gemma3RMSNorm, 1)])
@pytest.mark.parametrize("width", [7, 960])
def test_a_norm_is_exact(kernels, kind, offset, width):
    norm = kind(width, eps=0.01).to(kernels.dtype)
    norm.weight.normal_()
    x = (torch.randn(3, 50, width) * torch.logspace(-3, 4, 50)[:, None]).to(kernels.dtype)
    x[1, 2, 3] = torch.nan
    exact = torch.nn.functional.rms_norm(x.double(), [width], norm.weight.double() + offset, 0.01)
    assert_rounded_once(modules.Norm(kernels, norm)(x), exact)


@pytest.mark.parametrize("width", [1, 7, 129, 50257])
def test_logprobs_top_tokens_and_divergences_are_exact_and_a_nan_stays_in_its_row(kernels, width):
    softmax = CompiledSoftmax(kernels)
    logits = torch.randn(width, 9).T * torch.tensor([0, 1, 1, 3, 10, 100, 1, 1, 1])[:, None] - 100
    logits[2] = logits[1] + torch.randn(width) / 100
    logits[6, [width // 2, -1]], logits[7, -1], logits[8, width // 2] = 20, 20, torch.nan
    exact, top = logits.double().log_softmax(-1), logits.argmax(-1)
    logprobs, our_top = softmax.logprobs(logits)
    assert_rounded_once(logprobs, exact)
    assert our_top[:8].tolist() == top[:8].tolist()
    bases, rows = torch.cartesian_prod(torch.arange(9), torch.arange(9)).T
    kls = softmax.divergences(logprobs, bases, rows)
    assert_rounded_once(kls, (exact[bases].exp() * (exact[bases] - exact[rows])).sum(-1))
    assert not kls[bases == rows][:8].any()


def forest():
    """Prompts that share nothing, a little or a lot, many that differ only in their last token, and some that follow
    tokens of the pool: one row alone, a few, and many."""
    prompts = [(*range(shared), *range(100 * own, 101 * own)) for shared in (0, 1, 45) for own in (3, 37, 70)]
    prompts += [(*prompts[-1], last) for last in range(40)]
    pasts, cells = [Past()] * len(prompts), np.random.default_rng(0).permutation(POOL)
    for first, held, own in [(0, 1, 1), (1, 130, 1), (1, 70, 2), (1, 70, 60), (140, 9, 3), (150, 50, 1)]:
        prompts.append(tuple(range(9000 + own, 9000 + held + 2 * own)))
        pasts.append(Past(cells[first : first + held], cells[first : first + held]))
    return make_plan([Item(prompt, CaseList([()]), ONE_TOKEN) for prompt in prompts], 1, pasts)


def dense_attention(plan, q, k, v, pool, window, scoring):
    """In float64, under a mask of every row against every row and every cell."""
    row, visible = np.arange(len(plan.end)), np.zeros((len(plan.end), len(plan.end) + POOL), bool)
    visible[:, : len(row)] = (row <= row[:, None]) & (row[:, None] < plan.end)
    positions = np.tile(np.concatenate([plan.position, np.zeros(POOL, int)]), (len(row), 1))
    for at in np.flatnonzero(plan.past >= 0):
        columns = len(row) + plan.pasts[plan.past[at]]
        visible[at, columns], positions[at, columns] = True, np.arange(len(columns))
    visible &= positions > plan.position[:, None] - (window or 10**6)
    k, v = (
        torch.cat([own, pool[:, which]]).double().repeat_interleave(q.shape[1] // 2, 1)
        for which, own in enumerate((k, v))
    )
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scoring.scale
    scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
    sinks = torch.full([q.shape[1]], -torch.inf) if scoring.sinks is None else scoring.sinks
    scores = torch.cat(
        [scores.masked_fill(~torch.from_numpy(visible), -torch.inf), sinks[:, None, None].expand(-1, len(row), 1)], 2
    )
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], v)


def check_attention(make_backend, dtype, groups, dim, window, bias, cap, sinks):
    plan = forest()
    q, k, v = (torch.randn(len(plan.end), heads, dim).to(dtype) for heads in (2 * groups, 2, 2))
    pool = torch.randn(POOL, 2, 2, dim).to(dtype)
    q[..., :2] = k[..., :2] = pool[:, 0, :, :2] = bias
    scoring = Scoring(0.3 * (24 / dim) ** 0.5, cap, torch.randn(2 * groups) * 3 if sinks else None)
    dense, rows = dense_attention(plan, q, k, v, pool, window, scoring), np.arange(len(plan.end))
    for chunk_rows, attends in [(32, rows >= 0), (101, rows % 7 < 2), (1 << 30, rows >= 0)]:
        backend = make_backend(chunk_rows)
        layout = backend.lay_out(
            Forest(plan.end, plan.parent, plan.position, plan.past, plan.pasts), rows[~attends], rows[attends]
        )
        buffer = torch.full((len(rows), 2, 2, dim), torch.nan, dtype=dtype)
        if layout.gathered is not None:
            buffer = torch.cat([buffer, pool[layout.gathered]])
        for chunks, own in [(layout.lending, rows[~attends]), (layout.attending, rows[attends])]:
            parts = np.split(own, np.cumsum([chunk.count for chunk in chunks]))
            contexts = [AttentionContext(backend, chunk, buffer, pool.flatten(1), window) for chunk in chunks]
            ours = [backend.attend(q[at], k[at], v[at], one, scoring) for at, one in zip(parts, contexts, strict=False)]
        tolerance = 2e-4 if dtype == torch.float32 else 0.04
        torch.testing.assert_close(torch.cat(ours).double(), dense[attends], atol=tolerance, rtol=0)


CASES = {
    "grouped": (3, 24, None, 0, None, False),
    "window": (1, 64, 8, 0, None, False),
    "wide": (7, 128, 70, 0, None, False),
    "more queries to a key than a tile holds": (50, 8, None, 0, None, False),
    "scores in the hundreds, as Qwen2 has": (3, 24, None, 30, None, False),
    "soft cap": (2, 24, 20, 0, 1.5, False),
    "sinks": (2, 24, 20, 0, None, True),
}


@pytest.mark.parametrize("case", CASES)
def test_compiled_attention_equals_attention_under_a_dense_mask(kernels, case):
    check_attention(lambda rows: CompiledAttention(kernels, rows), kernels.dtype, *CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_attention_in_torch_equals_attention_under_a_dense_mask(dtype, case):
    check_attention(lambda rows: TiledAttention(rows, CPU), dtype, *CASES[case])


def test_the_rotary_embedding_in_the_kernel_equals_transformers_own(kernels):
    plan, backend = forest(), CompiledAttention(kernels, 1 << 30)
    rows, pool = np.arange(len(plan.end)), torch.randn(POOL, 2, 2, 24).to(kernels.dtype)
    q, k, v = (torch.randn(len(rows), heads, 24).to(kernels.dtype) for heads in (6, 2, 2))
    turns = torch.randint(4, (plan.position.max() + 1, 12)).repeat(1, 2) * torch.pi / 2
    cos, sin = turns.cos().round(), turns.sin().round()  # right angles, which need no rounding
    turned = apply_rotary_pos_emb(q.float(), k.float(), cos[plan.position], sin[plan.position])
    [chunk] = backend.lay_out(
        Forest(plan.end, plan.parent, plan.position, plan.past, plan.pasts), rows[:0], rows
    ).attending
    context = AttentionContext(backend, chunk, pool.new_empty(len(rows), 2, 2, 24), pool.flatten(1), None)
    expected = backend.attend(*(part.to(kernels.dtype) for part in turned), v, context, Scoring(0.3))
    places, angles = ([part.data_ptr() for part in (q, k, v)], [144, 48, 48]), torch.stack([cos, sin], 1)
    assert torch.equal(backend.call(*places, 6, context, Scoring(0.3), angles).view(q.shape), expected)


def test_attention_grows_with_the_batch_and_not_with_its_square():
    def pairs(prompts):
        plan = make_plan([Item(tuple(range(p, p + 50)), CaseList([()]), ONE_TOKEN) for p in range(prompts)], 1)
        rows, forest = np.arange(len(plan.end)), Forest(plan.end, plan.parent, plan.position, plan.past, plan.pasts)
        [chunk] = TiledAttention(1 << 30, CPU).lay_out(forest, rows[:0], rows).attending
        return sum(bucket.keys.numel() * bucket.queries.shape[1] for bucket in chunk.layout[1])

    assert pairs(200) < 11 * pairs(20)


def test_attention_refuses_an_argument_that_it_does_not_understand():
    x = torch.ones(1, 1, 1, 2)
    with pytest.raises(TypeError, match="position_bias"):
        transformers.AttentionInterface()[NAME](None, x, x, x, None, scaling=1.0, position_bias=x)


def test_a_torch_without_onednns_private_ops_does_without_them(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not onednn.supports(torch.float32, torch.device("cpu"))
    assert not onednn.supports(torch.bfloat16, torch.device("cpu"))


def test_kernels_are_compiled_once_and_kept_only_where_no_one_else_can_write(tmp_path, monkeypatch):
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\necho >> {tmp_path}/runs\nexec cc "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def runs():
        assert library._compile.__wrapped__(str(compiler), torch.float32)
        return len((tmp_path / "runs").read_text())

    assert [runs(), runs()] == [1, 1]
    (tmp_path / "steerline" / "kernels").chmod(0o777)
    assert runs() == 2
