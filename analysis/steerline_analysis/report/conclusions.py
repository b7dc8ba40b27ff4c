"""What a run can and cannot conclude, in plain words. Nothing here goes further than the verdicts do."""

from collections.abc import Sequence

from steerline_analysis.report.checks import rating_r_with_truth
from steerline_analysis.report.claim_texts import Claim, claim_texts
from steerline_analysis.report.claims import NOT_SETTLED
from steerline_analysis.report.wording import interval, listing, number
from steerline_analysis.study.file import StudyFile
from steerline_analysis.summary_fields import Conclusions, JudgedClaim, Measurements, ShortAnswers, Verdict


def conclude(spec: StudyFile, summary: Measurements, claims: Sequence[JudgedClaim]) -> Conclusions:
    """Returns the sentences for what can be concluded, and for what cannot."""
    can = []
    cannot = []
    r_truth = rating_r_with_truth(summary)
    task = f"rating of {spec.target.name} follows the story (r with the truth, within families, {interval(r_truth)})"
    if r_truth["passes"]:
        can.append(f"The model's {task}.")
    else:
        cannot.append(f"Whether the model's {task}.")

    texts = claim_texts(spec)
    unsettled: dict[str, list[str]] = {}  # the claims that are inconclusive, by their reason
    for claim in claims:
        clause = f"{texts[Claim(claim['number'])].clause} (claim {claim['number']})"
        if claim["verdict"] == "supported":
            can.append(f"It holds that {clause}.")
        elif claim["verdict"] == "not supported":
            failed = next(check["text"] for check in claim["checks"] if check["outcome"] == "fails")
            can.append(f"It does not hold that {clause}. The check that fails: {failed}.")
        elif claim["verdict"] == "inconclusive":
            unsettled.setdefault(_reason(claim), []).append(clause)
    cannot += [f"Whether {'; or whether '.join(clauses)}. {reason}" for reason, clauses in unsettled.items()]
    return Conclusions(can=can, cannot=cannot)


def short_answers(spec: StudyFile, summary: Measurements, claims: Sequence[JudgedClaim]) -> ShortAnswers:
    """Answers the paper's three questions, each in a line."""
    verdicts = {claim["number"]: claim["verdict"] for claim in claims}
    return ShortAnswers(
        weights=_which_weights(spec, summary, verdicts[Claim.FACTOR_WEIGHTS]),
        layers=_at_which_layers(spec, summary),
        steering=_can_it_be_steered(spec, summary, verdicts[Claim.STEERABLE]),
    )


def _reason(claim: JudgedClaim) -> str:
    """Returns why a claim is inconclusive. Of several open checks it gives only the first."""
    first = claim["why"][0]
    return first if first.startswith(NOT_SETTLED) else " ".join(claim["why"])


def _which_weights(spec: StudyFile, summary: Measurements, verdict: Verdict) -> str:
    betas = listing(f"{name} {number(summary['weights']['beta'][name]['value'])}" for name in spec.terms)
    qualifiers = {"supported": "clearly", "not supported": "not all", "inconclusive": "not shown to be"}
    return f"The betas are {betas}; the factors' weights are {qualifiers[verdict]} substantial."


def _at_which_layers(spec: StudyFile, summary: Measurements) -> str:
    starts = [summary["reading"][name]["readable_from"] for name in (spec.target.name, *spec.terms)]
    of_readable = [start for start in starts if start is not None]
    if len(of_readable) < len(starts):
        reading = "Not every concept is read well"
    else:
        reading = f"Every concept is read well from layer {max(of_readable)}"
    best = summary["steering"]["best_layer"]
    steering = "no layer qualifies for steering" if best is None else f"layer {best} steers best"
    return f"{reading}; {steering}."


def _can_it_be_steered(spec: StudyFile, summary: Measurements, verdict: Verdict) -> str:
    if verdict == "supported":
        best = summary["steering"]["best_layer"]
        return f"At layer {best} every factor moves {spec.target.name} both ways, beyond every control."
    if verdict == "not supported":
        return "Not in the way that the paper claims."
    return "This run does not settle it."
