"""The back ends for a CPU against attention in float64 under one dense mask."""
# ruff: noqa: F811

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from steerline_server.engines.planner.indices import NO_ENTRY
from steerline_server.engines.torch.attention import tiled
from steerline_server.engines.torch.attention.interface import NAME, AttentionContext, Forest, Scoring
from steerline_server.engines.torch.attention.tiled import TiledAttention
from steerline_server.engines.torch.kernels.attention import CompiledAttention, StridedRows
from support.dense_attention import (
    ALL_ROWS,
    KV_HEADS,
    LAYER_KINDS,
    POOL_SLOTS,
    check_attention,
    check_on_random_forests,
    check_on_the_mixed_forest,
    forest_of,
    long_prompts,
    mixed_forest,
)
from support.kernels import CPU, dtype, kernels  # noqa: F401


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_compiled_attention_equals_attention_under_a_dense_mask(kernels, kind):
    check_on_the_mixed_forest(partial(CompiledAttention, kernels), kernels.dtype, LAYER_KINDS[kind])


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_attention_in_torch_equals_attention_under_a_dense_mask(dtype, kind):
    check_on_the_mixed_forest(partial(TiledAttention, device=CPU), dtype, LAYER_KINDS[kind])


def test_compiled_attention_equals_dense_attention_on_random_forests(kernels):
    check_on_random_forests(partial(CompiledAttention, kernels), kernels.dtype)


def test_attention_in_torch_equals_dense_attention_on_random_forests(dtype):
    check_on_random_forests(partial(TiledAttention, device=CPU), dtype)


@pytest.mark.parametrize("kind", ["grouped", "window", "soft cap", "sinks"])
def test_attention_along_chains_equals_attention_under_a_dense_mask(dtype, kind):
    forest = long_prompts()
    rows = np.arange(forest.row_count)
    [chunk] = TiledAttention(ALL_ROWS, CPU).lay_out(forest, rows[:0], rows).attending
    assert len(chunk.chains) == 3
    attends = {ALL_ROWS: rows >= 0, 290: rows >= 0, 1000: rows >= 20}
    check_attention(partial(TiledAttention, device=CPU), dtype, LAYER_KINDS[kind], forest, attends)


def test_a_long_prompt_keeps_no_mask():
    count = 20_000
    rows = np.arange(count)
    forest = Forest(np.full(count, count), rows - 1, rows, np.full(count, NO_ENTRY), prefixes=[])
    [chunk] = TiledAttention(ALL_ROWS, CPU).lay_out(forest, rows[:0], rows).attending
    assert chunk.buckets == []
    assert [len(chain.key_rows) for chain in chunk.chains] == [count]


def test_the_forest_in_the_interfaces_docstring_is_as_drawn():
    forest = forest_of({(70, 71): ["abc", "ad"], (): ["ef"]})
    for name in ("subtree_end", "parent", "position", "prefix"):
        numbers = ["-" if number == -1 else str(number) for number in getattr(forest, name)]
        assert " ".join([name, *numbers]) in " ".join(Forest.__doc__.split())


def test_the_tiles_in_the_docstring_are_as_drawn(monkeypatch):
    monkeypatch.setattr(tiled, "_tile_span", lambda mean_position: 4)
    forest = forest_of({(70, 71): ["abcde", "abfg"]})
    rows = np.arange(7)
    [chunk] = TiledAttention(ALL_ROWS, CPU).lay_out(forest, rows[:0], rows).attending
    [bucket] = chunk.buckets
    assert bucket.query_index.tolist() == [[0, 1, 2, 3], [4, 5, 6, 6]]

    tile, key_count = 1, 7
    mask = bucket.mask(None)[tile]
    padding = bucket.prefix_slot.shape[1]
    drawn = [0, 1, *range(padding, padding + key_count)]
    assert mask.sum() == mask[:, drawn].sum()
    lines = [
        ["position", *forest.position],
        ["subtree_end", *forest.subtree_end],
        ["prefix_slot", *bucket.prefix_slot[tile, :2].tolist()],
        ["key_row", *bucket.key_row[tile, :key_count].tolist()],
        ["key_position", *bucket.key_position[tile, 0, :key_count].tolist()],
        ["viewers_end", *bucket.viewers_end[tile, 0, :key_count].tolist()],
    ]
    for query, row in enumerate([4, 5, 6]):
        lines.append([f"row {row} sees", *("x" if seen else "." for seen in mask[query, drawn])])
    for line in lines:
        assert " ".join(map(str, line)) in " ".join(tiled.__doc__.split())


def test_the_rotary_embedding_in_the_kernel_equals_transformers_own(kernels):
    query_heads, dim = 6, 24
    forest = mixed_forest()
    rows = np.arange(forest.row_count)
    pool = torch.randn(POOL_SLOTS, 2, KV_HEADS, dim).to(kernels.dtype)
    q, k, v = (torch.randn(len(rows), heads, dim).to(kernels.dtype) for heads in (query_heads, KV_HEADS, KV_HEADS))
    turns = torch.randint(4, (forest.position.max() + 1, dim // 2)).repeat(1, 2) * torch.pi / 2
    cos, sin = turns.cos().round(), turns.sin().round()  # right angles, which need no rounding

    backend = CompiledAttention(kernels, ALL_ROWS)
    [chunk] = backend.lay_out(forest, rows[:0], rows).attending
    context = AttentionContext(backend, chunk, pool.new_empty(len(rows), 2, KV_HEADS, dim), pool.flatten(1), None)
    turned_q, turned_k = apply_rotary_pos_emb(q.float(), k.float(), cos[forest.position], sin[forest.position])
    expected = backend.attend(turned_q.to(kernels.dtype), turned_k.to(kernels.dtype), v, context, Scoring(0.3))
    unturned = [StridedRows(tensor.data_ptr(), tensor.stride(0)) for tensor in (q, k, v)]
    ours = backend.attend_unchecked(*unturned, query_heads, context, Scoring(0.3), angles=torch.stack([cos, sin], 1))
    assert torch.equal(ours.view(q.shape), expected)


def test_attention_grows_with_the_batch_and_not_with_its_square():
    def scored_pairs(prompts):
        forest = forest_of({(): [range(first, first + 50) for first in range(prompts)]})
        rows = np.arange(forest.row_count)
        [chunk] = TiledAttention(ALL_ROWS, CPU).lay_out(forest, rows[:0], rows).attending
        return sum(bucket.mask(None).numel() for bucket in chunk.buckets)

    assert scored_pairs(200) < 11 * scored_pairs(20)


def test_attention_refuses_an_argument_that_it_does_not_understand():
    x = torch.ones(1, 1, 1, 2)
    with pytest.raises(TypeError, match="position_bias"):
        transformers.AttentionInterface()[NAME](None, x, x, x, None, scaling=1.0, position_bias=x)
