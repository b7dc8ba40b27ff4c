"""The paper's nine claims, each judged from a run's summary by a fixed rule.

A claim is a list of checks. It is supported if all hold, not supported if one fails, and otherwise inconclusive.
Whatever its checks say, it is inconclusive if it has too few units, or rests on a manipulation check that did not pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steerline_analysis.phases.steering import KNOCKOUTS, PUSHES, SIGN
from steerline_analysis.report.checks import (
    above,
    agreeing,
    beats_null,
    below,
    carry_signal,
    late_projection_check,
    projection_check_at_tested_layer,
    rating_checks,
    rating_follows_truth,
    within,
)
from steerline_analysis.report.claim_texts import Claim, ClaimText, claim_texts
from steerline_analysis.run.held_out import find_effect
from steerline_analysis.statistics.inference import Interval
from steerline_analysis.study.controls import missing_controls
from steerline_analysis.study.file import StudyFile
from steerline_analysis.summary_fields import ClaimCheck, JudgedClaim, ManipulationCheck, Measurements

MIN_UNITS = 10
"""The fewest families, or for the first two claims pairs, that get a verdict."""
NOT_SETTLED = "Not settled"
"""Starts the reason that an open check gives."""


@dataclass(frozen=True)
class _Units:
    """The independent units that a claim is judged on."""

    count: int
    name: str


@dataclass(frozen=True)
class _Evidence:
    checks: list[ClaimCheck]
    units: _Units
    rests_on: Sequence[ManipulationCheck] = ()
    missing_controls: str | None = None
    """The controls that the claim needs and the study lacks, as a sentence."""


def judge_claims(spec: StudyFile, summary: Measurements) -> list[JudgedClaim]:
    """Returns the claims in order, each with its verdict."""
    return [_judge(claim, text, _EVIDENCE[claim](spec, summary)) for claim, text in claim_texts(spec).items()]


def _judge(claim: Claim, text: ClaimText, evidence: _Evidence | None) -> JudgedClaim:
    """A claim has no `evidence` if it is about a placebo or a theory that the study lacks."""
    judged = JudgedClaim(
        number=claim.value,
        claim=text.title,
        rule=text.rule,
        verdict="not applicable",
        too_few=None,
        why=[],
        rests_on=[],
        checks=[],
    )
    if evidence is None:
        return judged
    judged["rests_on"] = list(evidence.rests_on)
    judged["checks"] = evidence.checks

    why = []
    if evidence.units.count < MIN_UNITS:
        judged["too_few"] = f"{evidence.units.count} {evidence.units.name}, of {MIN_UNITS} needed"
        why.append(f"The run is too small: {judged['too_few']}.")
    if failed := [check["name"] for check in evidence.rests_on if not check["passes"]]:
        why.append(f"A manipulation check did not pass: it is not shown that {', or that '.join(failed)}.")
    # Missing controls keep a claim from being supported, but a check that fails refutes it even so.
    if not why and any(check["outcome"] == "fails" for check in evidence.checks):
        judged["verdict"] = "not supported"
        return judged
    if evidence.missing_controls:
        why.append(evidence.missing_controls)
    if not why:
        why = [f"{NOT_SETTLED}: {check['text']}." for check in evidence.checks if check["outcome"] == "open"]
    judged["why"] = why
    judged["verdict"] = "inconclusive" if why else "supported"
    return judged


def _readable(spec: StudyFile, summary: Measurements) -> _Evidence:
    checks = [
        above(f"{name} accuracy", summary["reading"][name]["late_accuracy"], spec.bounds.accuracy)
        for name in (spec.target.name, *spec.terms)
    ]
    return _from_pairs(spec, summary, checks)


def _no_transfer(spec: StudyFile, summary: Measurements) -> _Evidence:
    checks = [
        above(f"{name} loss", summary["reading"][name]["transfer_loss"], spec.bounds.transfer_loss)
        for name in (spec.target.name, *spec.terms)
    ]
    return _from_pairs(spec, summary, checks)


def _factor_weights(spec: StudyFile, summary: Measurements) -> _Evidence:
    concepts = [spec.target.name, *spec.factor_names]
    checks = []
    for name in spec.factor_names:
        weights = _weights_of(summary, name)
        checks.append(agreeing(*(above(subject, weight, spec.bounds.factor_beta) for subject, weight in weights)))
        checks.append(beats_null(f"{name} beta", summary["weights"]["beta"][name]))
    checks.append(carry_signal(summary, concepts))
    return _from_projections(summary, checks, concepts)


def _placebo_weight(spec: StudyFile, summary: Measurements) -> _Evidence | None:
    if not spec.placebos:
        return None
    concepts = [spec.target.name, *spec.placebo_names]
    checks = []
    for name in spec.placebo_names:
        weights = _weights_of(summary, name)
        checks.append(agreeing(*(within(subject, weight, spec.bounds.placebo_beta) for subject, weight in weights)))
    checks.append(carry_signal(summary, concepts))
    return _from_projections(summary, checks, concepts)


def _fit(spec: StudyFile, summary: Measurements) -> _Evidence:
    weights = summary["weights"]
    checks = [
        above("R²", weights["r2"], spec.bounds.r2),
        beats_null("R²", weights["r2"]),
        above("r with the truth", weights["r_truth"], spec.bounds.r_truth),
        carry_signal(summary, [spec.target.name, *spec.factor_names]),
    ]
    # It does not rest on the target's check, since that the target follows the truth is what it claims.
    return _from_projections(summary, checks, spec.factor_names)


def _trend(spec: StudyFile, summary: Measurements) -> _Evidence | None:
    if spec.theory is None:
        return None
    trigger, amplifier = spec.theory.trigger, spec.theory.amplifier
    concepts = [spec.target.name, trigger, amplifier]
    trend = summary["weights"]["trend"]
    assert trend is not None
    checks = [
        agreeing(
            below(f"slope of {trigger}'s share", trend["slope"], 0),
            below("by the design", trend["design_slope"], 0),
        ),
        agreeing(
            above(f"{amplifier}'s final lead", trend["final_lead"], 0),
            above("by the design", trend["design_final_lead"], 0),
        ),
        beats_null(f"{trigger} beta", summary["weights"]["beta"][trigger]),
        beats_null(f"{amplifier} beta", summary["weights"]["beta"][amplifier]),
        carry_signal(summary, concepts),
    ]
    return _from_projections(summary, checks, concepts)


def _steerable(spec: StudyFile, summary: Measurements) -> _Evidence:
    steering = summary["steering"]
    if steering["best_layer"] is None:
        return _from_steering(spec, summary, [ClaimCheck(text="no layer qualifies", outcome="fails")])
    checks = []
    for name in spec.factor_names:
        for push in PUSHES:
            checks += _moves(summary, name, push)
    for name in spec.placebo_names:
        for push in PUSHES:
            effect = find_effect(steering["effects"], name, push)
            checks.append(within(f"{push} {name}", effect, steering["placebo_bound"]))
    checks.append(carry_signal(summary, [*spec.factor_names, *spec.matched_names]))
    return _from_steering(spec, summary, checks)


def _asymmetry(spec: StudyFile, summary: Measurements) -> _Evidence | None:
    if spec.theory is None:
        return None
    if summary["steering"]["best_layer"] is None:
        return _from_steering(spec, summary, [ClaimCheck(text="no layer qualifies", outcome="open")])
    advantages = summary["steering"]["asymmetry"]
    assert advantages is not None
    winners = {"suppress": spec.theory.trigger, "amplify": spec.theory.amplifier}
    checks = [above(f"{name}'s advantage to {push}", advantages[push], 0) for push, name in winners.items()]
    for push, name in winners.items():
        checks += _moves(summary, name, push)
    checks.append(carry_signal(summary, [*winners.values(), *spec.matched_names]))
    return _from_steering(spec, summary, checks)


def _knockout(spec: StudyFile, summary: Measurements) -> _Evidence:
    if summary["steering"]["best_layer"] is None:
        return _from_steering(spec, summary, [ClaimCheck(text="no layer qualifies", outcome="open")])
    checks = []
    for name in spec.factor_names:
        checks += _moves(summary, name, KNOCKOUTS[spec.settings.knockout])
    checks.append(carry_signal(summary, [*spec.factor_names, *spec.matched_names]))
    return _from_steering(spec, summary, checks)


_EVIDENCE: dict[Claim, Callable[[StudyFile, Measurements], _Evidence | None]] = {
    Claim.READABLE: _readable,
    Claim.NO_TRANSFER: _no_transfer,
    Claim.FACTOR_WEIGHTS: _factor_weights,
    Claim.PLACEBO_WEIGHT: _placebo_weight,
    Claim.FIT: _fit,
    Claim.TREND: _trend,
    Claim.STEERABLE: _steerable,
    Claim.ASYMMETRY: _asymmetry,
    Claim.KNOCKOUT: _knockout,
}


def _weights_of(summary: Measurements, term: str) -> list[tuple[str, Interval]]:
    """Returns the term's beta and its weights by the design, each after the words that name it."""
    weights: list[tuple[str, Interval]] = [(f"{term} beta", summary["weights"]["beta"][term])]
    for measure, terms in summary["weights"]["design"].items():
        weights.append((f"its weight by the design in the {measure}", terms[term]["weight"]))
    return weights


def _moves(summary: Measurements, factor: str, intervention: str) -> list[ClaimCheck]:
    """Checks that the rating moves the intended way, further than by chance, and further than each control."""
    subject = f"{intervention} {factor}"
    effect = find_effect(summary["steering"]["effects"], factor, intervention)
    the_intended_way = above(subject, effect, 0) if SIGN[intervention] > 0 else below(subject, effect, 0)
    checks = [the_intended_way, beats_null(subject, effect)]
    for margin in summary["steering"]["margins"]:
        if margin["concept"] == factor and margin["intervention"] == intervention:
            checks.append(above(f"{subject}, margin over {margin['rival']} ({margin['kind']})", margin, 0))
    return checks


def _from_pairs(spec: StudyFile, summary: Measurements, checks: list[ClaimCheck]) -> _Evidence:
    fewest = min(summary["reading"][name]["pairs"] for name in (spec.target.name, *spec.terms))
    return _Evidence(checks, _Units(fewest, "pairs"))


def _from_projections(summary: Measurements, checks: list[ClaimCheck], concepts: Sequence[str]) -> _Evidence:
    """Such a claim rests on the rating's following the truth, and on the late projections of `concepts`."""
    rests_on = [rating_follows_truth(summary), *(late_projection_check(summary, name) for name in concepts)]
    return _Evidence(checks, _Units(summary["families"], "families"), rests_on)


def _from_steering(spec: StudyFile, summary: Measurements, checks: list[ClaimCheck]) -> _Evidence:
    """Such a claim rests on every check of the rating, and on each factor's projection at the tested layer."""
    effects = summary["steering"]["effects"]
    if effects:
        units = _Units(min(effect["families"] for effect in effects), "held-out families")
    else:
        units = _Units(summary["families"] // 2, "choosing families")
    rests_on = rating_checks(summary)
    rests_on += [projection_check_at_tested_layer(summary, name) for name in spec.factor_names]
    return _Evidence(checks, units, rests_on, missing_controls(spec))
