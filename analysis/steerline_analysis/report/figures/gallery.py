"""Which figures a run gets, with their names and captions."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import polars as pl
from matplotlib.figure import Figure

from steerline_analysis.report.figures import controls, interchange, reading, steering, weights
from steerline_analysis.report.figures.canvas import SavedFigure, Styles, save, styles
from steerline_analysis.report.figures.heatmaps import ModelTables, draw_heatmaps
from steerline_analysis.report.summary import Findings
from steerline_analysis.study.file import StudyFile

_CHOSEN_LAYER = "9-chosen-layer"
_DOSE_RESPONSE = "dose-response"
_SHARE_BY_LAYER = "interchange"
_SHARES = "interchange-rivals"
_SEPARATION = "interchange-factors"
OCCASIONAL_FIGURES = (_CHOSEN_LAYER, _DOSE_RESPONSE, _SHARE_BY_LAYER, _SHARES, _SEPARATION)
"""The figures that a run has only if a layer qualifies, or only with the interchange."""


class _Drawing(NamedTuple):
    caption: str
    draw: Callable[[], Figure]


def draw_figures(folder: Path, spec: StudyFile, findings: Findings) -> dict[str, SavedFigure]:
    """Writes the run's figures into `folder`, and returns them by name."""
    looks = styles(spec.target.name, spec.terms + spec.matched_names)
    drawings = _of_every_run(findings, looks)
    if findings.summary["steering"]["best_layer"] is not None:
        drawings |= _at_chosen_layer(spec, findings, looks)
    if "interchange" in findings.tables:
        drawings |= _of_the_interchange(spec, findings.tables["interchange"], looks)
    model = findings.summary["model"]
    saved = draw_heatmaps(folder, [ModelTables(model["name"], model["layers"], findings.tables)])
    saved += [save(folder, name, drawing.caption, drawing.draw) for name, drawing in drawings.items()]
    return {figure.name: figure for figure in saved}


def _of_every_run(findings: Findings, looks: Styles) -> dict[str, _Drawing]:
    summary = findings.summary
    tables = findings.tables
    placebos = summary["placebos"] + summary["matched_placebos"]
    best = summary["steering"]["best_layer"]
    zone = summary["steering"]["zone"]
    return {
        "specificity": _Drawing(
            f"Each direction's shift of the target's rating beside its shifts of the control questions, at layer "
            f"{summary['steering']['tested_layer']} on the held-out families, with 95% intervals. A push that steers "
            "the target moves its bar further than the others, and further than the placebos move it.",
            lambda: controls.specificity(tables["specificity"], placebos),
        ),
        "readouts": _Drawing(
            "How each factor's purified projection follows what the story says, within families, with 95% intervals. "
            "It should follow its own factor, and that more than the others.",
            lambda: controls.readouts(tables["readouts"], summary["factors"], looks),
        ),
        "design": _Drawing(
            "Each term's weight in the target's projection by the factorial design, with 95% intervals, beside the "
            "regression's beta. Where they part, the beta reflects what the projections share, and not the factor.",
            lambda: controls.design_curves(tables["design"], tables["regression"], looks),
        ),
        "2-accuracy": _Drawing(
            "Figure 2. Accuracy on all held-out pairs, with 95% intervals. The filter applies to training folds only.",
            lambda: reading.accuracy_curves(tables["accuracy"], looks),
        ),
        "3-transfer": _Drawing(
            "Figure 3. Each layer's direction, tried on held-out pairs at every layer. Early directions at late layers "
            "are at the bottom right.",
            lambda: reading.transfer_matrices(tables["transfer"]),
        ),
        "purification": _Drawing(
            "What purifying keeps of each direction, and its cosines with the others before and after.",
            lambda: reading.purification(tables["purification"], tables["cosines"], looks),
        ),
        "5-weights": _Drawing(
            "Figure 5. Each weight in the target's projection, with 95% intervals by family. The grey band is what "
            "that weight would be with a null direction in its place.",
            lambda: weights.beta_curves(tables["regression"], tables["rating_regression"], looks),
        ),
        "6-fit": _Drawing(
            "Figure 6. How much of the target's projection the weights explain, and how well it tracks the truth, "
            "with 95% intervals by family.",
            lambda: weights.fit_curves(tables["regression"]),
        ),
        "cells": _Drawing(
            "Means by the factors' designed levels, with 95% intervals by family.",
            lambda: weights.cell_plot(tables["cells"]),
        ),
        "8-steering": _Drawing(
            "Figure 8. Shift of the rating when one layer is steered, on all families, with 95% intervals. The random "
            "directions (the largest shift of three) and any matched placebos are on the choosing families.",
            lambda: steering.shift_curves(
                tables["steering"], tables["steering_random"], tables.get("steering_matched"), best, zone, looks
            ),
        ),
    }


def _at_chosen_layer(spec: StudyFile, findings: Findings, looks: Styles) -> dict[str, _Drawing]:
    best = findings.summary["steering"]["best_layer"]
    caption = f"Figure 9. Layer {best}, on the held-out families."
    if findings.summary["steering"]["set_gap_reversed"] is not None:
        caption += (
            " Ratings on the reversed scale are mapped back, so a diamond on its bar's side means that the push kept "
            "its meaning."
        )
    return {
        _CHOSEN_LAYER: _Drawing(caption, lambda: steering.chosen_layer(findings.tables["held_out"], looks)),
        _DOSE_RESPONSE: _Drawing(
            f"Dose and response at layer {best} on the held-out families, and the probability left on the digits.",
            lambda: steering.dose_response(findings.tables["dose"], spec.settings.dose.scale, looks),
        ),
    }


def _of_the_interchange(spec: StudyFile, table: pl.DataFrame, looks: Styles) -> dict[str, _Drawing]:
    drawings = {
        _SHARE_BY_LAYER: _Drawing(
            "How much of its sentence's effect a push along each factor's direction has, by layer, on the choosing "
            "families, with 95% intervals. The ceiling is what the whole mean difference of the two sentences' states "
            "does, added in the same way. The ring is the best layer's share on the held-out families.",
            lambda: interchange.share_by_layer(table, looks),
        ),
        _SHARES: _Drawing(
            "Each direction's share at the best layer, on the held-out families, with 95% intervals. All are pushed "
            "as far as the factor's own, except the whole state. A direction that is used passes the dotted bound "
            "both ways. Its bar is also longer than the light grey ones, whichever way they point: those are the "
            "matched placebos and random directions. A name that ends in .pure has the other factors projected out.",
            lambda: interchange.shares_at_best_layer(table, spec.bounds.share, looks),
        ),
    }
    if len(spec.factors) > 1:
        drawings[_SEPARATION] = _Drawing(
            "Every factor's direction on each factor's sentence, with 95% intervals. If the factors are separate, a "
            "sentence's own direction has the longer bar under both questions. On one axis, the bars are alike.",
            lambda: interchange.separation(table, looks),
        )
    return drawings
