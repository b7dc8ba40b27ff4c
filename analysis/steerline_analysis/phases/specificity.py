"""Phase IV's controls: by how much a push moves the target's rating more than its rivals' shifts.

    margin = the target's shift - the rival's shift, both signed as the intervention intends

A rival is the same push under a control question, or a matched placebo's push under the target's question. A rival
counts whichever way it moves, except the opposite question: to move that one the other way is what the target implies.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from steerline_analysis.phases.steering import SIGN, mean_kl
from steerline_analysis.statistics.inference import clustered_mean
from steerline_analysis.study.file import StudyFile
from steerline_analysis.summary_fields import Margin, QuestionShift


class Trial(NamedTuple):
    """An intervention on a concept's direction, and the question under which its shift is measured."""

    concept: str
    intervention: str
    question: str


ShiftsByTrial = dict[Trial, pl.DataFrame]
"""The `vignette_shifts` at one layer. The trials of one intervention have the same vignettes, in the same order."""


class _Rival(NamedTuple):
    name: str
    kind: str
    trial: Trial


def rival_signs(kind: str) -> tuple[int, ...]:
    """Returns the ways in which the shift of a rival of this kind counts against the target's."""
    return (1,) if kind == "opposite" else (1, -1)


def question_shifts(spec: StudyFile, shifts: ShiftsByTrial, layer: int) -> list[QuestionShift]:
    """Returns each trial's mean shift: the rows of the table `specificity`, each with its `kl` too."""
    rows = []
    for trial, vignettes in shifts.items():
        shift = clustered_mean(vignettes["shift"].to_numpy(), vignettes["family"].to_numpy())
        rows.append(
            QuestionShift(
                concept=trial.concept,
                layer=layer,
                intervention=trial.intervention,
                question=trial.question,
                kind=spec.question_kinds[trial.question],
                delta=float(shift.value),
                low=float(shift.low),
                high=float(shift.high),
                kl=mean_kl(vignettes),
            )
        )
    return rows


def margins(spec: StudyFile, shifts: ShiftsByTrial, factor: str, intervention: str) -> list[Margin]:
    """Returns the factor's margin over each rival, paired by vignette. Of two ways to count one, it takes the worse."""
    of_factor = shifts[Trial(factor, intervention, spec.target.name)]
    rows = []
    for rival in _rivals(spec, factor, intervention):
        of_rival = shifts[rival.trial]
        assert of_factor["id"].equals(of_rival["id"])
        counted = of_rival["shift"].to_numpy()[:, None] * rival_signs(rival.kind)  # [vignettes, signs]
        leads = SIGN[intervention] * (of_factor["shift"].to_numpy()[:, None] - counted)
        margin = clustered_mean(leads, of_factor["family"].to_numpy())  # [signs]
        rows.append(
            Margin(
                concept=factor,
                intervention=intervention,
                rival=rival.name,
                kind=rival.kind,
                value=float(np.min(margin.value)),
                low=float(np.min(margin.low)),
                high=float(np.min(margin.high)),
            )
        )
    return rows


def _rivals(spec: StudyFile, factor: str, intervention: str) -> list[_Rival]:
    questions = [
        _Rival(control.name, control.kind, Trial(factor, intervention, control.name))
        for control in spec.control_questions
    ]
    placebos = [_Rival(name, "placebo", Trial(name, intervention, spec.target.name)) for name in spec.matched_names]
    return questions + placebos
