"""Choosing the layer to test, on the half of the families that the test never sees.

An effect is a mean shift of the rating, signed so that a move in the push's intended direction is positive.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.phases.specificity import rival_signs
from steerline_analysis.phases.steering import PUSHES, SIGN
from steerline_analysis.statistics.inference import Floats
from steerline_analysis.study.file import StudyFile

ByPush = Mapping[str, pl.DataFrame]
"""For each push, the `vignette_shifts` of the choosing families."""

_SMALLEST_RIVAL = 1e-12
"""Keeps a ratio finite where no rival moves the rating."""


@dataclass(frozen=True)
class LayerChoice:
    table: pl.DataFrame
    """`layer`; the `weakest` factor's effect; the largest `placebo`, `matched` placebo's and `random` effects; the
    least `margin` of a factor over its own effects on the control questions; `score`, `closeness` and `qualifies`."""
    best: int | None
    tested: int
    """The best layer or, if none qualifies, the one that came closest."""
    zone: list[int]
    """The contiguous qualifying layers around the best."""
    weakest: float
    """The weakest factor's effect at the tested layer."""


def choose_layer(
    spec: StudyFile,
    scan: ByPush,
    random: ByPush,
    matched: ByPush | None,
    controls: Mapping[str, ByPush],
    least_effect: float,
) -> LayerChoice:
    """Returns the qualifying layer with the highest score, by the study's `best_layer` rule.

    `scan`, `random` and `matched` have the shifts of the terms, of random directions and of the matched placebos.
    `controls` has the factors' shifts under each control question that was asked at every layer.
    Under `specific`, a layer qualifies only if every factor's effect is over `least_effect`.
    """
    layers = np.unique(scan["amplify"]["layer"].to_numpy())
    by_push = _effects(scan, spec.factor_names)  # [factors, pushes, layers]
    effect = by_push.mean(axis=1)  # [factors, layers]
    on_controls = _largest_on_controls(spec, controls, len(layers))  # [factors, layers]
    # Each of these is [layers].
    weakest = effect.min(axis=0)
    of_placebos = _largest(scan, spec.placebo_names) if spec.placebos else np.zeros(len(layers))
    of_matched = _largest(matched, spec.matched_names) if matched else np.full(len(layers), np.nan)
    of_random = _largest(random, random["amplify"]["concept"].unique().to_list())
    moves_both_ways = np.asarray((by_push > 0).all(axis=(0, 1)))

    if spec.settings.best_layer == "specific":
        rival = np.fmax(on_controls, np.fmax(of_placebos, of_matched))  # [factors, layers]; fmax passes over NaN
        score = (effect - rival).min(axis=0)
        qualifies = moves_both_ways & (score > 0) & (weakest > of_random) & (weakest > least_effect)
        # A ratio, since by a difference the closest layer would be one at which nothing moves at all.
        to_beat = np.maximum(rival, of_random).clip(min=max(least_effect, _SMALLEST_RIVAL))
        closeness = (effect / to_beat).min(axis=0)
    else:
        score = effect.mean(axis=0)
        qualifies = moves_both_ways
        closeness = by_push.min(axis=(0, 1))
    table = pl.DataFrame(
        {
            "layer": layers,
            "weakest": weakest,
            "placebo": of_placebos,
            "random": of_random,
            "score": score,
            "qualifies": qualifies,
            "matched": of_matched,
            "margin": (effect - on_controls).min(axis=0),
            "closeness": closeness,
        }
    ).fill_nan(None)

    if not qualifies.any():
        closest = np.argmax(closeness)
        return LayerChoice(table, best=None, tested=int(layers[closest]), zone=[], weakest=float(weakest[closest]))
    highest = np.argmax(np.where(qualifies, score, -np.inf))
    best = int(layers[highest])
    zone = _contiguous_around(best, layers[qualifies].tolist())
    return LayerChoice(table, best=best, tested=best, zone=zone, weakest=float(weakest[highest]))


def _contiguous_around(layer: int, qualifying: Sequence[int]) -> list[int]:
    first = last = layer
    while first - 1 in qualifying:
        first -= 1
    while last + 1 in qualifying:
        last += 1
    return list(range(first, last + 1))


def _largest_on_controls(spec: StudyFile, controls: Mapping[str, ByPush], layers: int) -> Floats:
    """Returns each factor's largest effect [factors, layers] on a control question, or NaN if none was asked."""
    largest: Floats = np.full((len(spec.factors), layers), np.nan)
    for question, shifts in controls.items():
        effects = _effects(shifts, spec.factor_names)
        signs = rival_signs(spec.question_kinds[question])
        counted = np.max([sign * effects for sign in signs], axis=0)  # [factors, pushes, layers]
        largest = np.fmax(largest, counted.mean(axis=1))
    return largest


def _largest(shifts: ByPush, concepts: Sequence[str]) -> Floats:
    """Returns the largest effect [layers] of directions that should have none, whichever way they move the rating."""
    return np.asarray(np.abs(_effects(shifts, concepts)).mean(axis=1).max(axis=0))


def _effects(shifts: ByPush, concepts: Sequence[str]) -> Floats:
    """Returns the effects [concepts, pushes, layers]."""
    by_push = []
    for push in PUSHES:
        means = shifts[push].group_by("concept", "layer").agg(pl.mean("shift")).sort("layer")
        by_push.append([SIGN[push] * means.filter(concept=concept)["shift"].to_numpy() for concept in concepts])
    return np.stack(by_push, axis=1)
