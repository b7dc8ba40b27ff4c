"""The next batch is planned while this one runs, as if this one's keys and values were in the pool already."""

import numpy as np
import pytest
from test_prefix_cache import CHOICES, STEMS, TOKEN_BYTES, assert_same

import steerline as sl
from steerline_server.engines.planner.trees import Trees
from steerline_server.engines.torch.shared import path as shared
from steerline_server.scheduling.chunks import Usage
from support.in_process import InProcess


def test_a_batch_that_is_planned_ahead_is_planned_once_and_repeats_no_unsteered_row(tiny_model, vectors, monkeypatch):
    served, cold, plans = InProcess(tiny_model(), vectors), InProcess(tiny_model(), vectors), []
    first, second = ([served.item(STEMS[0], [[], [sl.Steer(name, [1])]], CHOICES[:1])] for name in "ab")
    expected = cold.run(second)
    monkeypatch.setattr(shared, "make_plan", lambda *args, made=shared.make_plan: plans.append(1) or made(*args))
    served.engine.run(first, lambda: None, lambda: second)
    assert len(plans) == 2
    assert_same(served.run(second), expected)
    assert len(plans) == 2
    assert served.work == 24 * 2 / 4  # the steered rows, through two of the four layers


def test_a_batch_with_a_nan_leaves_nothing_for_the_one_that_was_planned_on_it(tiny_model, vectors):
    served, cold = InProcess(tiny_model(), vectors), InProcess(tiny_model(), vectors)
    overflowing = served.item(STEMS[0], [[sl.Steer("a", [0], alpha=1e30, positions="5")]], CHOICES)
    second = [served.item(STEMS[0], [[sl.Steer("b", [1], positions="last")]], CHOICES)]
    [output, _], _ = served.engine.run(
        [overflowing, served.item(STEMS[0], choices=CHOICES)], lambda: None, lambda: second
    )
    assert not output.is_finite()
    assert served.engine.cache_info().used_bytes == 0
    assert_same(served.run(second), cold.run(second))


def test_cells_that_are_replaced_are_freed_though_a_batch_is_always_open(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    batches = [[served.item(STEMS[0], layers=[layer], positions=[23])] for layer in (0, 1, 2, 3, 3, 3)]
    for batch, following in zip(batches, batches[1:], strict=False):  # noqa: RUF007
        served.engine.run(batch, lambda: None, lambda following=following: following)
    assert served.engine.cache_info().used_bytes == 24 * TOKEN_BYTES


def test_the_scheduler_hands_over_each_following_batch(tiny_model, vectors, monkeypatch):
    served, cold, ahead = InProcess(tiny_model(), vectors), InProcess(tiny_model(), vectors), []
    served.engine.batch_tokens, run = 50, served.engine.run
    items = [served.item([at, *STEMS[0]], choices=CHOICES) for at in range(2, 10)]
    monkeypatch.setattr(
        served.engine, "run", lambda items, pause, then: run(items, pause, lambda: ahead.append(then()) or ahead[-1])
    )

    async def work(scheduler):
        return [output async for some in scheduler.run(items, Usage()) for output in some]

    assert_same(served.scheduled(work), cold.run(items))
    assert any(ahead)


@pytest.mark.parametrize("seed", range(20))
def test_the_arithmetic_on_trees_equals_a_walk(seed):
    rng = np.random.default_rng(seed)
    parent = np.array([rng.choice([row - 1, rng.integers(-3, row)], p=[0.7, 0.3]) for row in range(60)])
    values, order = rng.integers(99, size=60), []

    def walk(row):
        order.append(row)
        return [row, *(below for child in np.flatnonzero(parent == row) for below in walk(child))]

    roots = {root: walk(root) for root in sorted(np.flatnonzero(parent < 0), key=parent.__getitem__)}
    trees, largest = Trees(parent), values.copy()
    numbers, sizes = trees.depth_first()
    assert np.argsort(numbers).tolist() == order
    trees.raise_ancestors(largest)
    assert list(zip(sizes, largest, strict=True)) == [(len(its), values[its].max()) for its in map(walk, range(60))]
    assert all((trees.of_root(values)[rows] == values[root]).all() for root, rows in roots.items())
