"""The five ways of saving work, counted in rows that pass through each layer."""

import numpy as np
import pytest
import torch

from steerline_data.positions import parse_positions
from steerline_server.engines.base import Edit, Effect, Item, Read
from steerline_server.engines.torch.attention import make_slabs, tree_attention
from steerline_server.engines.torch.plan import make_plan
from steerline_server.engines.torch.steps import make_steps

CPU = torch.device("cpu")
TEN = tuple(range(10))
ONE_TOKEN = ((7,), (8,))


def edit(layer, positions, alpha=1.0):
    return Edit(Effect(layer, alpha, 0, 0, False, "v", np.ones(2, np.float32)), parse_positions(positions))


def rows_by_layer(*items):
    return [step.slabs[-1].rows.stop for step in make_steps(make_plan(items, layers=4), 64, CPU)[1]]


def test_prompts_share_their_prefix_and_duplicates_cost_nothing():
    prompts = [TEN, TEN, (*TEN[:6], 50, 51), (99,)]
    assert rows_by_layer(*(Item(prompt, [()], ONE_TOKEN) for prompt in prompts)) == [10 + 2 + 1] * 4


def test_choices_share_their_prompt_and_their_own_beginnings():
    assert rows_by_layer(Item(TEN, [()], ((1, 2, 3), (1, 2, 4), (1, 5), (6,)))) == [10 + 2] * 4


@pytest.mark.parametrize(("positions", "forked"), [("last", 1), ("answer", 1), ("7:", 3), ("4", 6), ("all", 10)])
def test_a_steer_forks_after_its_layer_and_from_its_first_position(positions, forked):
    assert rows_by_layer(Item(TEN, [(), (edit(1, positions),)], ONE_TOKEN)) == [10, 10, 10 + forked, 10 + forked]


def test_unsteered_rows_that_nobody_reads_end_at_the_fork():
    assert rows_by_layer(Item(TEN, [(edit(0, "all"), edit(2, "all"))], ONE_TOKEN)) == [10] * 4


def test_variants_share_the_steering_that_they_begin_with():
    variants = [(edit(0, "all"), edit(2, "last", alpha)) for alpha in (1, 2, 3)]
    assert rows_by_layer(Item(TEN, variants, ONE_TOKEN)) == [10, 10, 10, 9 + 3]


def test_a_capture_stops_at_its_deepest_layer_and_its_last_position():
    shallow, deep = Item(TEN, [()], read=Read((1,), [4])), Item((50, 51), [()], read=Read((2,), [1]))
    assert rows_by_layer(shallow, deep) == [5 + 2, 5 + 2, 2]


def test_only_rows_that_are_read_go_through_the_last_mlp():
    assert make_steps(make_plan([Item(TEN, [()], ONE_TOKEN)], 4), 64, CPU)[1][-1].finish.tolist() == [9]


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


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("slab_rows", [32, 96, 1 << 30])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("bias", [0, 30], ids=["plain", "with scores in the hundreds, as Qwen2 has"])
def test_attention_by_slabs_equals_attention_under_a_dense_mask(bias, dtype, tolerance, slab_rows, window):
    torch.manual_seed(0)
    items = [
        Item((*range(shared), *range(100 * own, 101 * own)), [()], ONE_TOKEN)
        for shared in (1, 45)
        for own in (3, 37, 70)
    ]
    plan = make_plan(items, 1)
    count = len(plan.end)
    q, k, v = (torch.randn(1, heads, count, 16).to(dtype) for heads in (6, 2, 2))
    q[..., :2] = k[..., :2] = bias
    seen = torch.full((2, count, 2, 16), torch.nan, dtype=dtype)
    asked = {"seen": seen, "scaling": 0.3, "dropout": 0.0, "sliding_window": window}
    parts = [
        tree_attention(None, *(x[:, :, slab.rows] for x in (q, k, v)), None, slab=slab, **asked)[0]
        for slab in make_slabs(plan.end, plan.position, slab_rows, CPU)
    ]
    row = np.arange(count)
    visible = (
        (row <= row[:, None]) & (row[:, None] < plan.end) & (plan.position > plan.position[:, None] - (window or count))
    )
    dense = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), torch.from_numpy(visible), scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(torch.cat(parts, 1).double(), dense.transpose(1, 2), atol=tolerance, rtol=0)
