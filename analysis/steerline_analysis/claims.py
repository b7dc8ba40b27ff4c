"""The paper's nine claims, each judged from a run's summary by a fixed rule.

A claim is a list of checks. It is supported if all hold, not supported if one fails, and otherwise inconclusive.
A check holds or fails only when its whole 95% interval lies on one side of its bound.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from steerline_analysis.held_out import find_effect
from steerline_analysis.inference import LEVEL
from steerline_analysis.steering import PUSHES, SIGN
from steerline_analysis.study_file import StudyFile
from steerline_analysis.wording import interval, listing, number

MIN_UNITS = 10
"""Families, or for the first two claims pairs, under which no verdict is given."""
Summary = Mapping[str, Any]


@dataclass(frozen=True)
class Check:
    text: str
    outcome: Literal["holds", "fails", "open"]


def judge_claims(spec: StudyFile, summary: Summary) -> list[dict[str, Any]]:
    """Each claim's `number`, `claim`, `rule`, `verdict`, `checks`, and `too_few` if that withholds a verdict."""
    steering = summary["steering"]
    pairs = min(reading["pairs"] for reading in summary["reading"].values()), "pairs"
    families = summary["families"], "families"
    tested = min((effect["families"] for effect in steering["effects"]), default=summary["families"] // 2)
    held_out = tested, "held-out families" if steering["effects"] else "choosing families"
    claims: list[tuple[Callable[[StudyFile, Summary], list[Check]], tuple[int, str], bool]] = [
        (_readable, pairs, True),
        (_no_transfer, pairs, True),
        (_factor_weights, families, True),
        (_placebo_weight, families, bool(spec.placebos)),
        (_fit, families, True),
        (_trend, families, bool(spec.theory)),
        (_steerable, held_out, True),
        (_asymmetry, held_out, bool(spec.theory)),
        (_knockout, held_out, True),
    ]
    judged = []
    for index, ((check, (units, unit), applies), (claim, rule)) in enumerate(zip(claims, _words(spec), strict=True)):
        checks = check(spec, summary) if applies else []
        outcomes = {check.outcome for check in checks}
        verdict = "not supported" if "fails" in outcomes else "inconclusive" if "open" in outcomes else "supported"
        too_few = None
        if not applies:
            verdict = "not applicable"
        elif units < MIN_UNITS:
            verdict, too_few = "inconclusive", f"{units} {unit}, of {MIN_UNITS} needed"
        judged.append(
            {"number": index + 1, "claim": claim, "rule": rule, "verdict": verdict, "too_few": too_few}
            | {"checks": [asdict(check) for check in checks]}
        )
    return judged


def _words(spec: StudyFile) -> list[tuple[str, str]]:
    bounds, factors = spec.bounds, listing(spec.factor_names)
    trigger, amplifier = (spec.theory.trigger, spec.theory.amplifier) if spec.theory else ("a trigger", "an amplifier")
    placebos = listing(spec.placebo_names) or "a placebo"
    return [
        (
            "Every concept is read near-perfectly from the middle layers on",
            f"Each concept's held-out accuracy, averaged over the late layers, is above {bounds.accuracy:g}.",
        ),
        (
            "Early directions do not carry over to late layers",
            f"At late layers, each concept's early directions lose more than {bounds.transfer_loss:g} of accuracy.",
        ),
        (
            f"The weights of {factors} are substantial and significant",
            f"Each factor's mean late beta is above {bounds.factor_beta:g} and above its null directions.",
        ),
        (
            f"The weight of {placebos} is near zero",
            f"Each placebo's mean late beta is within ±{bounds.placebo_beta:g}.",
        ),
        (
            "The fit is good and tracks the truth",
            f"Mean late R² is above {bounds.r2:g} and above its null; r with the truth is above {bounds.r_truth:g}.",
        ),
        (
            f"The weight of {trigger} falls against that of {amplifier}, which leads at the end",
            "The trigger's share of the two betas falls over the late layers, the amplifier's beta is the larger at "
            "the last one, and both betas are above their nulls.",
        ),
        (
            f"Steering works both ways for {factors}" + (f", and not for {placebos}" if spec.placebos else ""),
            "A layer qualifies. There each factor moves the rating up and down, beyond all random directions, and "
            f"each placebo by under {bounds.placebo_shift:g} of the weakest factor's effect.",
        ),
        (
            f"Suppression is stronger for {trigger}, amplification for {amplifier}",
            "Both paired differences are above zero, and both winning pushes go beyond all random directions.",
        ),
        (
            "Knockout lowers the rating",
            "Projecting out each factor lowers the high set's rating, beyond all random directions.",
        ),
    ]


def _readable(spec: StudyFile, summary: Summary) -> list[Check]:
    readings = summary["reading"].items()
    return [_above(f"{name} accuracy", reading["late_accuracy"], spec.bounds.accuracy) for name, reading in readings]


def _no_transfer(spec: StudyFile, summary: Summary) -> list[Check]:
    readings = summary["reading"].items()
    return [_above(f"{name} loss", reading["transfer_loss"], spec.bounds.transfer_loss) for name, reading in readings]


def _factor_weights(spec: StudyFile, summary: Summary) -> list[Check]:
    checks = []
    for name in spec.factor_names:
        beta = summary["weights"]["beta"][name]
        checks += [_above(f"{name} beta", beta, spec.bounds.factor_beta), _beats_null(f"{name} beta", beta)]
    return [*checks, _carry_signal(summary, [spec.target.name, *spec.factor_names])]


def _placebo_weight(spec: StudyFile, summary: Summary) -> list[Check]:
    bound, betas = spec.bounds.placebo_beta, summary["weights"]["beta"]
    checks = [_between(f"{name} beta", betas[name], -bound, bound) for name in spec.placebo_names]
    return [*checks, _carry_signal(summary, [spec.target.name, *spec.placebo_names])]


def _fit(spec: StudyFile, summary: Summary) -> list[Check]:
    weights = summary["weights"]
    return [
        _above("R²", weights["r2"], spec.bounds.r2),
        _beats_null("R²", weights["r2"]),
        _above("r with the truth", weights["r_truth"], spec.bounds.r_truth),
        _carry_signal(summary, [spec.target.name, *spec.factor_names]),
    ]


def _trend(spec: StudyFile, summary: Summary) -> list[Check]:
    assert spec.theory
    weights, names = summary["weights"], [spec.theory.trigger, spec.theory.amplifier]
    return [
        _between(f"slope of {names[0]}'s share", weights["trend"]["slope"], -math.inf, 0),
        _above(f"{names[1]}'s final lead", weights["trend"]["final_lead"], 0),
        *(_beats_null(f"{name} beta", weights["beta"][name]) for name in names),
        _carry_signal(summary, [spec.target.name, *names]),
    ]


def _steerable(spec: StudyFile, summary: Summary) -> list[Check]:
    steering = summary["steering"]
    if steering["best_layer"] is None:
        return [Check("no layer qualifies", "fails")]
    checks = [check for name in spec.factor_names for kind in PUSHES for check in _moves(summary, name, kind)]
    bound = steering["placebo_bound"]
    checks += [
        _between(f"{kind} {name}", find_effect(steering["effects"], name, kind), -bound, bound)
        for name in spec.placebo_names
        for kind in PUSHES
    ]
    return [*checks, _carry_signal(summary, spec.factor_names)]


def _asymmetry(spec: StudyFile, summary: Summary) -> list[Check]:
    assert spec.theory
    steering, winners = summary["steering"], {"suppress": spec.theory.trigger, "amplify": spec.theory.amplifier}
    if steering["best_layer"] is None:
        return [Check("no layer qualifies, so none was tested", "open")]
    return [
        *(_above(f"{name}'s advantage to {kind}", steering["asymmetry"][kind], 0) for kind, name in winners.items()),
        *(
            _beats_null(f"{kind} {name}", find_effect(steering["effects"], name, kind))
            for kind, name in winners.items()
        ),
        _carry_signal(summary, winners.values()),
    ]


def _knockout(spec: StudyFile, summary: Summary) -> list[Check]:
    if summary["steering"]["best_layer"] is None:
        return [Check("no layer qualifies, so none was tested", "open")]
    checks = [check for name in spec.factor_names for check in _moves(summary, name, "knockout")]
    return [*checks, _carry_signal(summary, spec.factor_names)]


def _moves(summary: Summary, name: str, kind: str) -> list[Check]:
    effect = find_effect(summary["steering"]["effects"], name, kind)
    bounds = (0, math.inf) if SIGN[kind] > 0 else (-math.inf, 0)
    return [_between(f"{kind} {name}", effect, *bounds), _beats_null(f"{kind} {name}", effect)]


def _above(subject: str, estimate: Summary, bound: float) -> Check:
    return _between(subject, estimate, bound, math.inf)


def _between(subject: str, estimate: Summary, low: float, high: float) -> Check:
    wanted = f"above {low:g}" if high == math.inf else f"below {high:g}" if low == -math.inf else f"within ±{high:.2g}"
    holds = low < estimate["low"] and estimate["high"] < high
    fails = estimate["high"] <= low or high <= estimate["low"]
    return Check(f"{subject} {interval(estimate)}, to be {wanted}", "holds" if holds else "fails" if fails else "open")


def _beats_null(subject: str, estimate: Summary) -> Check:
    """Never fails: not to beat a null is no evidence of absence."""
    band = f"{number(estimate['null_low'])} to {number(estimate['null_high'])}"
    return Check(f"{subject}, to be beyond its null ({band})", "holds" if estimate["p_null"] <= LEVEL / 2 else "open")


def _carry_signal(summary: Summary, names: Iterable[str]) -> Check:
    """A direction at chance may be the filter's doing, and whatever it shows is not about its concept."""
    weakest = min(names, key=lambda name: summary["reading"][name]["late_accuracy"]["low"])
    accuracy = summary["reading"][weakest]["late_accuracy"]
    text = f"the least readable direction used ({weakest}) {interval(accuracy)}, to be above chance"
    return Check(text, "holds" if accuracy["low"] > 0.5 else "open")
