"""The claims, each judged from a run's summary. The evidence for the paper's nine is gathered here."""

from collections.abc import Callable, Sequence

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
from steerline_analysis.report.claim_texts import Claim, ClaimText, claim_texts, claims_of_run
from steerline_analysis.report.conclusions import conclusion_of
from steerline_analysis.report.interchange_claims import directions_are_used, factors_are_separate
from steerline_analysis.report.sizes import Size, size_for
from steerline_analysis.report.verdicts import Evidence, Judgement, judge
from steerline_analysis.run.held_out import find_effect
from steerline_analysis.statistics.inference import MIN_UNITS, Interval
from steerline_analysis.study.controls import missing_controls
from steerline_analysis.study.data import Study
from steerline_analysis.study.file import StudyFile
from steerline_analysis.summary_fields import ClaimCheck, JudgedClaim, Measurements


def judge_claims(study: Study, summary: Measurements) -> list[JudgedClaim]:
    """Returns the claims in order, each with its verdict."""
    texts = claim_texts(study.spec)
    claims = claims_of_run(has_interchange=bool(summary["interchange"]))
    return [_judged(claim, texts[claim], study, summary) for claim in claims]


def _judged(claim: Claim, text: ClaimText, study: Study, summary: Measurements) -> JudgedClaim:
    spec = study.spec
    size = size_for(claim, study)
    if claim.applies_to(spec):
        evidence = _EVIDENCE[claim](spec, summary)
        judgement = judge(evidence, size)
        conclusion = conclusion_of(text, evidence, judgement)
    else:
        evidence = Evidence(checks=[])
        judgement = Judgement("not applicable", too_few=None, why=[])
        conclusion = "The study does not have what this claim is about."
    by_factor = {}
    if claim is Claim.USED:
        for factor in spec.factor_names:
            by_factor[factor] = judge(directions_are_used(spec, summary, [factor]), size).verdict
    return JudgedClaim(
        number=claim.value,
        claim=text.title,
        rule=text.rule,
        verdict=judgement.verdict,
        by_factor=by_factor,
        conclusion=conclusion,
        too_few=judgement.too_few,
        why=judgement.why,
        rests_on=list(evidence.rests_on),
        checks=evidence.checks,
    )


def _readable(spec: StudyFile, summary: Measurements) -> Evidence:
    checks = [
        above(f"{name} accuracy", summary["reading"][name]["late_accuracy"], spec.bounds.accuracy)
        for name in (spec.target.name, *spec.terms)
    ]
    return Evidence(checks)


def _no_transfer(spec: StudyFile, summary: Measurements) -> Evidence:
    checks = [
        above(f"{name} loss", summary["reading"][name]["transfer_loss"], spec.bounds.transfer_loss)
        for name in (spec.target.name, *spec.terms)
    ]
    return Evidence(checks)


def _factor_weights(spec: StudyFile, summary: Measurements) -> Evidence:
    concepts = [spec.target.name, *spec.factor_names]
    checks = []
    for name in spec.factor_names:
        weights = _weights_of(summary, name)
        checks.append(agreeing(*(above(subject, weight, spec.bounds.factor_beta) for subject, weight in weights)))
        checks.append(beats_null(f"{name} beta", summary["weights"]["beta"][name]))
    checks.append(carry_signal(summary, concepts))
    return _from_projections(summary, checks, concepts)


def _placebo_weight(spec: StudyFile, summary: Measurements) -> Evidence:
    concepts = [spec.target.name, *spec.placebo_names]
    checks = []
    for name in spec.placebo_names:
        weights = _weights_of(summary, name)
        checks.append(agreeing(*(within(subject, weight, spec.bounds.placebo_beta) for subject, weight in weights)))
    checks.append(carry_signal(summary, concepts))
    return _from_projections(summary, checks, concepts)


def _fit(spec: StudyFile, summary: Measurements) -> Evidence:
    weights = summary["weights"]
    checks = [
        above("R²", weights["r2"], spec.bounds.r2),
        beats_null("R²", weights["r2"]),
        above("r with the truth", weights["r_truth"], spec.bounds.r_truth),
        carry_signal(summary, [spec.target.name, *spec.factor_names]),
    ]
    # It does not rest on the target's check, since that the target follows the truth is what it claims.
    return _from_projections(summary, checks, spec.factor_names)


def _trend(spec: StudyFile, summary: Measurements) -> Evidence:
    assert spec.theory is not None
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


def _steerable(spec: StudyFile, summary: Measurements) -> Evidence:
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


def _asymmetry(spec: StudyFile, summary: Measurements) -> Evidence:
    assert spec.theory is not None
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


def _knockout(spec: StudyFile, summary: Measurements) -> Evidence:
    if summary["steering"]["best_layer"] is None:
        return _from_steering(spec, summary, [ClaimCheck(text="no layer qualifies", outcome="open")])
    checks = []
    for name in spec.factor_names:
        checks += _moves(summary, name, KNOCKOUTS[spec.settings.knockout])
    checks.append(carry_signal(summary, [*spec.factor_names, *spec.matched_names]))
    return _from_steering(spec, summary, checks)


_EVIDENCE: dict[Claim, Callable[[StudyFile, Measurements], Evidence]] = {
    Claim.READABLE: _readable,
    Claim.NO_TRANSFER: _no_transfer,
    Claim.FACTOR_WEIGHTS: _factor_weights,
    Claim.PLACEBO_WEIGHT: _placebo_weight,
    Claim.FIT: _fit,
    Claim.TREND: _trend,
    Claim.STEERABLE: _steerable,
    Claim.ASYMMETRY: _asymmetry,
    Claim.KNOCKOUT: _knockout,
    Claim.USED: directions_are_used,
    Claim.SEPARATE: factors_are_separate,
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


def _from_projections(summary: Measurements, checks: list[ClaimCheck], concepts: Sequence[str]) -> Evidence:
    """Such a claim rests on the rating's following the truth, and on the late projections of `concepts`."""
    rests_on = [rating_follows_truth(summary), *(late_projection_check(summary, name) for name in concepts)]
    return Evidence(checks, rests_on)


def _from_steering(spec: StudyFile, summary: Measurements, checks: list[ClaimCheck]) -> Evidence:
    """Such a claim rests on every check of the rating, and on each factor's projection at the tested layer."""
    held_out = None
    if effects := summary["steering"]["effects"]:  # a set that is split by the rating may lack whole families
        held_out = Size(min(effect["families"] for effect in effects), MIN_UNITS, "held-out families")
    rests_on = rating_checks(summary)
    rests_on += [projection_check_at_tested_layer(summary, name) for name in spec.factor_names]
    return Evidence(checks, rests_on, missing_controls(spec), measured_on=held_out)
