"""`steerline study`. The analysis takes seconds to import, so each command imports it for itself."""

import shutil
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.options import ModelFlags
from steerline_cli.flags.prompts import Encoding, parse_template_options
from steerline_cli.output.progress import StageDisplay
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError

app = typer.Typer(help="Study how a model builds a concept from its factors.", no_args_is_help=True)

StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="A study file, or the name of a shipped study.")]
_PHASES = {
    "Manipulation checks": ["manipulation", "readouts"],
    "Phase I: reading the concepts": ["reading"],
    "Phase II: purifying": ["purifying", "lens"],
    "Phase III: the weights": ["weights"],
    "Phase IV: steering": ["layers", "specificity", "steering"],
    "Cautions": ["cautions"],
}


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    like: Annotated[str, typer.Option(help="The shipped study to start from.")] = "guilt",
) -> None:
    """Write a small working study to edit."""
    from steerline_analysis.study.data import STUDY_FILE, shipped_studies

    shipped = shipped_studies()
    if like not in shipped:
        raise SteerlineError(f"no shipped study is named {like!r}; they are {', '.join(shipped)}")
    if folder.is_file() or any(folder.glob("*")):
        raise SteerlineError(f"{folder} exists and is not empty; choose a new folder")
    # File by file, so that the copies can be edited even where the installed package is read-only.
    for source in (shipped[like], *shipped[like].parent.rglob("*.csv")):
        target = folder / source.relative_to(shipped[like].parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    echo(f"Wrote {folder / STUDY_FILE} and its data. Edit them, then: steerline study check {folder / STUDY_FILE}")


@app.command()
def check(
    study: StudyName,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    encoding: Encoding = None,
) -> None:
    """Find faults in a study's file and data, with no model."""
    from steerline_analysis.study.data import find_study, read_study
    from steerline_analysis.study.lint import lint_study

    loaded, faults = read_study(find_study(study), encoding)
    warnings = lint_study(loaded)
    for kind, messages in (("error", faults), ("warning", warnings)):
        for message in messages:
            echo(f"{kind}: {message}")
    pairs = ", ".join(f"{name} {len(records)}" for name, records in loaded.pairs.items())
    vignettes = len(loaded.families) * 2 ** len(loaded.spec.terms)
    echo(f"Pairs: {pairs}. Families: {len(loaded.families)}, making {vignettes} vignettes.")
    questions = ", ".join(f"{control.name} ({control.kind})" for control in loaded.spec.control_questions)
    echo(
        f"Control questions: {questions or 'none'}. Matched placebos: {', '.join(loaded.spec.matched_names) or 'none'}."
    )
    echo(f"Errors: {len(faults)}. Warnings: {len(warnings)}.")
    if faults or (strict and warnings):
        raise typer.Exit(1)


@app.command()
@with_flag_groups
def run(
    study: StudyName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's folder. The same one again resumes.")],
    *,
    served: ModelFlags,
    quick: Annotated[bool, typer.Option("--quick", help="Use the study's fixed subset.")] = False,
    as_published: Annotated[
        bool, typer.Option("--as-published", help="Use the paper's filter, sets, dose, best layer and knockout.")
    ] = False,
    alpha: Annotated[float | None, typer.Option(help="The dose's size, in place of the study's.")] = None,
    template_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=JSON", help="For the chat template, such as enable_thinking=true. May be repeated."),
    ] = None,
    encoding: Encoding = None,
) -> None:
    """Run the four phases on a model, and write the tables, figures and report."""
    from steerline.studies import run_study

    template_options = parse_template_options(template_option)
    with served.client_or_name() as model, closing(StageDisplay()) as stages:
        finished = run_study(
            study,
            model,
            out=out,
            quick=quick,
            as_published=as_published,
            alpha=alpha,
            template_options=template_options,
            encoding=encoding,
            **served.launch_options,
            log=stages.say,
            progress=stages.report,
        )
    _print_findings(finished.summary, out)


@app.command()
def analyze(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]) -> None:
    """Rebuild a run's tables, figures and report from its stored files, with no model."""
    import steerline_analysis

    _print_findings(steerline_analysis.analyze(folder), folder)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Two or more runs of one study.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the page and its figures go.")] = Path("comparison"),
) -> None:
    """Put runs side by side: heatmaps over relative depth, and the claims."""
    from steerline_analysis.report.comparison import PAGE, compare_runs

    runs, cautions = compare_runs(folders, out)
    for claims in zip(*(summary["claims"] for summary in runs.values()), strict=True):
        echo(f"{claims[0]['number']}. {claims[0]['claim']}", bold=True)
        for label, claim in zip(runs, claims, strict=True):
            echo(f"   {claim['verdict']:<15}{label}")
    for caution in cautions:
        echo(caution)
    echo(f"\nComparison: {out / PAGE}")


def _print_findings(summary: Mapping[str, Any], folder: Path) -> None:
    from textwrap import fill

    from steerline_analysis.run.folder import REPORT

    width = min(shutil.get_terminal_size((120, 0)).columns, 120)
    echo(f"{summary['title']}, on {summary['model']['name']}", bold=True)
    echo(f"{summary['vignettes']} vignettes in {summary['families']} families. Brackets are 95% intervals.")
    sections = {heading: [s for part in parts for s in summary["findings"][part]] for heading, parts in _PHASES.items()}
    # In a terminal the end is what stays in view, so there the conclusions come last.
    sections |= {
        "What can be concluded": summary["conclusions"]["can"],
        "What cannot": summary["conclusions"]["cannot"],
    }
    for heading, sentences in sections.items():
        if sentences:
            echo(f"\n{heading}", bold=True)
            for sentence in sentences:
                echo(fill(sentence, width, initial_indent="  ", subsequent_indent="    "))
    echo("\nThe paper's claims", bold=True)
    for claim in summary["claims"]:
        failed = any(not check["passes"] for check in claim["rests_on"])
        short = f" ({claim['too_few']})" if claim["too_few"] else " (a manipulation check did not pass)" * failed
        echo(f"  {claim['number']}. {claim['verdict']:<15}{claim['claim']}{short}")
    echo(f"\nReport: {folder / REPORT}")
