"""Several runs side by side: heatmaps over relative depth, and the claims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import polars as pl
from pydantic import JsonValue

from steerline_analysis.report.figures.heatmaps import HEATMAP_TABLES, ModelTables, draw_heatmaps
from steerline_analysis.report.pages import render
from steerline_analysis.report.summary import FORMAT
from steerline_analysis.run.folder import FIGURES, MANIFEST, SUMMARY, TABLES, read_versioned, write_text
from steerline_analysis.study.file import VERSION_1_SETTINGS, Bounds
from steerline_analysis.summary_fields import StudySummary
from steerline_data.errors import SteerlineError

PAGE = "comparison.html"
_DIFFERENCES = {
    "settings": "settings",
    "bounds": "bounds for the claims",
    "study_hash": "questions or data",
    "controls": "control questions",
    "template_options": "template options",
    "run_format": "format, which may change how a prompt is tokenised or steered, and which tests are made",
}
"""The keys of a summary that runs should share, each with the words for it."""
_FORMAT_1: dict[str, JsonValue] = {"template_options": {}, "run_format": 1, "controls": []}
"""What the summary of a run of format 1 may leave unsaid."""


@dataclass(frozen=True)
class _ComparedRun:
    label: str
    folder: Path
    summary: StudySummary


@dataclass(frozen=True)
class ComparedClaim:
    number: int
    title: str
    verdicts: dict[str, str]
    """By the run's label."""


def compare_runs(folders: Sequence[Path], out: Path) -> tuple[dict[str, StudySummary], list[str]]:
    """Writes the page and its figures. Returns each run's summary under a short label, and how the runs differ."""
    if len(folders) < 2 or len({folder.resolve() for folder in folders}) < len(folders):
        raise SteerlineError("compare needs two or more different run folders")
    if (out / MANIFEST).exists() or out.is_file():
        raise SteerlineError(f"{out} is a file or a run's own folder; choose another --out")
    runs = _read_runs(folders)
    first = runs[0]
    for run in runs:
        if _differ(run, first, "target", "factors", "placebos"):
            raise SteerlineError(
                f"{run.folder} and {first.folder} study different concepts, so their claims do not match"
            )
    models = []
    for run in runs:
        tables = {name: _table(run.folder, name) for name in HEATMAP_TABLES}
        models.append(ModelTables(run.label, run.summary["model"]["layers"], tables))
    pictures = draw_heatmaps(out / FIGURES, models)
    summaries = {run.label: run.summary for run in runs}
    cautions = _cautions(runs)
    claims = claims_side_by_side(summaries)
    page = render(
        PAGE, title=first.summary["title"], runs=summaries, claims=claims, cautions=cautions, pictures=pictures
    )
    write_text(out / PAGE, page)
    return summaries, cautions


def claims_side_by_side(summaries: Mapping[str, StudySummary]) -> list[ComparedClaim]:
    """Returns every claim that some run has. A run without the interchange has not judged the last two."""
    compared: dict[int, ComparedClaim] = {}
    for label, summary in summaries.items():
        for claim in summary["claims"]:
            unjudged = ComparedClaim(claim["number"], claim["claim"], dict.fromkeys(summaries, "not judged"))
            compared.setdefault(claim["number"], unjudged).verdicts[label] = claim["verdict"]
    return list(compared.values())


def _read_runs(folders: Sequence[Path]) -> list[_ComparedRun]:
    summaries = [_read_summary(folder) for folder in folders]
    labels = _labels(folders, summaries)
    return [
        _ComparedRun(label, folder, summary) for label, folder, summary in zip(labels, folders, summaries, strict=True)
    ]


def _read_summary(folder: Path) -> StudySummary:
    """Returns a stored summary. In an earlier format, the keys that are compared get their defaults."""
    summary = cast(StudySummary, _FORMAT_1 | read_versioned(folder / SUMMARY, FORMAT))
    summary["settings"] = {**VERSION_1_SETTINGS, **summary["settings"]}
    summary["bounds"] = Bounds().model_dump() | summary["bounds"]
    return summary


def _labels(folders: Sequence[Path], summaries: Sequence[StudySummary]) -> list[str]:
    """Returns the shortest kind of name that tells all the runs apart."""
    models = [Path(summary["model"]["name"]).name for summary in summaries]
    with_folder = [f"{model} ({folder.resolve().name})" for model, folder in zip(models, folders, strict=True)]
    for labels in (models, with_folder):
        if len(set(labels)) == len(labels):
            return labels
    return [str(folder) for folder in folders]


def _differ(run: _ComparedRun, other: _ComparedRun, *keys: str) -> bool:
    return any(run.summary.get(key) != other.summary.get(key) for key in keys)


def _cautions(runs: Sequence[_ComparedRun]) -> list[str]:
    cautions = [
        f"The runs differ in their {what}, and not in the model alone."
        for key, what in _DIFFERENCES.items()
        if any(_differ(run, runs[0], key) for run in runs)
    ]
    cautions += [format_1_caution(run.label, run.folder) for run in runs if run.summary["format_version"] == 1]
    return cautions


def format_1_caution(label: str, folder: Path) -> str:
    return (
        f"The verdicts of {label} were given without manipulation checks or control questions, and may be wrong. "
        f"`steerline study analyze {folder}` judges them again, with no model."
    )


def _table(folder: Path, name: str) -> pl.DataFrame:
    path = folder / TABLES / f"{name}.parquet"
    if not path.is_file():
        raise SteerlineError(f"{path} is missing; `steerline study analyze {folder}` rebuilds it")
    return pl.read_parquet(path, glob=False)
