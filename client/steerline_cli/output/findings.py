"""Printing what a study found."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steerline_analysis.report.comparison import ComparedClaim
from steerline_analysis.report.wording import listing
from steerline_analysis.run.folder import REPORT
from steerline_analysis.summary_fields import JudgedClaim
from steerline_cli.output.terminal import echo

_WIDEST_LINE = 120


def print_findings(summary: Mapping[str, Any], folder: Path) -> None:
    """Prints a run's headline and its verdicts. The rest is in the report."""
    terminal = shutil.get_terminal_size(fallback=(_WIDEST_LINE, 0))
    width = min(terminal.columns, _WIDEST_LINE)
    echo(f"{summary['title']}, on {summary['model']['name']}", bold=True)
    for sentence in summary["headline"]:
        echo(textwrap.fill(sentence, width, initial_indent="  ", subsequent_indent="    "))
    _print_verdicts(summary["claims"])
    echo(f"\nReport: {folder / REPORT}")
    if cautions := len(summary["findings"]["cautions"]):
        echo(f"It opens with {cautions} {'caution' if cautions == 1 else 'cautions'} about this run.")


def _print_verdicts(claims: Sequence[JudgedClaim]) -> None:
    """Prints a line for each claim, and one line for all those that the run is too small to decide."""
    echo("\nVerdicts", bold=True)
    beyond_its_size = []
    for claim in claims:
        if claim["too_few"]:
            beyond_its_size.append(str(claim["number"]))
        else:
            echo(f"{claim['number']:>4}. {claim['verdict']:<15}{claim['claim']}")
    if beyond_its_size:
        noun = "claim" if len(beyond_its_size) == 1 else "claims"
        echo(f"   The run is too small to decide {noun} {listing(beyond_its_size)}.")


def print_claims_side_by_side(claims: Sequence[ComparedClaim]) -> None:
    """Prints each claim, and below it every run's verdict."""
    for claim in claims:
        echo(f"{claim.number}. {claim.title}", bold=True)
        for label, verdict in claim.verdicts.items():
            echo(f"   {verdict:<15}{label}")
