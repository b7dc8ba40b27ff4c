"""The interchange: how much of what a factor's sentence does is done by a push on that sentence's tokens.

    dose   = (mean state of the high sentences - mean state of the low ones) . the factor's direction
    up     = the answer to the low vignette, with the push added - its answer without
    down   = the answer to the high vignette - its answer with the push subtracted
    effect = the answer to the high vignette - the answer to the low one
    share  = mean of up or down / mean effect

So a push that does what the sentence does has a share of 1, both ways.

A table of *shifts* has a row for each family and `way` (up or down), with its `shift` and the family's `effect`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.statistics.inference import Floats, Interval, IntervalWithP, mean_of, ratio_of_means, share_of

UP = "up"
DOWN = "down"
WAYS = (UP, DOWN)
SCREENED_LAYERS = 8
NO_SHARE = Interval(value=np.nan, low=np.nan, high=np.nan)


@dataclass(frozen=True)
class Response:
    """What one push and the real sentence do to one question's answer. The arrays are [families], in one order."""

    families: list[str]
    shift: Floats
    effect: Floats

    @classmethod
    def of(cls, shifts: pl.DataFrame) -> "Response":
        """Takes a table of shifts. A family that was pushed both ways counts once, with its mean."""
        by_family = shifts.group_by("family").agg(pl.mean("shift", "effect")).sort("family")
        return cls(by_family["family"].to_list(), by_family["shift"].to_numpy(), by_family["effect"].to_numpy())

    @property
    def sign(self) -> int:
        """-1 if the sentence lowers the answer on average, and otherwise 1."""
        return -1 if self.effect.mean() < 0 else 1

    def sentence_effect(self) -> Interval:
        effect = mean_of(self.effect)
        return Interval(value=float(effect.value), low=float(effect.low), high=float(effect.high))


def screened_layers(usable: Sequence[int]) -> list[int]:
    """Returns the middle layer of each of eight equal bands: of 32 layers, these are 2, 6, ... 30."""
    middles = (np.arange(SCREENED_LAYERS) + 0.5) / SCREENED_LAYERS
    return sorted({usable[int(middle * len(usable))] for middle in middles})


def strongest_layer(shifts: pl.DataFrame) -> int:
    """Returns the `layer` at which a push moves the rating furthest the way that the sentence moves it."""
    sentence_sign = Response.of(shifts).sign
    by_layer = shifts.group_by("layer").agg(pl.mean("shift")).sort("layer")
    strongest = np.argmax(sentence_sign * by_layer["shift"].to_numpy())
    return int(by_layer["layer"][int(strongest)])


def held_out_accuracy(differences: Floats) -> IntervalWithP:
    """Returns the share of the pairs' `differences` [pairs, hidden] that point along the sum of all the others."""
    others = differences.sum(axis=0) - differences
    hits = (differences * others).sum(axis=1) > 0
    return share_of(hits.astype(np.float64)).as_dict()


def sentence_matters(response: Response, least_effect: float) -> bool:
    """Returns whether the sentence moves the answer enough to divide by: by `least_effect`, and beyond chance."""
    if len(response.families) < 2:
        return False
    effect = response.sentence_effect()
    excludes_zero = effect["low"] > 0 or effect["high"] < 0
    return excludes_zero and abs(effect["value"]) >= least_effect


def share(response: Response, least_effect: float) -> Interval:
    if not sentence_matters(response, least_effect):
        return NO_SHARE
    return ratio_of_means(response.shift, response.effect)


def lead(own: Response, rival: Response, least_effect: float) -> Interval:
    """Returns one push's share less a rival's, paired by family. The rival counts whichever way it moves the answer."""
    assert own.families == rival.families
    if not sentence_matters(own, least_effect):
        return NO_SHARE
    leads = [ratio_of_means(own.shift - sign * rival.shift, own.effect) for sign in (1, -1)]
    return _bound_by_bound(min, leads)


def excess(on_control: Response, on_target: Response, least_effect: float) -> Interval:
    """Returns how much further a push moves a control question than the sentence does, or against the sentence's way.

    The sentence may well leave a control question where it is, so the unit is its effect on the target's rating.
    """
    assert on_control.families == on_target.families
    if not sentence_matters(on_target, least_effect):
        return NO_SHARE
    unit = on_target.sign * on_target.effect
    beyond_the_sentence = on_control.sign * (on_control.shift - on_control.effect)
    against_the_sentence = -on_control.sign * on_control.shift
    excesses = [ratio_of_means(beyond_the_sentence, unit), ratio_of_means(against_the_sentence, unit)]
    return _bound_by_bound(max, excesses)


def _bound_by_bound(pick: Callable[[list[float]], float], intervals: Sequence[Interval]) -> Interval:
    """Returns the interval of the least or the greatest of some estimates.

    Their least is wholly above a bound only if each of them is, and is wholly below it as soon as one is.
    """
    return Interval(
        value=pick([interval["value"] for interval in intervals]),
        low=pick([interval["low"] for interval in intervals]),
        high=pick([interval["high"] for interval in intervals]),
    )
