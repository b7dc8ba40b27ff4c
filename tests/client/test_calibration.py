"""A calibration's figures are those of the monitor that it returns."""

from contextlib import nullcontext

import numpy as np
import pytest

import steerline as sl
from steerline.calibration import split

WORDS = ["the", "cat", "sat", "on", "mat", "dog", "ran", "park", "Yes", "No"]


@pytest.mark.parametrize(("share_below", "within_rate"), [(0.1, True), (0.6, False)])
def test_a_kept_below_counts_in_the_rates(client, vectors, share_below, within_rate):
    rng = np.random.default_rng(0)
    prompts = [sl.Prompt(" ".join(rng.choice(WORDS, 6))) for _ in range(160)]
    table = client.capture(prompts, layers=2, positions="1:", project=["a"], vectors=vectors).scan().collect()
    readings = [table.filter(row=row)["projection"].to_list() for row in range(len(prompts))]
    positive, held_out = split(prompts, np.arange(160) % 4 == 0, groups=None, rate=0.25, seed=0)
    below = float(np.quantile([min(text) for text in readings], share_below))

    expected_warning = nullcontext() if within_rate else pytest.warns(UserWarning, match="alone trips on")
    with expected_warning:
        calibration = client.calibrate(
            prompts, positive, sl.Monitor("a", 2, below=below), positions="1:", false_alarm_rate=0.25, vectors=vectors
        )
    trips = np.array([any(map(calibration.monitor.trips, text)) for text in readings])
    assert calibration.monitor.below == below
    assert calibration.false_alarm_rate == trips[held_out & ~positive].mean()
    assert calibration.hit_rate == trips[held_out & positive].mean()
    assert (trips[~held_out & ~positive].mean() <= 0.25) == within_rate


def test_position_0_sets_no_threshold_unless_it_is_named(client, vectors):
    rng = np.random.default_rng(0)
    prompts = [[int(first), 7] for first in rng.permutation(300)[:40]]

    def above(positions):
        asked = {"positions": positions, "false_alarm_rate": 0.25, "vectors": vectors}
        return client.calibrate(prompts, np.arange(40) % 2 == 0, sl.Monitor("a", 2), **asked).monitor.above

    assert above("all") == pytest.approx(above("1:"), abs=1e-4)
    assert above("0:") > above("1:") + 1e-2
