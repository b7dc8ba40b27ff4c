"""The next batch is planned while this one runs, as if this one's keys and values were in the pool already."""

from itertools import pairwise
from unittest.mock import Mock

import steerline as sl
from steerline_server.engines.base import never_pause
from steerline_server.engines.torch.shared import path as shared
from steerline_server.scheduling.chunks import Usage
from support.in_process import InProcess
from support.pools import (
    CHOICES,
    STEMS,
    TOKEN_BYTES,
    assert_same_outputs,
)


def test_a_batch_that_is_planned_ahead_is_planned_once_and_repeats_no_unsteered_row(tiny_model, vectors, monkeypatch):
    served = InProcess(tiny_model(), vectors)
    first = [served.item(STEMS[0], [[], [sl.Steer("a", [1])]], CHOICES[:1])]
    second = [served.item(STEMS[0], [[], [sl.Steer("b", [1])]], CHOICES[:1])]
    expected = InProcess(tiny_model(), vectors).run(second)
    make_plan = Mock(wraps=shared.make_plan)
    monkeypatch.setattr(shared, "make_plan", make_plan)

    served.engine.run(first, never_pause, following=lambda: second)
    assert make_plan.call_count == 2
    assert_same_outputs(served.run(second), expected)
    assert make_plan.call_count == 2
    assert served.work == 24 * 2 / 4  # the steered rows, through two of the four layers


def test_a_batch_with_a_nan_leaves_nothing_for_the_one_that_was_planned_on_it(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    overflowing = served.item(STEMS[0], [[sl.Steer("a", [0], alpha=1e30, positions="5")]], CHOICES)
    first = [overflowing, served.item(STEMS[0], choices=CHOICES)]
    second = [served.item(STEMS[0], [[sl.Steer("b", [1], positions="last")]], CHOICES)]

    outputs = served.engine.run(first, never_pause, following=lambda: second).outputs
    assert not outputs[0].is_finite()
    assert served.engine.cache_info().used_bytes == 0
    assert_same_outputs(served.run(second), InProcess(tiny_model(), vectors).run(second))


def test_slots_that_are_replaced_are_freed_though_a_batch_is_always_open(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    batches = [[served.item(STEMS[0], layers=[layer], positions=[23])] for layer in (0, 1, 2, 3, 3, 3)]
    for batch, following in pairwise(batches):
        served.engine.run(batch, never_pause, following.copy)
    assert served.engine.cache_info().used_bytes == 24 * TOKEN_BYTES


def test_the_scheduler_hands_over_each_following_batch(tiny_model, vectors, monkeypatch):
    served = InProcess(tiny_model(), vectors)
    served.engine.batch_tokens = 50
    items = [served.item([token, *STEMS[0]], choices=CHOICES) for token in range(2, 10)]
    run = served.engine.run
    handed_over = []

    def watched_run(items, pause, following):
        def watched_following():
            handed_over.append(following())
            return handed_over[-1]

        return run(items, pause, watched_following)

    async def work(scheduler):
        return [output async for outputs in scheduler.run(items, Usage()) for output in outputs]

    monkeypatch.setattr(served.engine, "run", watched_run)
    assert_same_outputs(served.scheduled(work), InProcess(tiny_model(), vectors).run(items))
    assert any(handed_over)
