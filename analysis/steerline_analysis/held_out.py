"""Phase IV over a run: the scan of all layers, and the test of the chosen one on the held-out families."""

from typing import Any

import numpy as np
import polars as pl

from steerline_analysis.inference import central_band, exceeding_p
from steerline_analysis.pipeline import Pipeline
from steerline_analysis.steering import INTERVENTIONS, PUSHES, SIGN, mean_shift, measure_shifts
from steerline_analysis.study_file import Theory

EXAMPLES = 2
"""From each set."""


def assess_steering(pipeline: Pipeline) -> tuple[dict[str, Any], dict[str, pl.DataFrame]]:
    """The summary's `steering`, and the tables."""
    spec, choice, seed = pipeline.spec, pipeline.choice, pipeline.spec.settings.seed
    sweeps = pipeline.scan | pipeline.controls

    def measured(stage: str, kinds: tuple[str, ...]) -> pl.DataFrame:
        parts = {k: measure_shifts(pipeline.sweep(sweeps[f"{stage}-{k}"]), pipeline.families, seed) for k in kinds}
        table = pl.concat(part.insert_column(2, pl.lit(kind).alias("intervention")) for kind, part in parts.items())
        place = {name: index for index, name in enumerate(spec.terms)}
        return table.sort(pl.col("concept").replace_strict(place, default=0), maintain_order=True)

    tables = {
        "steering": measured("scan", INTERVENTIONS),
        "steering_random": measured("random", PUSHES),
        "layer_choice": choice.table,
    }
    summary: dict[str, Any] = {"best_layer": choice.best, "zone": choice.zone, "effects": []}
    if choice.best is None:
        return summary, tables

    shifts = {
        name: pipeline.shifts(job, "test").filter(layer=choice.best)
        for name, job in sweeps.items()
        if not name.startswith("random")
    }
    effects = [_effect(shifts, name, kind, seed) for name in spec.terms for kind in INTERVENTIONS]
    strength = {
        name: float(np.mean([SIGN[k] * e["value"] for e in effects for k in PUSHES if _is(e, name, k)]))
        for name in spec.factor_names
    }
    summary |= {
        "effects": effects,
        "ranking": sorted(strength, key=lambda name: -strength[name]),
        "placebo_bound": spec.bounds.placebo_shift * choice.weakest,
        "asymmetry": _asymmetry(shifts, spec.theory, seed) if spec.theory else None,
        "set_gap": _set_gap(shifts, "scan"),
        "set_gap_reversed": _set_gap(shifts, "reversed"),
        "examples": [example for kind in PUSHES for example in _examples(shifts[f"scan-{kind}"], kind, pipeline)],
    }
    masses = pl.concat(shifts[f"dose-{kind}"] for kind in PUSHES).group_by("concept", "alpha").agg(pl.mean("mass"))
    tables["dose"] = measured("dose", PUSHES).join(masses, on=["concept", "alpha"], maintain_order="left")
    tables["held_out"] = pl.DataFrame(effects).rename({"value": "delta"}).fill_nan(None)
    return summary, tables


def find_effect(effects: list[dict[str, Any]], concept: str, kind: str) -> dict[str, Any]:
    return next(effect for effect in effects if _is(effect, concept, kind))


def _is(effect: dict[str, Any], concept: str, kind: str) -> bool:
    return (effect["concept"], effect["intervention"]) == (concept, kind)


def _effect(shifts: dict[str, pl.DataFrame], concept: str, kind: str, seed: int) -> dict[str, Any]:
    items = shifts[f"scan-{kind}"].filter(concept=concept)
    shift, baseline = mean_shift(items, seed), items["baseline"].to_numpy().mean()
    random = shifts[f"null-{kind}"].group_by("concept").agg(pl.mean("shift"))["shift"].to_numpy()
    null_low, null_high = central_band(random)
    effect = {
        "concept": concept,
        "layer": items["layer"][0],
        "intervention": kind,
        **shift.as_dict(),
        "delta_pct": float(100 * shift.value / baseline),
        "n": len(items),
        "families": items["family"].n_unique(),
        "wrong_way": float((SIGN[kind] * items["shift"].to_numpy() < 0).mean()),
        "null_low": float(null_low),
        "null_high": float(null_high),
        "p_null": float(exceeding_p(SIGN[kind] * shift.value, SIGN[kind] * random)),
    }
    if kind not in PUSHES:
        return effect | dict.fromkeys(("reversed", "reversed_low", "reversed_high", "mass_before", "mass"), np.nan)
    reverse = mean_shift(shifts[f"reversed-{kind}"].filter(concept=concept), seed)
    dosed = shifts[f"dose-{kind}"].filter(concept=concept, alpha=items["alpha"][0])
    return effect | {
        "reversed": float(reverse.value),
        "reversed_low": float(reverse.low),
        "reversed_high": float(reverse.high),
        "mass_before": dosed["baseline_mass"].mean(),
        "mass": dosed["mass"].mean(),
    }


def _asymmetry(shifts: dict[str, pl.DataFrame], theory: Theory, seed: int) -> dict[str, dict[str, float]]:
    """By how much the amplifier amplifies more than the trigger, and the trigger suppresses more than the amplifier."""
    advantages = {}
    for kind in PUSHES:
        trigger, amplifier = (shifts[f"scan-{kind}"].filter(concept=n) for n in (theory.trigger, theory.amplifier))
        # One difference serves both: suppressing better means a shift further below zero.
        advantages[kind] = mean_shift(trigger.with_columns(shift=amplifier["shift"] - trigger["shift"]), seed).as_dict()
    return advantages


def _set_gap(shifts: dict[str, pl.DataFrame], stage: str) -> float:
    """The high set's unsteered rating less the low set's: negative on a reversed scale that the model ignores."""
    low, high = (shifts[f"{stage}-{kind}"]["baseline"].to_numpy().mean() for kind in PUSHES)
    return float(high - low)


def _examples(items: pl.DataFrame, kind: str, pipeline: Pipeline) -> list[dict[str, Any]]:
    """The set's first vignette in each of the first held-out families: picked by place, not by effect."""
    firsts = items.sort("row").unique("family", keep="first", maintain_order=True).head(EXAMPLES)
    return [
        {
            "id": id,
            "text": pipeline.vignettes.filter(id=id)["text"].item(),
            "intervention": kind,
            "before": baseline,
            "after": dict(items.filter(id=id)["concept", "expected"].iter_rows()),
        }
        for id, baseline in firsts["id", "baseline"].iter_rows()
    ]
