"""The five ways of saving work, counted in rows that pass through each layer."""

import numpy as np
import pytest
import torch

from steerline_data.positions import parse_positions
from steerline_server.engines.base import Edit, Effect, Item, Read
from steerline_server.engines.torch.attention import TorchAttention
from steerline_server.engines.torch.plan import make_plan
from steerline_server.engines.torch.steps import make_steps

CPU = torch.device("cpu")
SLABS = TorchAttention(64, CPU).slabs
TEN = tuple(range(10))
ONE_TOKEN = ((7,), (8,))


def edit(layer, positions, alpha=1.0):
    return Edit(Effect(layer, alpha, 0, 0, False, "v", np.ones(2, np.float32)), parse_positions(positions))


def rows_by_layer(*items):
    return [step.slabs[-1].rows.stop for step in make_steps(make_plan(items, layers=4), SLABS, CPU)[1]]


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
    assert make_steps(make_plan([Item(TEN, [()], ONE_TOKEN)], 4), SLABS, CPU)[1][-1].finish.tolist() == [9]
