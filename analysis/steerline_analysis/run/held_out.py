"""Phase IV over a run: the scan of all layers, and the test of one on the held-out families."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import polars as pl

from steerline_analysis.phases.specificity import ShiftsByTrial, Trial, margins, question_shifts
from steerline_analysis.phases.steering import PUSHES, SCANNED, SETS, SIGN, mean_kl, mean_shift, measure_shifts
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.run.tables import column_mean
from steerline_analysis.statistics.inference import IntervalWithP, central_band, exceeding_p
from steerline_analysis.study.file import StudyFile, Theory
from steerline_analysis.summary_fields import HeldOutEffect, SteeredExample, SteeringSummary

EXAMPLES = 2
"""How many vignettes of each set the report shows."""

ShiftsBySweep = dict[str, pl.DataFrame]
"""The held-out families' `vignette_shifts`, by the sweep's name."""


@dataclass(frozen=True)
class SteeringAssessment:
    summary: SteeringSummary
    tables: dict[str, pl.DataFrame]


def assess_steering(pipeline: Pipeline) -> SteeringAssessment:
    """Returns phase IV's findings. Random directions and other doses are tried only where a layer qualifies."""
    spec = pipeline.spec
    trials = _shifts_at_tested_layer(pipeline)
    summary = _specificity_summary(pipeline, trials)
    tables = {
        "steering": _shift_table(pipeline, "scan", SCANNED),
        "steering_random": _shift_table(pipeline, "random", PUSHES),
        "layer_choice": pipeline.choice.table,
        "specificity": pl.DataFrame(summary["specificity"]).drop("kl").fill_nan(None),
    }
    if spec.matched_placebos:
        tables["steering_matched"] = _shift_table(pipeline, "matched", PUSHES)
    if pipeline.choice.best is None:
        return SteeringAssessment(summary, tables)

    controls = {
        name: pipeline.shifts(job, "test")
        for name, job in pipeline.sweeps.items()
        if name.startswith(("null-", "dose-", "reversed-"))
    }
    effects = [
        _effect(trial, shifts, controls, spec.settings.seed)
        for trial, shifts in trials.items()
        if trial.concept in spec.terms and trial.question == spec.target.name
    ]
    summary["effects"] = effects
    summary["ranking"] = _strongest_first(spec.factor_names, effects)
    summary["placebo_bound"] = spec.bounds.placebo_shift * pipeline.choice.weakest
    summary["asymmetry"] = _asymmetry(spec, spec.theory, trials) if spec.theory else None
    summary["set_gap"] = _set_gap(controls["dose-amplify"], controls["dose-suppress"])
    summary["set_gap_reversed"] = None
    if "reversed-amplify" in controls:
        summary["set_gap_reversed"] = _set_gap(controls["reversed-amplify"], controls["reversed-suppress"])
    summary["examples"] = [example for push in PUSHES for example in _examples(pipeline, trials, push)]
    tables["dose"] = _dose_table(pipeline, controls)
    tables["held_out"] = pl.DataFrame(effects).rename({"value": "delta"}).fill_nan(None)
    return SteeringAssessment(summary, tables)


def find_effect(effects: Sequence[HeldOutEffect], concept: str, intervention: str) -> HeldOutEffect:
    return next(effect for effect in effects if effect["concept"] == concept and effect["intervention"] == intervention)


def _shifts_at_tested_layer(pipeline: Pipeline) -> ShiftsByTrial:
    """Returns the held-out families' shifts, in the study's order of concepts, interventions and questions."""
    spec = pipeline.spec
    trials = {}
    for question, set_name in product(pipeline.tested_questions, SETS):
        sweep = pipeline.shifts(pipeline.sweeps[f"test.{question}-{set_name}"], "test")
        for (concept, case), shifts in sweep.group_by("concept", "case"):
            intervention, _vector = case.split()
            trials[Trial(concept, intervention, question)] = shifts.sort("row")
    # What the scan has is taken from it, so that all tables give the same number.
    for intervention in SCANNED:
        sweep = pipeline.shifts(pipeline.scan[f"scan-{intervention}"], "test").filter(layer=pipeline.choice.tested)
        for concept in spec.terms:
            trials[Trial(concept, intervention, spec.target.name)] = sweep.filter(concept=concept)
    in_order = [
        Trial(concept, intervention, question)
        for concept, intervention, question in product(spec.terms + spec.matched_names, SIGN, spec.question_kinds)
    ]
    return {trial: trials[trial] for trial in in_order if trial in trials}


def _specificity_summary(pipeline: Pipeline, trials: ShiftsByTrial) -> SteeringSummary:
    """Returns the part of the summary that a run has whether or not a layer qualifies."""
    spec = pipeline.spec
    choice = pipeline.choice
    interventions = dict.fromkeys(trial.intervention for trial in trials)
    # Every direction is tried on the same prompts, so the baselines of any one of them serve.
    low_set = {question: trials[Trial(spec.terms[0], "amplify", question)] for question in spec.question_kinds}
    high_set = {question: trials[Trial(spec.terms[0], "suppress", question)] for question in spec.question_kinds}
    return SteeringSummary(
        least_effect=pipeline.least_effect,
        best_layer=choice.best,
        tested_layer=choice.tested,
        zone=choice.zone,
        specificity=question_shifts(spec, trials, choice.tested),
        margins=[
            margin
            for factor, intervention in product(spec.factor_names, interventions)
            for margin in margins(spec, trials, factor, intervention)
        ],
        control_mass={
            control.name: column_mean(low_set[control.name], "baseline_mass") for control in spec.control_questions
        },
        question_gaps={question: _set_gap(low_set[question], high_set[question]) for question in spec.question_kinds},
        effects=[],
    )


def _shift_table(pipeline: Pipeline, purpose: str, interventions: Sequence[str]) -> pl.DataFrame:
    """Returns the mean shifts of the sweeps `<purpose>-<intervention>`, with the terms in the study's order."""
    tables = []
    for intervention in interventions:
        sweep = pipeline.sweep(pipeline.sweeps[f"{purpose}-{intervention}"])
        table = measure_shifts(sweep, pipeline.family_of_vignette, pipeline.spec.settings.seed)
        tables.append(
            table.select("concept", "layer", pl.lit(intervention).alias("intervention"), pl.exclude("concept", "layer"))
        )
    rank_of_term = {name: rank for rank, name in enumerate(pipeline.spec.terms)}
    return pl.concat(tables).sort(pl.col("concept").replace_strict(rank_of_term, default=0), maintain_order=True)


def _dose_table(pipeline: Pipeline, controls: ShiftsBySweep) -> pl.DataFrame:
    """Returns each dose's mean shift, with the probability `mass` that it leaves on the rating's digits."""
    shifts = pl.concat(controls[f"dose-{push}"] for push in PUSHES)
    masses = shifts.group_by("concept", "alpha").agg(pl.mean("mass"))
    return _shift_table(pipeline, "dose", PUSHES).join(masses, on=["concept", "alpha"], maintain_order="left")


def _effect(trial: Trial, shifts: pl.DataFrame, controls: ShiftsBySweep, seed: int) -> HeldOutEffect:
    """Returns a trial's mean shift, beside those of random directions and of the same push on a reversed scale."""
    intervention = trial.intervention
    sign = SIGN[intervention]
    shift = mean_shift(shifts, seed)
    baseline = shifts["baseline"].to_numpy().mean()
    of_random = controls[f"null-{intervention}"].group_by("concept").agg(pl.mean("shift"))["shift"].to_numpy()
    band = central_band(of_random)
    effect: HeldOutEffect = {
        "concept": trial.concept,
        "layer": shifts["layer"][0],
        "intervention": intervention,
        **shift.as_dict(),
        "delta_pct": float(100 * shift.value / baseline),
        "n": len(shifts),
        "families": shifts["family"].n_unique(),
        "wrong_way": float((sign * shifts["shift"].to_numpy() < 0).mean()),
        "null_low": float(band.low),
        "null_high": float(band.high),
        "p_null": float(exceeding_p(sign * shift.value, sign * of_random)),
        "reversed": np.nan,
        "reversed_low": np.nan,
        "reversed_high": np.nan,
        "mass_before": np.nan,
        "mass": np.nan,
        "kl": mean_kl(shifts),
    }
    if intervention in PUSHES:
        same_dose = controls[f"dose-{intervention}"].filter(concept=trial.concept, alpha=shifts["alpha"][0])
        effect["mass_before"] = column_mean(same_dose, "baseline_mass")
        effect["mass"] = column_mean(same_dose, "mass")
    if f"reversed-{intervention}" in controls:
        reversed_shift = mean_shift(controls[f"reversed-{intervention}"].filter(concept=trial.concept), seed)
        effect["reversed"] = float(reversed_shift.value)
        effect["reversed_low"] = float(reversed_shift.low)
        effect["reversed_high"] = float(reversed_shift.high)
    return effect


def _strongest_first(factors: Sequence[str], effects: Sequence[HeldOutEffect]) -> list[str]:
    def strength(factor: str) -> float:
        return sum(SIGN[push] * find_effect(effects, factor, push)["value"] for push in PUSHES)

    return sorted(factors, key=strength, reverse=True)


def _asymmetry(spec: StudyFile, theory: Theory, trials: ShiftsByTrial) -> dict[str, IntervalWithP]:
    """Returns how much more the amplifier amplifies than the trigger, and the trigger suppresses than the amplifier."""
    advantages = {}
    for push in PUSHES:
        trigger = trials[Trial(theory.trigger, push, spec.target.name)]
        amplifier = trials[Trial(theory.amplifier, push, spec.target.name)]
        # One difference serves both: suppressing better means a shift further below zero.
        differences = trigger.with_columns(shift=amplifier["shift"] - trigger["shift"])
        advantages[push] = mean_shift(differences, spec.settings.seed).as_dict()
    return advantages


def _set_gap(low_set: pl.DataFrame, high_set: pl.DataFrame) -> float:
    """Returns the high set's mean unsteered rating less the low set's.

    It should be about 0 under an unrelated question, and negative under the opposite one. It is negative, too, on a
    reversed scale that the model ignores.
    """
    return float(high_set["baseline"].to_numpy().mean() - low_set["baseline"].to_numpy().mean())


def _examples(pipeline: Pipeline, trials: ShiftsByTrial, push: str) -> list[SteeredExample]:
    """Returns the set's first vignette in each of the first held-out families: picked by place, not by effect."""
    spec = pipeline.spec
    shifts = pl.concat(trials[Trial(term, push, spec.target.name)] for term in spec.terms)
    firsts = shifts.sort("row").unique("family", keep="first", maintain_order=True).head(EXAMPLES)
    return [
        SteeredExample(
            id=id,
            text=pipeline.vignettes.filter(id=id)["text"].item(),
            intervention=push,
            before=baseline,
            after=dict(shifts.filter(id=id)["concept", "expected"].iter_rows()),
        )
        for id, baseline in firsts["id", "baseline"].iter_rows()
    ]
