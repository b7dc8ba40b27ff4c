"""Printing what a study found."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steerline_analysis.run.folder import REPORT
from steerline_cli.output.terminal import echo

_WIDEST_LINE = 120
_FINDINGS_BY_HEADING = {
    "Manipulation checks": ["manipulation", "readouts"],
    "Phase I: reading the concepts": ["reading"],
    "Phase II: purifying": ["purifying", "lens"],
    "Phase III: the weights": ["weights"],
    "Phase IV: steering": ["layers", "specificity", "steering"],
    "Cautions": ["cautions"],
}


def print_findings(summary: Mapping[str, Any], folder: Path) -> None:
    """Prints a run's summary. In a terminal the end is what stays in view, so the conclusions come last."""
    echo(f"{summary['title']}, on {summary['model']['name']}", bold=True)
    echo(f"{summary['vignettes']} vignettes in {summary['families']} families. Brackets are 95% intervals.")
    for heading, topics in _FINDINGS_BY_HEADING.items():
        _print_section(heading, [sentence for topic in topics for sentence in summary["findings"][topic]])
    _print_section("What can be concluded", summary["conclusions"]["can"])
    _print_section("What cannot", summary["conclusions"]["cannot"])
    echo("\nThe paper's claims", bold=True)
    for claim in summary["claims"]:
        line = f"  {claim['number']}. {claim['verdict']:<15}{claim['claim']}"
        if claim["too_few"]:
            line += f" ({claim['too_few']})"
        elif not all(check["passes"] for check in claim["rests_on"]):
            line += " (a manipulation check did not pass)"
        echo(line)
    echo(f"\nReport: {folder / REPORT}")


def print_claims_side_by_side(summaries: Mapping[str, Mapping[str, Any]]) -> None:
    """Prints each claim, and below it every run's verdict. The summaries are given by their runs' labels."""
    claims_by_run = [summary["claims"] for summary in summaries.values()]
    for same_claim in zip(*claims_by_run, strict=True):
        first = same_claim[0]
        echo(f"{first['number']}. {first['claim']}", bold=True)
        for label, claim in zip(summaries, same_claim, strict=True):
            echo(f"   {claim['verdict']:<15}{label}")


def _print_section(heading: str, sentences: Sequence[str]) -> None:
    if not sentences:
        return
    terminal = shutil.get_terminal_size(fallback=(_WIDEST_LINE, 0))
    width = min(terminal.columns, _WIDEST_LINE)
    echo(f"\n{heading}", bold=True)
    for sentence in sentences:
        echo(textwrap.fill(sentence, width, initial_indent="  ", subsequent_indent="    "))
