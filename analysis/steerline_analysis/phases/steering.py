"""Phase IV: the low and high sets, and the shifts in their ratings under steering (eq. 5-7).

amplify, on the low set          h + alpha * pure_t
suppress, on the high set        h - alpha * pure_t
knockout, on the high set        h - (h . pure_t) * pure_t
mean_knockout, on the high set   h - ((h - mean of h) . pure_t) * pure_t
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.statistics.inference import Estimate, sign_flip
from steerline_analysis.study.file import Rating, StudySettings
from steerline_data.errors import SteerlineError

SIGN = {"amplify": 1, "suppress": -1, "knockout": -1, "mean_knockout": -1}
"""The way in which each intervention on a factor should move the rating."""
PUSHES = ("amplify", "suppress")
SCANNED = (*PUSHES, "knockout")
"""The paper's interventions, which are tried at every layer."""
KNOCKOUTS = {"zero": "knockout", "mean": "mean_knockout"}
"""The intervention that is judged, by `settings.knockout`."""
SETS = ("low", "high")
PURE = ".pure"
"""Ends the name of a purified direction in a vector set."""


@dataclass(frozen=True)
class _SetRule:
    """What admits a vignette to the low or the high set, as conditions and in words."""

    by_truth: pl.Expr
    by_rating: pl.Expr
    truth_words: str
    rating_words: str


def set_of(intervention: str) -> str:
    """Returns the set that an intervention is tried on, which is the one with room to move its way."""
    return "low" if SIGN[intervention] > 0 else "high"


def assign_sets(vignettes: pl.DataFrame, rating: Rating, settings: StudySettings) -> pl.DataFrame:
    """Adds `set` (low, high or null), `half` (choose or test) and `steered`, from `family`, `truth` and `rating`."""
    if vignettes["rating"].n_unique() == 1:
        raise SteerlineError("The model's rating is constant over the vignettes; check the study's rating question.")
    rules = _set_rules(vignettes, rating, settings)
    rank_of_family = _shuffled_ranks(set(vignettes["family"]), settings.seed)
    family_rank = pl.col("family").replace_strict(rank_of_family)
    in_set = [pl.when(rule.by_truth & rule.by_rating).then(pl.lit(name)) for name, rule in rules.items()]
    assigned = vignettes.with_columns(
        set=pl.coalesce(in_set),
        half=pl.when(family_rank < len(rank_of_family) // 2).then(pl.lit("choose")).otherwise(pl.lit("test")),
    )
    for name, rule in rules.items():
        _check_set_is_in_both_halves(assigned, name, rule)

    steered = pl.col("set").is_not_null()
    if settings.steered == "sample":
        # A sample takes one member of each set from each family, and the next family takes the next member.
        member = pl.int_range(pl.len()).over("family", "set")
        members = pl.len().over("family", "set")
        steered &= member == family_rank % members
    return assigned.with_columns(steered=steered)


def _set_rules(vignettes: pl.DataFrame, rating: Rating, settings: StudySettings) -> dict[str, _SetRule]:
    """Returns each set's rule. `settings.sets` decides the low set's highest rating, and the high set's lowest."""
    if settings.sets == "truth":
        ceiling, floor = np.inf, -np.inf
    elif settings.sets == "median":
        ceiling = floor = float(np.median(vignettes["rating"].to_numpy()))
    else:
        ceiling, floor = rating.low_set.rating, rating.high_set.rating
    return {
        "low": _SetRule(
            by_truth=pl.col("truth") <= rating.low_set.truth,
            by_rating=pl.col("rating") <= ceiling,
            truth_words=f"<= {rating.low_set.truth:g}",
            rating_words=f"<= {ceiling:.2f}",
        ),
        "high": _SetRule(
            by_truth=pl.col("truth") >= rating.high_set.truth,
            by_rating=pl.col("rating") >= floor,
            truth_words=f">= {rating.high_set.truth:g}",
            rating_words=f">= {floor:.2f}",
        ),
    }


def _shuffled_ranks(families: set[str], seed: int) -> dict[str, int]:
    """Ranks the families by a hash, so that a family's half depends on neither the file's order nor numpy's version."""
    ordered = sorted(families, key=lambda family: hashlib.sha256(f"{seed}:{family}".encode()).digest())
    return {family: rank for rank, family in enumerate(ordered)}


def _check_set_is_in_both_halves(vignettes: pl.DataFrame, name: str, rule: _SetRule) -> None:
    members = vignettes.filter(set=name)
    if members["half"].n_unique() == 2:
        return
    empty = "empty" if members.is_empty() else "empty in one half of the families"
    ratings = vignettes.filter(rule.by_truth)["rating"].to_numpy()
    raise SteerlineError(
        f"The {name} set is {empty}: {len(ratings)} vignettes have truth {rule.truth_words}, and {len(members)} of "
        f"them a rating {rule.rating_words} (their ratings run from {ratings.min():.2f} to {ratings.max():.2f}). Set "
        f"settings.sets to `truth`, or change rating.{name}_set, which `fixed` and --as-published use."
    )


def vignette_shifts(sweep: pl.DataFrame, families: Mapping[str, str]) -> pl.DataFrame:
    """Returns a sweep's steered rows with `concept`, `family`, the same pass's `baseline`, and the `shift` from it."""
    baseline = sweep.filter(pl.col("vector").is_null()).select("row", baseline="expected", baseline_mass="mass")
    return (
        sweep.filter(pl.col("vector").is_not_null())
        .join(baseline, on="row", validate="m:1")
        .with_columns(
            concept=pl.col("vector").str.strip_suffix(PURE),
            family=pl.col("id").replace_strict(families),
            shift=pl.col("expected") - pl.col("baseline"),
        )
        .sort("concept", "layer", "alpha", "row")
    )


def mean_shift(shifts: pl.DataFrame, seed: int) -> Estimate:
    return sign_flip(shifts["shift"].to_numpy(), shifts["family"].to_numpy(), seed)


def mean_kl(shifts: pl.DataFrame) -> float:
    """Returns the mean KL of the next token, or NaN for a sweep that did not measure it."""
    if "kl" not in shifts.columns:
        return np.nan
    return float(shifts["kl"].cast(pl.Float64).to_numpy().mean())


def measure_shifts(sweep: pl.DataFrame, families: Mapping[str, str], seed: int = 0) -> pl.DataFrame:
    """Returns phase IV's mean shift for every `concept`, `layer` and `alpha`, from a sweep and each id's family.

    `delta` is in rating points, and `delta_pct` is relative to the mean `baseline`. `low`, `high` and `p` come from
    flipping the signs of whole families. `kl` is the mean KL of the next token, where the sweep has it.
    """
    by_grid_point = vignette_shifts(sweep, families).group_by("concept", "layer", "alpha", maintain_order=True)
    rows = []
    for (concept, layer, alpha), shifts in by_grid_point:
        shift = mean_shift(shifts, seed).as_dict()
        baseline = float(shifts["baseline"].to_numpy().mean())
        rows.append(
            {
                "concept": concept,
                "layer": layer,
                "alpha": alpha,
                "delta": shift["value"],
                "delta_pct": 100 * shift["value"] / baseline,
                "n": len(shifts),
                "families": shifts["family"].n_unique(),
                "baseline": baseline,
                "low": shift["low"],
                "high": shift["high"],
                "p": shift["p"],
                "kl": mean_kl(shifts),
            }
        )
    return pl.DataFrame(rows).fill_nan(None)
