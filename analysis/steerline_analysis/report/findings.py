"""A run's measurements in plain sentences, for the report."""

from collections.abc import Iterator, Sequence

from steerline_analysis.phases.steering import PURE, PUSHES, SIGN
from steerline_analysis.report.checks import (
    has_null_band,
    is_beyond_null,
    late_projection_check,
    projection_check_at_tested_layer,
    rating_checks,
)
from steerline_analysis.report.wording import INTERVENTIONS, READOUTS, interval, listing, number
from steerline_analysis.run.held_out import find_effect
from steerline_analysis.statistics.inference import MIN_UNITS
from steerline_analysis.study.controls import missing_controls
from steerline_analysis.study.file import StudyFile
from steerline_analysis.summary_fields import HeldOutEffect, Interaction, Measurements, SteeringSummary
from steerline_data.layers import format_layers

LOW_MASS = 0.1
"""The probability of a question's answers under which it gets a caution."""
_MASS_KEPT = 0.5
"""The share of the digits' probability that a push must leave, or else get a caution."""
_GAP_KEPT = 0.5
"""The share of the gap between the sets that a model keeps on the reversed scale, if it follows that scale."""
_GAP_ON_OPPOSITE = 0.25
"""The share of the gap between the sets that the opposite question may repeat without a caution."""


def describe(spec: StudyFile, summary: Measurements) -> dict[str, list[str]]:
    """Returns the sentences of each topic."""
    return {
        "manipulation": list(_manipulation(spec, summary)),
        "readouts": list(_readouts(spec, summary)),
        "reading": list(_reading(spec, summary)),
        "purifying": list(_purifying(summary)),
        "weights": list(_weights(spec, summary)),
        "fit": list(_fit(spec, summary)),
        "layers": list(_layers(spec, summary)),
        "specificity": list(_specificity(spec, summary)),
        "steering": list(_steering(spec, summary)),
        "interchange": list(_interchange(summary)),
        "lens": list(_lens(spec, summary)),
        "cautions": list(_cautions(spec, summary)),
    }


def _manipulation(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    checks = rating_checks(summary)
    checks += [late_projection_check(summary, name) for name in (spec.target.name, *spec.terms)]
    checks += [projection_check_at_tested_layer(summary, name) for name in spec.factor_names]
    for check in checks:
        result = "Passes" if check["passes"] else "Does not pass"
        yield f"{result}: {check['name']}; {check['figures']}."


def _readouts(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    late = summary["manipulation"]["late"]
    if len(late) == 1:  # a study of version 1 reads the states under the target's question alone
        return
    for name in spec.factor_names:
        places = []
        for readout, by_concept in late.items():
            r = by_concept[name][name]
            mark = " (passes)" if r["passes"] else ""
            places.append(f"{interval(r)} {READOUTS[readout]}{mark}")
        yield f"Over the late layers, the {name} projection follows {name} at r {listing(places)}."


def _reading(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    bound = spec.bounds.accuracy
    for name, reading in summary["reading"].items():
        start = reading["readable_from"]
        where = f"does not stay at {bound:g}" if start is None else f"is {bound:g} or more from layer {start} on"
        yield (
            f"Accuracy for {name} {where}, and averages {interval(reading['late_accuracy'])} over the late layers. "
            f"The filter kept {reading['kept']} of {reading['pairs']} pairs."
        )


def _purifying(summary: Measurements) -> Iterator[str]:
    kept = (f"{term['late_norm_kept']:.0%} of {name}" for name, term in summary["purifying"].items())
    yield f"Over the late layers, purifying keeps on average {listing(kept)} (by norm)."
    yield f"The largest variance inflation among their projections there is {summary['weights']['largest_vif']:.1f}."


def _weights(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    target = spec.target.name
    weights = summary["weights"]
    betas = weights["beta"]
    ranked = sorted(spec.factor_names, key=lambda name: -betas[name]["value"])
    labels = {name: name for name in ranked} | {name: f"the placebo {name}" for name in spec.placebo_names}
    listed = listing(f"{label} {interval(betas[name])}" for name, label in labels.items())
    late = format_layers(weights["layers"])
    yield f"Over layers {late}, the regression's betas in the {target} projection are {listed}."
    if weak := [name for name in ranked if has_null_band(betas[name]) and not is_beyond_null(betas[name])]:
        yield f"For {listing(weak)}, null directions get as large a beta too often to rule out chance."
    for measure, terms in weights["design"].items():
        listed = listing(f"{label} {interval(terms[name]['weight'])}" for name, label in labels.items())
        yield f"By the design, within families, the weights in the {target} {measure} are {listed}."
    for interaction in weights["interactions"]:
        if interaction["measure"] == "projection":
            yield _interaction(interaction)


def _fit(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    weights = summary["weights"]
    r2 = weights["r2"]
    if has_null_band(r2):
        yield f"R² is {interval(r2)}. Null directions, which carry no concept, reach {number(r2['null_high'])}."
    else:
        yield f"R² is {interval(r2)}. Too few pairs were kept to say what meaningless directions would reach."
    yield (
        f"Over all vignettes, the {spec.target.name} projection correlates with the truth at "
        f"{interval(weights['r_truth'])}, and the model's own rating at {number(weights['rating_r_truth'])}. Of "
        f"that projection's variance, {weights['between_families']:.0%} lies between families, where no factor "
        "changes."
    )


def _interaction(interaction: Interaction) -> str:
    first, second = interaction["factors"]
    if interaction["low"] > 0:
        verb = "strengthen"
    elif interaction["high"] < 0:
        verb = "weaken"
    else:
        verb = "are not shown to change"
    return (
        f"By the design, {first} and {second} {verb} each other's effect on the projection: their "
        f"interaction is {interval(interaction)} standard deviations."
    )


def _layers(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    steering = summary["steering"]
    rule = "every factor moves the rating both ways"
    if spec.settings.best_layer == "specific":
        if steering["least_effect"]:
            rule += f", by over {steering['least_effect']:g} of a point"
        if spec.placebos or spec.matched_placebos:
            rule += ", by more than the placebos and random directions do"
        else:
            rule += ", by more than random directions do"
        if spec.control_questions:
            rule += ", and by more than it moves the control questions"
    if steering["best_layer"] is None:
        yield (
            f"No layer qualifies for steering: on half of the families, there is none at which {rule}. The tables of "
            f"specificity and of the manipulation checks are at layer {steering['tested_layer']}, which came closest."
        )
    else:
        noun = "layers" if len(steering["zone"]) > 1 else "layer"
        zone = f"{noun} {format_layers(steering['zone'])}"
        yield f"On half of the families, {rule}, at {zone}. Layer {steering['best_layer']} is the best."


def _specificity(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    steering = summary["steering"]
    added = [row for row in steering["specificity"] if row["intervention"] == "amplify"]
    if spec.control_questions:
        for name in spec.factor_names:
            on_target, *on_controls = [row for row in added if row["concept"] == name]
            controls = listing(f"{row['question']} ({row['kind']}) by {number(row['delta'])}" for row in on_controls)
            yield (
                f"At layer {steering['tested_layer']}, adding {name} moves the rating of {spec.target.name} by "
                f"{number(on_target['delta'])}; and that of {controls}."
            )
    if matched := [row for row in added if row["concept"] in spec.matched_names and row["kind"] == "target"]:
        shifts = listing(f"{row['concept']} by {number(row['delta'])}" for row in matched)
        yield f"The matched placebos, with the factors' answer words, move the rating of {spec.target.name}: {shifts}."
    if spec.control_questions:
        gaps = listing(f"{number(gap)} for {question}" for question, gap in steering["question_gaps"].items())
        yield f"Unsteered, the high set is rated above the low set by {gaps}."


def _steering(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    dose = spec.settings.dose
    steering = summary["steering"]
    effects = steering["effects"]
    if not effects:
        yield f"With {dose.scale} alpha {dose.alpha:g}, no layer qualified for the test against random directions."
        return
    low_set = find_effect(effects, spec.terms[0], "amplify")["n"]
    high_set = find_effect(effects, spec.terms[0], "suppress")["n"]
    yield (
        f"At layer {steering['best_layer']}, with {dose.scale} alpha {dose.alpha:g}, on the held-out families "
        f"({low_set} low and {high_set} high vignettes), in rating points, strongest factor first:"
    )
    for name in steering["ranking"] + spec.placebo_names:
        label = f"{name} (placebo)" if name in spec.placebo_names else name
        of_term = [effect for effect in effects if effect["concept"] == name]
        shifts = ", ".join(f"{INTERVENTIONS[effect['intervention']]} {interval(effect)}" for effect in of_term)
        yield f"{label}: {shifts}."
    pushes = [find_effect(effects, name, push) for name in spec.factor_names for push in PUSHES]
    yield _against_random(pushes)
    yield from _on_reversed_scale(steering, pushes)


def _against_random(pushes: Sequence[HeldOutEffect]) -> str:
    largest = max(abs(end) for effect in pushes for end in (effect["null_low"], effect["null_high"]))
    beyond = sum(is_beyond_null(effect) for effect in pushes)
    wrong_way = max(effect["wrong_way"] for effect in pushes)
    return (
        f"Random directions move it by up to {number(largest)}; {beyond} of the factors' {len(pushes)} pushes go "
        f"beyond them all. Under the least steady push, {wrong_way:.0%} of the vignettes move the wrong way."
    )


def _on_reversed_scale(steering: SteeringSummary, pushes: Sequence[HeldOutEffect]) -> Iterator[str]:
    reversed_gap = steering["set_gap_reversed"]
    if reversed_gap is None:
        return
    kept = sum(SIGN[effect["intervention"]] * effect["reversed"] > 0 for effect in pushes)
    opening = f"With the scale reversed, {kept} of those {len(pushes)} pushes keep their meaning"
    if reversed_gap <= max(0, _GAP_KEPT * steering["set_gap"]):
        yield f"{opening}; but even unsteered the model does not follow that scale, so this control settles nothing."
    elif kept == len(pushes):
        yield f"{opening}."
    else:
        yield f"{opening}; a push that does not may only favour a digit."


def _interchange(summary: Measurements) -> Iterator[str]:
    for factor, found in summary["interchange"].items():
        effect = (
            f"On {found['families']} held-out families, the sentence about {factor} moves the rating by "
            f"{interval(found['effect'])} points"
        )
        if not found["raises_rating"]:
            yield f"{effect}. That is no rise, or one too small or uncertain to judge a push by."
            continue
        yield (
            f"{effect}. At layer {found['layer']} its direction has a share of {interval(found['share'])}. The "
            f"ceiling there is {interval(found['ceiling'])}."
        )


def _lens(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    purified = [name + PURE for name in spec.terms]
    for row in summary["lens"]:
        if row["vector"] in purified:
            tokens = ", ".join(map(repr, row["promotes"]))
            yield f"At layer {row['layer']}, {row['vector']} promotes the tokens {tokens}."


def _cautions(spec: StudyFile, summary: Measurements) -> Iterator[str]:
    if missing := missing_controls(spec):
        yield missing
    if summary["span_fault"]:
        yield f"Claims 10 and 11 are not judged, as this model cannot be pushed on a sentence: {summary['span_fault']}."
    elif spec.version > 1 and not summary["interchange"]:
        yield "Claims 10 and 11 are not judged, as this run is from an earlier release. `study run` adds their test."
    dose = spec.settings.dose
    if summary["run_format"] == 1 and dose.changed_since_format_1:
        yield (
            f"In this run, of format 1, the dose at {dose.positions!r} steered position 0 too, whose norm is far above "
            f"the others'. Today that is written '0,{dose.positions}'."
        )
    yield from _few_pairs_kept(summary)
    yield from _unlikely_answers(summary)
    yield from _opposites_not_told_apart(spec, summary["steering"])
    for effect in summary["steering"]["effects"]:
        if effect["mass"] < _MASS_KEPT * effect["mass_before"]:
            yield (
                f"To {effect['intervention']} {effect['concept']} cuts the digits' probability from "
                f"{effect['mass_before']:.0%} to {effect['mass']:.0%}; the dose may be too large."
            )
    if degenerate := summary["weights"]["degenerate_layers"]:
        yield f"Left out as degenerate (constant or collinear): layers {format_layers(degenerate)}."


def _few_pairs_kept(summary: Measurements) -> Iterator[str]:
    for name, reading in summary["reading"].items():
        had_enough = reading["pairs"] >= MIN_UNITS
        if had_enough and reading["kept"] < MIN_UNITS:
            yield (
                f"The model labels only {reading['kept']} of {name}'s {reading['pairs']} pairs rightly, and its "
                f"direction rests on those. Add or reword pairs, until {MIN_UNITS} or more are kept."
            )


def _unlikely_answers(summary: Measurements) -> Iterator[str]:
    masses = {f"the labels of {name}": reading["mass"] for name, reading in summary["reading"].items()}
    masses["the rating's digits"] = summary["rating"]["mass"]
    masses |= {f"the digits of {name}": mass for name, mass in summary["steering"]["control_mass"].items()}
    for subject, mass in masses.items():
        if mass < LOW_MASS:
            yield f"The model gives {subject} only {mass:.1%} of its probability; reword the question or the answer."


def _opposites_not_told_apart(spec: StudyFile, steering: SteeringSummary) -> Iterator[str]:
    gaps = steering["question_gaps"]
    for name, kind in spec.question_kinds.items():
        if kind == "opposite" and 0 < _GAP_ON_OPPOSITE * gaps[spec.target.name] < gaps[name]:
            yield (
                f"Even unsteered, the model rates the high set higher on {name} too, the opposite of "
                f"{spec.target.name}. If it does not tell the questions apart, no push can be specific to one."
            )
