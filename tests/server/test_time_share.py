"""How urgent calls and bulk work share the engine's time, on a made-up clock."""

from typing import NamedTuple

import numpy as np
import pytest

from steerline_server.scheduling.time_share import BURST_SECONDS, TimeShare

PAUSE = 1 / 64  # seconds between the points at which bulk work can be interrupted


class UrgentCall(NamedTuple):
    gap: float  # seconds from the end of the call before it to its arrival
    seconds: float  # that it runs for


def waits(share, calls, now=0.0):
    """Returns how long each call waits for bulk work."""
    waited = []
    for call in calls:
        arrival = now + call.gap
        start = arrival
        while not share.may_cut_in(start):
            start += PAUSE
        waited.append(start - arrival)
        now = start + call.seconds
        share.count_urgent(start, now)
    return waited


def test_a_burst_does_not_wait_and_a_rest_earns_another():
    after_a_rest = UrgentCall(gap=BURST_SECONDS, seconds=BURST_SECONDS / 4)
    at_once = UrgentCall(gap=0, seconds=BURST_SECONDS / 4)
    burst = [after_a_rest, at_once, at_once, at_once]
    assert waits(TimeShare(), burst * 3) == [0] * 12


@pytest.mark.parametrize("rest", [0, 3600])
def test_bulk_work_gets_a_third_of_the_time_under_endless_calls_however_long_they_rested(rest):
    lengths = np.random.default_rng(0).uniform(0.05, 0.5, 500)
    calls = [UrgentCall(gap=0, seconds=0.1), UrgentCall(gap=rest, seconds=0.1)]
    calls += [UrgentCall(gap=0, seconds=length) for length in lengths]
    bulk_seconds = sum(waits(TimeShare(), calls))
    assert bulk_seconds == pytest.approx((lengths.sum() - BURST_SECONDS) / 2, abs=0.25)


def test_an_hour_alone_is_not_owed_to_bulk_work_that_comes_later():
    share = TimeShare()
    for second in range(3600):
        share.count_urgent(second, second + 1)
    assert waits(share, [UrgentCall(gap=0, seconds=1)], now=3600) == [0.5]
