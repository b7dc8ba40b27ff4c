"""Writing a run's findings into its folder."""

import os
from typing import Any

import pydantic_core

from steerline_analysis.report.figures.gallery import OCCASIONAL_FIGURES, draw_figures
from steerline_analysis.report.pages import render_report
from steerline_analysis.report.summary import gather
from steerline_analysis.run.folder import DIRECTIONS, FIGURES, REPORT, SUMMARY, TABLES, RunFolder, write_text
from steerline_analysis.run.pipeline import Pipeline
from steerline_data.files import atomic_write

_OCCASIONAL_TABLES = ("interaction", "held_out", "dose", "steering_matched", "lens", "interchange")
_OCCASIONAL = [
    *(f"{TABLES}/{name}.parquet" for name in _OCCASIONAL_TABLES),
    *(f"{FIGURES}/{name}.{ending}" for name in OCCASIONAL_FIGURES for ending in ("png", "svg")),
]
"""Files that some findings lack, and that must not outlive the analysis that made them."""


def analyze(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Rebuilds a run's tables, directions, summary, figures and report from its stored files; returns the summary."""
    return write_findings(Pipeline(RunFolder(folder)))


def write_findings(pipeline: Pipeline) -> dict[str, Any]:
    """Writes the findings into the run's folder, and returns the parsed summary.json.

    That has the keys of `StudySummary`, with None in place of each NaN.
    """
    findings = gather(pipeline)
    folder = pipeline.run.path
    # The summary goes first and comes back last: while it is there, everything beside it belongs to it.
    for name in (SUMMARY, REPORT, *_OCCASIONAL):
        (folder / name).unlink(missing_ok=True)
    for name, table in findings.tables.items():
        with atomic_write(folder / TABLES / f"{name}.parquet") as partial:
            table.write_parquet(partial)
    findings.directions.save(folder / DIRECTIONS)
    pictures = draw_figures(folder / FIGURES, pipeline.spec, findings)
    write_text(folder / REPORT, render_report(pipeline.run, findings, pictures))
    text = pydantic_core.to_json(findings.summary, indent=2, inf_nan_mode="null")
    write_text(folder / SUMMARY, text.decode())
    summary: dict[str, Any] = pydantic_core.from_json(text)
    return summary
