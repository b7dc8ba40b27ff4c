"""Settings given on the command line in place of the study file's."""

import math
from collections.abc import Mapping
from numbers import Real

from steerline_analysis.study.file import Dose, StudyFile
from steerline_data.errors import SteerlineError


def as_published(spec: StudyFile, model: str, alpha: float | None = None) -> StudyFile:
    """Returns the study with the paper's filter, sets, dose, best layer and knockout.

    The dose is `alpha`, or else that of the model's family.
    """
    if alpha is None:
        alpha = _published_alpha(spec, model)
    published = {
        "filter": "strict",
        "sets": "fixed",
        "steered": "all",
        "dose": Dose(scale="absolute"),
        "best_layer": "largest",
        "knockout": "zero",
    }
    return with_alpha(_with_settings(spec, published), alpha)


def with_alpha(spec: StudyFile, alpha: float) -> StudyFile:
    if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise SteerlineError(f"--alpha must be above 0, not {alpha!r}")
    dose = spec.settings.dose.model_copy(update={"alpha": float(alpha)})
    return _with_settings(spec, {"dose": dose})


def _published_alpha(spec: StudyFile, model: str) -> float:
    _owner, _, name = model.rstrip("/").rpartition("/")
    alphas = {alpha for family, alpha in spec.published_alphas.items() if family.casefold() in name.casefold()}
    if len(alphas) != 1:
        families = ", ".join(spec.published_alphas) or "none"
        raise SteerlineError(
            f"--as-published takes its alpha from the model's family, and {name!r} does not name exactly one of "
            f"the study's published_alphas ({families}). Give --alpha too."
        )
    return alphas.pop()


def _with_settings(spec: StudyFile, changes: Mapping[str, object]) -> StudyFile:
    return spec.model_copy(update={"settings": spec.settings.model_copy(update=dict(changes))})
