"""A run's summary in plain sentences, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from steerline_analysis.held_out import find_effect
from steerline_analysis.inference import LEVEL
from steerline_analysis.steering import PUSHES, SIGN
from steerline_analysis.study_file import StudyFile
from steerline_analysis.wording import interval, listing, number
from steerline_data.layers import format_layers

LOW_MASS = 0.1
Summary = Mapping[str, Any]


def describe(spec: StudyFile, summary: Summary) -> dict[str, list[str]]:
    return {
        "reading": list(_reading(spec, summary)),
        "purifying": list(_purifying(summary)),
        "weights": list(_weights(spec, summary)),
        "layers": list(_layers(spec, summary)),
        "steering": list(_steering(spec, summary)),
        "cautions": list(_cautions(summary)),
    }


def short_answers(spec: StudyFile, summary: Summary) -> dict[str, str]:
    """The paper's three questions, each in a line that goes no further than the verdicts do."""
    verdict = {claim["number"]: claim["verdict"] for claim in summary["claims"]}
    betas, best = summary["weights"]["beta"], summary["steering"]["best_layer"]
    weights = listing(f"{name} {number(betas[name]['value'])}" for name in spec.terms)
    firm = {"supported": "clearly", "not supported": "not all", "inconclusive": "not shown to be"}[verdict[3]]
    starts = [reading["readable_from"] for reading in summary["reading"].values()]
    read = (
        "Not every concept is read well" if None in starts else f"Every concept is read well from layer {max(starts)}"
    )
    steered = {
        "supported": f"Yes, at layer {best}: every factor moves the rating both ways, beyond chance.",
        "not supported": "Not in the way that the paper claims.",
        "inconclusive": "This run does not settle it.",
    }
    return {
        "weights": f"The weights are {weights}; the factors' are {firm} substantial.",
        "layers": f"{read}; " + ("no layer qualifies for steering." if best is None else f"layer {best} steers best."),
        "steering": steered[verdict[7]],
    }


def _reading(spec: StudyFile, summary: Summary) -> Iterator[str]:
    for name, reading in summary["reading"].items():
        start, bound = reading["readable_from"], spec.bounds.accuracy
        where = f"does not stay at {bound:g}" if start is None else f"is {bound:g} or more from layer {start} on"
        yield (
            f"Accuracy for {name} {where}, and averages {interval(reading['late_accuracy'])} over the late layers. "
            f"The filter kept {reading['kept']} of {reading['pairs']} pairs."
        )


def _purifying(summary: Summary) -> Iterator[str]:
    kept = (f"{term['late_norm_kept']:.0%} of {name}" for name, term in summary["purifying"].items())
    yield f"Over the late layers, purifying keeps on average {listing(kept)} (by norm)."
    yield f"The largest variance inflation among their projections there is {summary['weights']['largest_vif']:.1f}."


def _weights(spec: StudyFile, summary: Summary) -> Iterator[str]:
    weights, target = summary["weights"], spec.target.name
    betas = weights["beta"]
    ranked = sorted(spec.factor_names, key=lambda name: -betas[name]["value"])
    said = [f"{name} by {interval(betas[name])}" for name in ranked]
    said += [f"the placebo {name} by {interval(betas[name])}" for name in spec.placebo_names]
    yield f"Over layers {format_layers(weights['layers'])}, the model's {target} weighs {listing(said)}."
    if weak := [name for name in ranked if not betas[name]["p_null"] <= LEVEL / 2]:
        yield f"For {listing(weak)}, null directions get as large a weight too often to rule out chance."
    yield (
        f"R² is {interval(weights['r2'])}; null directions reach {number(weights['r2']['null_high'])}. The {target} "
        f"projection correlates with the truth at {interval(weights['r_truth'])}, and the model's own rating at "
        f"{number(weights['rating_r_truth'])}."
    )
    for contrast in weights["interactions"]:
        if contrast["measure"] == "projection":
            first, second = contrast["factors"]
            shown = (
                "strengthen" if contrast["low"] > 0 else "weaken" if contrast["high"] < 0 else "are not shown to change"
            )
            yield (
                f"By the cell means, {first} and {second} {shown} each other's effect: their interaction is "
                f"{interval(contrast)} standard deviations."
            )


def _layers(spec: StudyFile, summary: Summary) -> Iterator[str]:
    steering = summary["steering"]
    rule = "every factor moves the rating both ways"
    if spec.settings.best_layer == "specific":
        rule += f", by more than {'the placebos and ' if spec.placebos else ''}random directions do"
    if steering["best_layer"] is None:
        yield f"No layer qualifies for steering: on half of the families, there is none at which {rule}."
    else:
        zone = f"layer{'s' * (len(steering['zone']) > 1)} {format_layers(steering['zone'])}"
        yield f"On half of the families, {rule}, at {zone}. Layer {steering['best_layer']} is the best."


def _steering(spec: StudyFile, summary: Summary) -> Iterator[str]:
    steering, dose = summary["steering"], spec.settings.dose
    effects = steering["effects"]
    if not effects:
        yield f"With {dose.scale} alpha {dose.alpha:g}, no layer qualified, so none was tested."
        return
    yield (
        f"At layer {steering['best_layer']}, with {dose.scale} alpha {dose.alpha:g}, on the held-out families "
        f"({effects[0]['n']} low and {effects[1]['n']} high vignettes), in rating points, strongest factor first:"
    )
    for name in steering["ranking"] + spec.placebo_names:
        up, down, out = (interval(find_effect(effects, name, kind)) for kind in SIGN)
        yield f"{name}{' (placebo)' * (name in spec.placebo_names)}: added {up}, subtracted {down}, knocked out {out}."
    pushes = [find_effect(effects, name, kind) for name in spec.factor_names for kind in PUSHES]
    reach = max(abs(effect[end]) for effect in pushes for end in ("null_low", "null_high"))
    beyond = sum(effect["p_null"] <= LEVEL / 2 for effect in pushes)
    wrong = max(effect["wrong_way"] for effect in pushes)
    yield (
        f"Random directions move it by up to {number(reach)}; {beyond} of the factors' {len(pushes)} pushes go beyond "
        f"them all. Under the least steady push, {wrong:.0%} of the vignettes move the wrong way."
    )
    survive = sum(SIGN[effect["intervention"]] * effect["reversed"] > 0 for effect in pushes)
    reverse = f"With the scale reversed, {survive} of those {len(pushes)} pushes keep their meaning"
    if steering["set_gap_reversed"] <= max(0, steering["set_gap"] / 2):
        yield f"{reverse}; but even unsteered the model does not follow that scale, so this control settles nothing."
    else:
        yield reverse + ("." if survive == len(pushes) else "; a push that does not may only favour a digit.")


def _cautions(summary: Summary) -> Iterator[str]:
    masses = {f"the labels of {name}": reading["mass"] for name, reading in summary["reading"].items()}
    for subject, mass in (masses | {"the rating's digits": summary["rating"]["mass"]}).items():
        if mass < LOW_MASS:
            yield f"The model gives {subject} only {mass:.1%} of its probability; reword the question or the answer."
    for effect in summary["steering"]["effects"]:
        if effect["mass"] < effect["mass_before"] / 2:
            yield (
                f"To {effect['intervention']} {effect['concept']} cuts the digits' probability from "
                f"{effect['mass_before']:.0%} to {effect['mass']:.0%}; the dose may be too large."
            )
    if degenerate := summary["weights"]["degenerate_layers"]:
        yield f"Left out as degenerate (constant or collinear): layers {format_layers(degenerate)}."
