"""Printing what a study found."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steerline_analysis.report.comparison import ComparedClaim
from steerline_analysis.report.wording import claims_in_words
from steerline_analysis.run.folder import REPORT
from steerline_analysis.summary_fields import JudgedClaim
from steerline_cli.output.terminal import echo

_WIDEST_LINE = 120


def print_findings(summary: Mapping[str, Any], folder: Path) -> None:
    """Prints a run's headline, its verdicts and its first caution. The rest is in the report."""
    echo(f"{summary['title']}, on {summary['model']['name']}", bold=True)
    for sentence in summary["headline"]:
        _print_sentence(sentence)
    _print_verdicts(summary["claims"])
    _print_first_caution(summary["findings"]["cautions"])
    echo(f"\nReport: {folder / REPORT}")


def _print_sentence(sentence: str) -> None:
    terminal = shutil.get_terminal_size(fallback=(_WIDEST_LINE, 0))
    width = min(terminal.columns, _WIDEST_LINE)
    echo(textwrap.fill(sentence, width, initial_indent="  ", subsequent_indent="    "))


def _print_verdicts(claims: Sequence[JudgedClaim]) -> None:
    """Prints a line for each claim, but one line for all those that the run is too small to decide."""
    echo("\nVerdicts", bold=True)
    need_a_larger_run = []
    for claim in claims:
        if claim["too_few"] is None:
            echo(f"{claim['number']:>4}. {claim['verdict']:<15}{claim['claim']}")
        else:
            need_a_larger_run.append(claim["number"])
    if need_a_larger_run:
        echo(f"   The run is too small to decide {claims_in_words(need_a_larger_run)}.")


def _print_first_caution(cautions: Sequence[str]) -> None:
    if not cautions:
        return
    heading = "Caution"
    if len(cautions) > 1:
        heading = f"The first of the report's {len(cautions)} cautions"
    echo(f"\n{heading}", bold=True)
    _print_sentence(cautions[0])


def print_claims_side_by_side(claims: Sequence[ComparedClaim]) -> None:
    """Prints each claim, and below it every run's verdict."""
    for claim in claims:
        echo(f"{claim.number}. {claim.title}", bold=True)
        for label, verdict in claim.verdicts.items():
            echo(f"   {verdict:<15}{label}")
