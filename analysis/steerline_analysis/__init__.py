"""The four phases of a study as pure functions, and `analyze`, which runs them all over a run's folder."""

from steerline_analysis.directions import extract_directions
from steerline_analysis.outputs import analyze
from steerline_analysis.purify import purify_directions
from steerline_analysis.regression import regress_target
from steerline_analysis.steering import measure_shifts

__all__ = ["analyze", "extract_directions", "measure_shifts", "purify_directions", "regress_target"]
