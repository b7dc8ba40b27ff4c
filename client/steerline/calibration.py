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
from steerline_data.specs import CaptureSpec

if TYPE_CHECKING:
    import polars as pl

_ROUNDING = 1e-9
"""Keeps a count that is whole, but for rounding, from being taken up or down to the next."""


@dataclass(frozen=True)
class Calibration:
    """A threshold set on half of the texts, and how the monitor, with any `below`, does on the other half."""

    monitor: Monitor
    auroc: float
    false_alarm_rate: float  # the share of held-out negative texts that trip the monitor
    hit_rate: float  # the share of held-out positive texts that do
    positives: int  # how many positive texts were held out
    negatives: int  # and how many negative ones


def capture_for(monitor: Monitor, states: CaptureSpec) -> CaptureSpec:
    """Returns the capture that reads these states as the monitor does."""
    if monitor.vector is None or monitor.layer is None:
        return replace(states, encode=monitor.sae)
    return replace(states, layers=monitor.layer, project=[monitor.vector], site=monitor.site, heads=monitor.heads)


def reading_of(monitor: Monitor) -> "pl.Expr":
    """Returns the monitor's reading in each row of that capture. A row lists only its active features."""
    import polars as pl

    if monitor.feature is None:
        return pl.col("projection")
    # The feature's place in the row's list, which is null where it is not active.
    place = pl.col("features").list.eval(pl.element().index_of(monitor.feature)).list.first()
    return pl.col("activations").list.get(place).fill_null(0)


def without_the_sink(readings: "pl.LazyFrame") -> "pl.LazyFrame":
    """Drops the readings at position 0, which would be every text's top or bottom, unless a text has no other."""
    import polars as pl

    elsewhere = pl.col("position") != 0
    return readings.filter(elsewhere | ~elsewhere.any().over("row"))


def split(
    prompts: Sequence[Prompt], labels: Iterable[bool], groups: Iterable[Hashable] | None, rate: float, seed: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns which texts are positive, and which are held out. Copies of a text, and a group, stay together."""
    labels = list(labels)
    groups = list(range(len(prompts)) if groups is None else groups)
    if not len(labels) == len(groups) == len(prompts) or not all(label in (True, False) for label in labels):
        raise SteerlineError("positive needs True or False for each prompt, and groups, if given, one value for each")
    if not 0 < rate < 1:
        raise SteerlineError(f"false_alarm_rate must be between 0 and 1, not {rate}")
    positive = np.array(labels, bool)
    # A group is wrapped so that it never equals a text.
    keys = [(prompt.content(), (group,)) for prompt, group in zip(prompts, groups, strict=True)]
    held_out = assign_folds(keys, 2, seed) == 1
    negatives = int((~held_out & ~positive).sum())
    needed = math.ceil(1 / rate - _ROUNDING) - 1
    if negatives < needed:
        raise SteerlineError(
            f"a false-alarm rate of {rate} needs {needed} negative texts in the half that sets the threshold, and it "
            f"has {negatives}; add negative texts, or allow a higher rate"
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
    """Sets `above` from each text's lowest and highest reading, and returns how it does. The arrays are [texts]."""
    scores = highest.astype(float)
    if monitor.below is not None:
        scores[lowest.astype(float) < monitor.below] = math.inf  # such a text trips at any threshold
    sets_threshold = ~held_out & ~positive
    threshold = _threshold_for_rate(scores[sets_threshold], rate)
    if threshold == math.inf:
        threshold = float(highest[sets_threshold].max())
        warnings.warn(
            f"below={monitor.below:g} alone trips on {np.isinf(scores[sets_threshold]).mean():.0%} of the negative "
            f"texts, so no `above` can keep the false-alarm rate to {rate:g}; lower it, or leave it out",
            stacklevel=1,
        )
    positives = scores[held_out & positive]
    negatives = scores[held_out & ~positive]
    return Calibration(
        monitor=replace(monitor, above=threshold),
        auroc=_auroc(positives, negatives),
        false_alarm_rate=float((negatives > threshold).mean()),
        hit_rate=float((positives > threshold).mean()),
        positives=len(positives),
        negatives=len(negatives),
    )


def _threshold_for_rate(negatives: NDArray[np.float64], rate: float) -> float:
    """Returns the score that a new negative text exceeds with a chance of at most `rate`.

    Such a text is as likely to fall in any of the n + 1 gaps between the n scores, which a plain quantile ignores.
    """
    gaps_above = math.floor(rate * (len(negatives) + 1) + _ROUNDING)
    return float(np.sort(negatives)[len(negatives) - gaps_above])


def _auroc(positives: NDArray[np.float64], negatives: NDArray[np.float64]) -> float:
    """Returns the chance that a positive text scores above a negative one. A tie counts half, at infinity too."""
    ordered = np.sort(negatives)
    beaten = (ordered.searchsorted(positives, "left") + ordered.searchsorted(positives, "right")) / 2
    return float(beaten.mean() / len(negatives))
