"""The five ways of saving work, counted in rows that pass through each layer."""

import numpy as np
import pytest
import torch

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.cache.batch import Transfers
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.operators import Direction, RankOne
from steerline_server.engines.items import Item
from steerline_server.engines.planner.plan import make_plan
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.states import Activations, States
from steerline_server.engines.torch.attention.tiled import TiledAttention
from steerline_server.engines.torch.models.block_sites import LLAMA
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.shared.steps import make_steps

CPU = torch.device("cpu")
SITES = ModelSites(LLAMA, {"resid_post": 2, "heads": 2}, 1)
TEN = tuple(range(10))
ONE_TOKEN = Choices(((7,), (8,)))


def edit(layer, positions, alpha=1.0):
    return Edit(Site(layer), parse_positions(positions), RankOne(Direction("v", np.ones(2, np.float32)), alpha))


def steps(*items):
    return make_steps(make_plan(items, layers=4), TiledAttention(64, CPU), SITES, CPU, Transfers())[1]


def rows_by_layer(*items):
    return [step.layout.row_count for step in steps(*items)]


def test_prompts_share_their_prefix_and_duplicates_cost_nothing():
    prompts = [TEN, TEN, (*TEN[:6], 50, 51), (99,)]
    assert rows_by_layer(*(Item(prompt, CaseList([()]), (ONE_TOKEN,)) for prompt in prompts)) == [10 + 2 + 1] * 4


def test_choices_share_their_prompt_and_their_own_beginnings():
    assert rows_by_layer(Item(TEN, CaseList([()]), (Choices(((1, 2, 3), (1, 2, 4), (1, 5), (6,))),))) == [10 + 2] * 4


@pytest.mark.parametrize(("positions", "forked"), [("last", 1), ("answer", 1), ("7:", 3), ("4", 6), ("all", 10)])
def test_a_steer_forks_after_its_layer_and_from_its_first_position(positions, forked):
    assert rows_by_layer(Item(TEN, CaseList([(), (edit(1, positions),)]), (ONE_TOKEN,))) == [
        10,
        10,
        10 + forked,
        10 + forked,
    ]


def test_unsteered_rows_that_nobody_reads_end_at_the_fork():
    assert rows_by_layer(Item(TEN, CaseList([(edit(0, "all"), edit(2, "all"))]), (ONE_TOKEN,))) == [10] * 4


def test_cases_share_the_steering_that_they_begin_with():
    cases = [(edit(0, "all"), edit(2, "last", alpha)) for alpha in (1, 2, 3)]
    assert rows_by_layer(Item(TEN, CaseList(cases), (ONE_TOKEN,))) == [10, 10, 10, 9 + 3]


def test_a_capture_stops_at_its_deepest_layer_and_its_last_position():
    shallow, deep = (
        Item(TEN, CaseList([()]), (States((Site(1),), [4], Activations(2)),)),
        Item((50, 51), CaseList([()]), (States((Site(2),), [1], Activations(2)),)),
    )
    assert rows_by_layer(shallow, deep) == [5 + 2, 5 + 2, 2]


def test_only_rows_that_are_read_attend_in_the_last_layer():
    assert steps(Item(TEN, CaseList([()]), (ONE_TOKEN,)))[-1].keep.tolist() == [9]
