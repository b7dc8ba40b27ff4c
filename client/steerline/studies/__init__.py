"""Running a study from Python. This is the only part of the SDK that uses the analysis."""

from steerline.studies.running import StudyRun, run_study

__all__ = ["StudyRun", "run_study"]
