"""Phase I: a concept's direction at every layer, and how well it reads held-out pairs (eq. 1-2).

v = unit(mean over the kept pairs of (h_positive - h_negative))
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.statistics.inference import Flags, Floats, Integers, share_of
from steerline_analysis.study.file import PairFilter
from steerline_data.errors import SteerlineError
from steerline_data.folds import Fold, held_out_predictions, split_by_fold


@dataclass(frozen=True)
class Extraction:
    directions: Floats
    """[layers, hidden], unit rows from all kept pairs; a zero row where the two sides do not differ."""
    hits: Flags
    """[pairs, trained layer, tested layer]: whether the held-out pair's positive projects higher."""
    accuracy: pl.DataFrame
    """`layer`, `accuracy` (all held-out pairs) with `low` and `high`, and `accuracy_kept` (the paper's figure)."""


def filter_pairs(log_odds: Floats, rule: PairFilter) -> Flags:
    """Returns which pairs the model labels rightly, from the positive label's `log_odds` [pairs, 2 sides]."""
    positive, negative = log_odds.T
    if rule == "ranked":
        return np.asarray(positive > negative)
    if rule == "strict":
        return np.asarray((positive > 0) & (negative < 0))
    return np.ones(len(log_odds), dtype=np.bool_)


def extract_directions(differences: Floats, kept: Flags, folds: Integers) -> Extraction:
    """Returns phase I's direction at every layer, and its held-out accuracy.

    `differences` [pairs, layers, hidden] is each pair's positive state minus its negative state. `kept` and `folds`
    are [pairs].

    Only `kept` pairs train a direction, but every pair is tested: the model's own answer leaks the label, so filtering
    the held-out pairs too would find accuracy in noise.
    """
    pairs, layers, hidden = differences.shape
    if len(np.unique(folds[kept])) < 2:
        raise SteerlineError(f"{kept.sum()} of {pairs} pairs are kept, and cross-validation needs some in two folds")
    splits = split_by_fold(folds)
    # Each fold's sum [layers, hidden] is taken once. A direction is then made from sums, and not from the pairs again.
    totals = [differences[kept & fold.held_out].sum(axis=0, dtype=np.float64) for fold in splits]

    def held_out_hits(fold: Fold) -> Flags:
        training_totals = [total for number, total in enumerate(totals) if number != fold.number]
        trained = unit_rows(np.sum(training_totals, axis=0)).astype(differences.dtype)  # [layers, hidden]
        projections = differences[fold.held_out].reshape(-1, hidden) @ trained.T
        by_tested_layer = projections.reshape(-1, layers, layers)  # [held-out pairs, tested layer, trained layer]
        return np.asarray(by_tested_layer.transpose(0, 2, 1) > 0)

    hits = held_out_predictions(splits, held_out_hits)
    return Extraction(unit_rows(np.sum(totals, axis=0)), hits, _accuracy_table(hits, kept))


def same_layer_hits(hits: Flags) -> Floats:
    """Returns [pairs, layers]: 1 where the direction that was trained at a layer reads the pair rightly there."""
    return np.diagonal(hits, axis1=1, axis2=2).astype(np.float64)


def unit_rows(vectors: Floats) -> Floats:
    """Returns `vectors` [..., hidden] at unit length. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 0, norms, 1))


def _accuracy_table(hits: Flags, kept: Flags) -> pl.DataFrame:
    correct = same_layer_hits(hits)
    accuracy = share_of(correct)
    return pl.DataFrame(
        {
            "layer": np.arange(correct.shape[1]),
            "accuracy": accuracy.value,
            "accuracy_kept": correct[kept].mean(axis=0),
            "low": accuracy.low,
            "high": accuracy.high,
        }
    )
