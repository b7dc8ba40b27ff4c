"""The ways of saving work, counted in rows that pass through each layer."""

import pytest

from steerline_data.sites import Site
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.planner.phases import make_plan
from steerline_server.engines.planner.plan import NOTHING_CACHED
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.states import Activations, States
from steerline_server.engines.torch.shared.layer_rows import embedded_rows, layer_rows
from support.edits import edit

LAYERS = 4
TEN = tuple(range(10))
ONE_TOKEN = Choices(((7,), (8,)))


def item(tokens=TEN, cases=((),), readout=ONE_TOKEN):
    return Item(tokens, CaseList(cases), (readout,))


def each_layers_rows(*items):
    plan = make_plan(items, [NOTHING_CACHED] * len(items), LAYERS)
    layers = []
    present = embedded_rows(plan)
    for layer in range(plan.last_kv.max() + 1):
        layers.append(layer_rows(plan, layer, present))
        present = layers[-1].leaving
    return layers


def rows_by_layer(*items):
    return [len(rows.running) for rows in each_layers_rows(*items)]


def test_prompts_share_their_prefix_and_duplicates_cost_nothing():
    prompts = [TEN, TEN, (*TEN[:6], 50, 51), (99,)]
    assert rows_by_layer(*map(item, prompts)) == [10 + 2 + 1] * 4


def test_choices_share_their_prompt_and_their_own_beginnings():
    choices = Choices(((1, 2, 3), (1, 2, 4), (1, 5), (6,)))
    assert rows_by_layer(item(readout=choices)) == [10 + 2] * 4


@pytest.mark.parametrize(("positions", "forked"), [("last", 1), ("answer", 1), ("7:", 3), ("4", 6), ("all", 10)])
def test_a_steer_forks_after_its_layer_and_from_its_first_position(positions, forked):
    cases = [(), (edit(1, positions),)]
    assert rows_by_layer(item(cases=cases)) == [10, 10, 10 + forked, 10 + forked]


def test_unsteered_rows_that_nobody_reads_end_at_the_fork():
    assert rows_by_layer(item(cases=[(edit(0, "all"), edit(2, "all"))])) == [10] * 4


def test_cases_share_the_steering_that_they_begin_with():
    cases = [(edit(0, "all"), edit(2, "last", alpha)) for alpha in (1, 2, 3)]
    assert rows_by_layer(item(cases=cases)) == [10, 10, 10, 9 + 3]


def test_a_capture_stops_at_its_deepest_layer_and_its_last_position():
    shallow = item(readout=States((Site(1),), [4], Activations(2)))
    deep = item((50, 51), readout=States((Site(2),), [1], Activations(2)))
    assert rows_by_layer(shallow, deep) == [5 + 2, 5 + 2, 2]


def test_only_rows_that_are_read_attend_in_the_last_layer():
    assert each_layers_rows(item())[-1].attending.rows.tolist() == [9]
