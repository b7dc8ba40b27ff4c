"""The checks that claims are made of. One holds or fails only when its whole 95% interval is on one side of a bound."""

import math
from collections.abc import Sequence

from steerline_analysis.report.wording import interval, number
from steerline_analysis.statistics.inference import LEVEL, Interval
from steerline_analysis.summary_fields import (
    AgainstNull,
    CheckedCorrelation,
    ClaimCheck,
    Correlations,
    ManipulationCheck,
    Measurements,
    Outcome,
)

CHANCE = 0.5
"""The accuracy of a direction that knows nothing."""


def above(subject: str, estimate: Interval, bound: float) -> ClaimCheck:
    return _between(subject, estimate, bound, math.inf, wanted=f"above {bound:g}")


def below(subject: str, estimate: Interval, bound: float) -> ClaimCheck:
    return _between(subject, estimate, -math.inf, bound, wanted=f"below {bound:g}")


def within(subject: str, estimate: Interval, bound: float) -> ClaimCheck:
    return _between(subject, estimate, -bound, bound, wanted=f"within ±{bound:.2g}")


def _between(subject: str, estimate: Interval, low: float, high: float, wanted: str) -> ClaimCheck:
    outcome: Outcome
    if low < estimate["low"] and estimate["high"] < high:
        outcome = "holds"
    elif estimate["high"] <= low or high <= estimate["low"]:
        outcome = "fails"
    else:
        outcome = "open"
    return ClaimCheck(text=f"{subject} {interval(estimate)}, to be {wanted}", outcome=outcome)


def is_beyond_null(estimate: AgainstNull) -> bool:
    return estimate["p_null"] <= LEVEL / 2


def has_null_band(estimate: AgainstNull) -> bool:
    """Returns False where few pairs are kept: their signs then often agree, which leaves a null direction at zero."""
    return not math.isnan(estimate["null_high"])


def beats_null(subject: str, estimate: AgainstNull) -> ClaimCheck:
    """Returns a check that never fails: not to beat a null is no evidence of absence."""
    if has_null_band(estimate):
        aside = f"{number(estimate['null_low'])} to {number(estimate['null_high'])}"
    else:
        aside = "which takes more pairs"
    text = f"{subject}, to be beyond its null ({aside})"
    return ClaimCheck(text=text, outcome="holds" if is_beyond_null(estimate) else "open")


def never_failing(check: ClaimCheck) -> ClaimCheck:
    """Returns a check that a claim needs in order to be supported, and that cannot refute it."""
    if check["outcome"] != "fails":
        return check
    return ClaimCheck(text=f"{check['text']} (missed; support needs this, but a miss refutes nothing)", outcome="open")


def agreeing(*checks: ClaimCheck) -> ClaimCheck:
    """Joins several measures of one thing. They settle it only if all hold, or all fail."""
    outcomes = {check["outcome"] for check in checks}
    if len(outcomes) == 1:
        return ClaimCheck(text="; ".join(check["text"] for check in checks), outcome=outcomes.pop())
    return ClaimCheck(text="; ".join(f"{check['text']} ({check['outcome']})" for check in checks), outcome="open")


def carry_signal(summary: Measurements, concepts: Sequence[str]) -> ClaimCheck:
    """Checks that the concepts' directions read held-out pairs above chance.

    A direction at chance may be the filter's doing, and whatever it shows is not about its concept.
    """
    weakest = min(concepts, key=lambda name: summary["reading"][name]["late_accuracy"]["low"])
    accuracy = summary["reading"][weakest]["late_accuracy"]
    text = f"the least readable direction used ({weakest}) {interval(accuracy)}, to be wholly above chance"
    return ClaimCheck(text=text, outcome="holds" if accuracy["low"] > CHANCE else "open")


def rating_follows_truth(summary: Measurements) -> ManipulationCheck:
    r = rating_r_with_truth(summary)
    figures = f"r {interval(r)}, to be wholly above {summary['bounds']['manipulation_r']:g}"
    return ManipulationCheck(name="the rating follows the truth", figures=figures, passes=r["passes"])


def rating_checks(summary: Measurements) -> list[ManipulationCheck]:
    """Returns the check that the rating follows the truth, and then those that it rises with each factor."""
    checks = [rating_follows_truth(summary)]
    for factor in summary["factors"]:
        r = summary["manipulation"]["rating"][factor]
        figures = f"r {interval(r)}, to be wholly above 0"
        checks.append(ManipulationCheck(name=f"the rating rises with {factor}", figures=figures, passes=r["passes"]))
    return checks


def late_projection_check(summary: Measurements, concept: str) -> ManipulationCheck:
    correlations = summary["manipulation"]["late"]["target"][concept]
    return _projection_check(summary, concept, correlations, "over the late layers")


def projection_check_at_tested_layer(summary: Measurements, concept: str) -> ManipulationCheck:
    correlations = summary["manipulation"]["tested"][concept]
    return _projection_check(summary, concept, correlations, f"at layer {summary['steering']['tested_layer']}")


def _projection_check(summary: Measurements, concept: str, r_with: Correlations, where: str) -> ManipulationCheck:
    followed, *rivals = r_with
    figures = f"r {interval(r_with[followed])}, to be wholly above {summary['bounds']['manipulation_r']:g}"
    if rivals:
        # The rival to name is the strongest of those whose check does not pass, or else the strongest of all.
        unbeaten = [rival for rival in rivals if not r_with[rival]["passes"]]
        strongest = max(unbeaten or rivals, key=lambda rival: abs(r_with[rival]["value"]))
        figures += f" and beyond its r with {strongest}, {interval(r_with[strongest])}"
    what = "the truth" if concept == summary["target"] else "its own factor"
    name = f"the {concept} projection follows {what} {where}"
    return ManipulationCheck(name=name, figures=figures, passes=r_with[followed]["passes"])


def rating_r_with_truth(summary: Measurements) -> CheckedCorrelation:
    """Returns the rating's r with the truth. It is taken by place, as its key changes if a factor is named `truth`."""
    with_truth, *_with_factors = summary["manipulation"]["rating"].values()
    return with_truth
