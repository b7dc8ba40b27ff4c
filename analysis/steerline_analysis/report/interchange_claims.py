"""The evidence for claims 10 and 11, from the interchange."""

from collections.abc import Sequence

from steerline_analysis.report.checks import CHANCE, above, below, never_failing
from steerline_analysis.report.verdicts import Evidence
from steerline_analysis.report.wording import interval
from steerline_analysis.study.controls import missing_controls
from steerline_analysis.study.file import StudyFile
from steerline_analysis.summary_fields import ClaimCheck, ManipulationCheck, Measurements


def directions_are_used(spec: StudyFile, summary: Measurements, factors: Sequence[str] | None = None) -> Evidence:
    """Returns the evidence for claim 10, about these `factors` or else all."""
    checks = []
    rests_on = []
    for factor in factors or spec.factor_names:
        checks += _use_checks(spec, summary, factor)
        rests_on += _push_can_stand_for_the_sentence(spec, summary, factor)
    return Evidence(checks, rests_on, missing_controls(spec))


def factors_are_separate(spec: StudyFile, summary: Measurements) -> Evidence:
    """Returns the evidence for claim 11."""
    checks = []
    rests_on = []
    for factor in spec.factor_names:
        checks += _separation_checks(spec, summary, factor)
        rests_on += _push_can_stand_for_the_sentence(spec, summary, factor)
    return Evidence(checks, rests_on)


def _separation_checks(spec: StudyFile, summary: Measurements, factor: str) -> list[ClaimCheck]:
    found = summary["interchange"][factor]
    moves_its_answer = above(f"{factor}'s share of the answer about {factor}", found["own_question"], spec.bounds.share)
    checks = [never_failing(moves_its_answer)]  # a direction that does little does not show two factors to be one
    for lead in found["over_factors_when_asked"]:
        subject = f"{factor}'s lead over {lead['rival']} in the answer about {factor}"
        check = above(subject, lead, spec.bounds.share_gap)
        if moves_its_answer["outcome"] != "holds":
            # Two directions that do little do about equally much, and would pass for one axis.
            check = never_failing(check)
        checks.append(check)
    # A model with two factors may still let either one raise the rating from any sentence, so this refutes nothing.
    for lead in found["over_factors"]:
        subject = f"{factor}'s lead over {lead['rival']} in the rating"
        checks.append(never_failing(above(subject, lead, 0)))
    return checks


def _use_checks(spec: StudyFile, summary: Measurements, factor: str) -> list[ClaimCheck]:
    found = summary["interchange"][factor]
    checks = []
    for way, share in found["ways"].items():
        checks.append(above(f"{factor}'s share when pushed {way}", share, spec.bounds.share))
    for lead in found["over_placebos"]:
        checks.append(above(f"{factor}'s lead over {lead['rival']} when pushed {lead['way']}", lead, 0))
    for question, excess in found["excess"].items():
        checks.append(below(f"{factor}'s excess over its sentence on {question}", excess, spec.bounds.share_gap))
    return checks


def _push_can_stand_for_the_sentence(spec: StudyFile, summary: Measurements, factor: str) -> list[ManipulationCheck]:
    """Checks that there is an effect to take a share of, and that the direction is the factor's in the sentence too."""
    found = summary["interchange"][factor]
    effect = ManipulationCheck(
        name=f"the sentence about {factor} raises the rating",
        figures=f"by {interval(found['effect'])} points, to be beyond chance and {spec.bounds.least_effect:g} or more",
        passes=found["raises_rating"],
    )
    accuracy = ManipulationCheck(
        name=f"the direction for {factor} reads held-out pairs at layer {found['layer']}",
        figures=f"its accuracy is {interval(found['accuracy'])}, to be wholly above chance",
        passes=found["accuracy"]["low"] > CHANCE,
    )
    dose = ManipulationCheck(
        name=f"the sentence about {factor} moves the states along its direction",
        figures=f"the dose is {interval(found['dose'])}, to be wholly above 0",
        passes=found["dose"]["low"] > 0,
    )
    return [effect, accuracy, dose]
