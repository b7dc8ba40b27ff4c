"""The interchange over a run: its table, and what claims 10 and 11 are judged on."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from steerline_analysis.phases.interchange import (
    WAYS,
    Response,
    excess,
    held_out_accuracy,
    lead,
    sentence_matters,
    share,
)
from steerline_analysis.run.interchange_plan import FACTOR, Experiment, InterchangePlan, Question
from steerline_analysis.statistics.inference import mean_of
from steerline_analysis.summary_fields import FactorInterchange, ShareLead


@dataclass(frozen=True)
class InterchangeAssessment:
    summary: dict[str, FactorInterchange]
    tables: dict[str, pl.DataFrame]


def assess_interchange(plans: Mapping[str, InterchangePlan]) -> InterchangeAssessment:
    """Returns the findings of each factor's plan. A run without the interchange has no plans, and no findings."""
    if not plans:
        return InterchangeAssessment({}, {})
    rows = []
    for plan in plans.values():
        for experiment in (plan.screen, *plan.tests):
            rows += _table_rows(plan, experiment)
    summary = {factor: _summary(plan) for factor, plan in plans.items()}
    return InterchangeAssessment(summary, {"interchange": pl.DataFrame(rows).fill_nan(None)})


def _table_rows(plan: InterchangePlan, experiment: Experiment) -> list[dict[str, object]]:
    """Returns a row for each push, with its share over both ways, and in each way."""
    least_effect = plan.spec.bounds.least_effect
    rows = []
    for (concept, layer), shifts in plan.shifts(experiment).group_by("concept", "layer", maintain_order=True):
        both_ways = Response.of(shifts)
        pooled = share(both_ways, least_effect)
        row: dict[str, object] = {
            "concept": concept,
            "factor": plan.factor,
            "layer": layer,
            "question": experiment.question.name,
            "kind": experiment.question.kind,
            "share": pooled["value"],
            "low": pooled["low"],
            "high": pooled["high"],
            "role": shifts["role"][0],
            "half": experiment.half,
            "families": len(both_ways.families),
            "dose": shifts["dose"][0],
            "shift": both_ways.shift.mean(),
            "effect": both_ways.effect.mean(),
        }
        for way in WAYS:
            one_way = share(Response.of(shifts.filter(way=way)), least_effect)
            row |= {way: one_way["value"], f"{way}_low": one_way["low"], f"{way}_high": one_way["high"]}
        rows.append(row)
    return rows


def _summary(plan: InterchangePlan) -> FactorInterchange:
    spec = plan.spec
    least_effect = spec.bounds.least_effect
    shifts = {experiment.question: plan.shifts(experiment) for experiment in plan.tests}
    on_target = shifts[Question(spec.target.name, "target")]
    on_own_question = shifts[Question(plan.factor, FACTOR)]
    own_on_target = on_target.filter(role="own")
    own = Response.of(own_on_target)

    over_placebos = []
    for way in WAYS:
        over_placebos += _leads(on_target.filter(way=way), ("placebo", "random"), way, least_effect)

    excesses = {}
    for control in spec.control_questions:
        on_control = Response.of(shifts[Question(control.name, control.kind)])
        same_families = own_on_target.filter(pl.col("family").is_in(on_control.families))
        excesses[control.name] = excess(on_control, Response.of(same_families), least_effect)

    return FactorInterchange(
        layer=plan.layer,
        families=len(own.families),
        accuracy=held_out_accuracy(plan.pair_differences()),
        dose=mean_of(plan.doses_by_family()).as_dict(),
        effect=own.sentence_effect(),
        raises_rating=sentence_matters(own, least_effect) and own.sign > 0,
        share=share(own, least_effect),
        ways={way: share(Response.of(own_on_target.filter(way=way)), least_effect) for way in WAYS},
        ceiling=share(Response.of(on_target.filter(role="state")), least_effect),
        over_placebos=over_placebos,
        excess=excesses,
        own_question=share(Response.of(on_own_question.filter(role="own")), least_effect),
        over_factors=_leads(on_target, ("factor",), "both", least_effect),
        over_factors_when_asked=_leads(on_own_question, ("factor",), "both", least_effect),
    )


def _leads(shifts: pl.DataFrame, roles: tuple[str, ...], way: str, least_effect: float) -> list[ShareLead]:
    """Returns the lead of the factor's own direction over each direction in one of these `roles`."""
    own = Response.of(shifts.filter(role="own"))
    rivals = shifts.filter(pl.col("role").is_in(roles)).group_by("concept", maintain_order=True)
    return [
        ShareLead(rival=name, way=way, **lead(own, Response.of(of_rival), least_effect)) for (name,), of_rival in rivals
    ]
