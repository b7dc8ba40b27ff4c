"""Setting a monitor's threshold from labelled texts."""

import math
import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.folds import assign_folds
from steerline_data.generating import Monitor
from steerline_data.prompt import Prompt

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Calibration:
    """A threshold set on half of the texts, and how the monitor, with any `below`, does on the other half."""

    monitor: Monitor
    auroc: float
    false_alarm_rate: float  # the share of held-out negative texts that trip the monitor
    hit_rate: float  # and of the positive ones
    positives: int  # held out
    negatives: int


def without_the_sink(readings: "pl.LazyFrame") -> "pl.LazyFrame":
    """Drops the readings at position 0, which would be every text's top or bottom, unless a text has no other."""
    import polars as pl

    elsewhere = pl.col("position") != 0
    return readings.filter(elsewhere | ~elsewhere.any().over("row"))


def split(
    prompts: Sequence[Prompt], labels: Iterable[bool], groups: Iterable[Hashable] | None, rate: float, seed: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which texts are positive, and which are held out. Copies of a text, and a group's members, stay together."""
    given, grouped = list(labels), list(range(len(prompts)) if groups is None else groups)
    if not len(given) == len(grouped) == len(prompts) or not all(label in (True, False) for label in given):
        raise SteerlineError("positive needs True or False for each prompt, and groups, if given, one value for each")
    if not 0 < rate < 1:
        raise SteerlineError(f"false_alarm_rate must be between 0 and 1, not {rate}")
    keys = [(prompt.content(), (group,)) for prompt, group in zip(prompts, grouped, strict=True)]
    positive, held_out = np.array(given, bool), assign_folds(keys, 2, seed) == 1
    found, needed = int((~held_out & ~positive).sum()), math.ceil(1 / rate - 1e-9) - 1
    if found < needed:
        raise SteerlineError(
            f"a false-alarm rate of {rate} needs {needed} negative texts in the half that sets the threshold, and it "
            f"has {found}; add negative texts, or allow a higher rate"
        )
    if len(set(positive[held_out])) < 2:
        raise SteerlineError("the held-out half lacks positive or negative texts; add more of both")
    return positive, held_out


def calibrate(
    monitor: Monitor,
    lowest: NDArray[np.floating],
    highest: NDArray[np.floating],
    positive: NDArray[np.bool_],
    held_out: NDArray[np.bool_],
    rate: float,
) -> Calibration:
    """Sets `above` from each text's lowest and highest reading. A text that trips `below` trips at any threshold."""
    floor = -math.inf if monitor.below is None else monitor.below
    scores = np.where(lowest.astype(float) < floor, math.inf, highest.astype(float))
    # A new negative is as likely to fall in any of the n + 1 gaps, so this rank keeps its chance of an alarm under the
    # rate, where the plain quantile would not.
    setting = ~held_out & ~positive
    negatives = np.sort(scores[setting])
    threshold = float(negatives[len(negatives) - math.floor(rate * (len(negatives) + 1) + 1e-9)])
    if threshold == math.inf:
        threshold = float(highest[setting].max())
        warnings.warn(
            f"below={monitor.below:g} alone trips on {np.isinf(negatives).mean():.0%} of the negative texts, so no "
            f"`above` can keep the false-alarm rate to {rate:g}; lower it, or leave it out",
            stacklevel=1,
        )
    high, low = scores[held_out & positive], np.sort(scores[held_out & ~positive])
    beaten = (low.searchsorted(high, "left") + low.searchsorted(high, "right")) / 2  # a tie counts half
    return Calibration(
        monitor=replace(monitor, above=threshold),
        auroc=float(beaten.mean() / len(low)),
        false_alarm_rate=float((low > threshold).mean()),
        hit_rate=float((high > threshold).mean()),
        positives=len(high),
        negatives=len(low),
    )
