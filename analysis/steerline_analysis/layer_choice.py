"""Choosing the layer to test, on the half of the families that the test never sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.inference import Floats
from steerline_analysis.steering import PUSHES, SIGN
from steerline_analysis.study_file import StudyFile


@dataclass(frozen=True)
class LayerChoice:
    table: pl.DataFrame
    """`layer`, the `weakest` factor's effect, the largest `placebo` and `random` effects, `score`, `qualifies`."""
    best: int | None
    zone: list[int]
    """The contiguous qualifying layers around the best."""
    weakest: float
    """The weakest factor's effect at the best layer."""


def choose_layer(spec: StudyFile, scan: Mapping[str, pl.DataFrame], random: Mapping[str, pl.DataFrame]) -> LayerChoice:
    """`scan` and `random` hold, for each push, the item shifts of the choosing families."""
    layers = np.unique(scan["amplify"]["layer"].to_numpy())
    factors = _effects(scan, spec.factor_names)  # [concepts, pushes, layers]
    weakest = factors.mean(axis=1).min(axis=0)
    placebo = np.zeros(len(layers))
    if spec.placebos:
        placebo = np.abs(_effects(scan, spec.placebo_names)).mean(axis=1).max(axis=0)
    chance = np.abs(_effects(random, random["amplify"]["concept"].unique().to_list())).mean(axis=1).max(axis=0)

    qualifies = (factors > 0).all(axis=(0, 1))
    if spec.settings.best_layer == "specific":
        score = weakest - placebo
        qualifies = qualifies & (weakest > np.maximum(placebo, chance))
    else:
        score = factors.mean(axis=(0, 1))
    table = pl.DataFrame(
        {
            "layer": layers,
            "weakest": weakest,
            "placebo": placebo,
            "random": chance,
            "score": score,
            "qualifies": qualifies,
        }
    )
    if not np.any(qualifies):
        return LayerChoice(table, None, [], np.nan)
    best = int(np.argmax(np.where(qualifies, score, -np.inf)))
    runs = np.split(layers[qualifies], np.flatnonzero(np.diff(layers[qualifies]) > 1) + 1)
    zone = next(run.tolist() for run in runs if layers[best] in run)
    return LayerChoice(table, int(layers[best]), zone, float(weakest[best]))


def _effects(shifts: Mapping[str, pl.DataFrame], concepts: Sequence[str]) -> Floats:
    """Mean shifts, signed so that a move in the intended direction is positive."""
    means = {kind: shifts[kind].group_by("concept", "layer").agg(pl.mean("shift")).sort("layer") for kind in PUSHES}
    return np.array(
        [[SIGN[kind] * means[kind].filter(concept=name)["shift"].to_numpy() for kind in PUSHES] for name in concepts]
    )
