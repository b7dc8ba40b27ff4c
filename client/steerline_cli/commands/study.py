"""`steerline study`. The analysis takes seconds to import, so each command imports it for itself."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.prompts import Encoding, TemplateOptionTexts, parse_template_options
from steerline_cli.output.progress import StageDisplay
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError

app = typer.Typer(help="Study how a model builds a concept from its factors.", no_args_is_help=True)

StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="A study file, or the name of a shipped study.")]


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
    original = shipped[like].parent
    for file in (shipped[like], *original.rglob("*.csv")):
        target = folder / file.relative_to(original)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    echo(f"Wrote {folder / STUDY_FILE} and its data. Edit them, then: steerline study check {folder / STUDY_FILE}")


@app.command()
def check(
    study: StudyName,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    encoding: Encoding = None,
) -> None:
    """Find faults in a study's file and data, and say which claims it is too small to decide. It needs no model."""
    from steerline_analysis.report.claim_texts import claims_of_run
    from steerline_analysis.report.sizes import too_few_pairs_to_support, too_small_for
    from steerline_analysis.study.data import find_study, read_study
    from steerline_analysis.study.lint import lint_study

    loaded, faults = read_study(find_study(study), encoding)
    warnings = lint_study(loaded)
    for fault in faults:
        echo(f"error: {fault}")
    for warning in warnings:
        echo(f"warning: {warning}")
    pairs = ", ".join(f"{name} {len(records)}" for name, records in loaded.pairs.items())
    vignettes = len(loaded.families) * 2 ** len(loaded.spec.terms)
    echo(f"Pairs: {pairs}. Families: {len(loaded.families)}, making {vignettes} vignettes.")
    questions = ", ".join(f"{control.name} ({control.kind})" for control in loaded.spec.control_questions)
    placebos = ", ".join(loaded.spec.matched_names)
    echo(f"Control questions: {questions or 'none'}. Matched placebos: {placebos or 'none'}.")
    claims = claims_of_run(has_interchange=loaded.spec.version > 1)
    too_small = too_small_for(claims, loaded)
    limits = [sentence for sentence in (too_small, too_few_pairs_to_support(loaded)) if sentence]
    echo(" ".join(limits) or "It is large enough for a verdict on every claim.")
    too_small_if_quick = too_small_for(claims, loaded.quick())
    if too_small_if_quick != too_small:
        echo(f"Under --quick: {too_small_if_quick}")
    echo(f"Errors: {len(faults)}. Warnings: {len(warnings)}.")
    if faults or (strict and warnings):
        raise typer.Exit(1)


@app.command()
@with_flag_groups
def run(
    study: StudyName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's folder. The same one again resumes.")],
    *,
    model_flags: ModelFlags,
    quick: Annotated[bool, typer.Option("--quick", help="Use the study's fixed subset.")] = False,
    as_published: Annotated[
        bool, typer.Option("--as-published", help="Use the paper's filter, sets, dose, best layer and knockout.")
    ] = False,
    alpha: Annotated[float | None, typer.Option(help="The dose's size, in place of the study's.")] = None,
    template_option: TemplateOptionTexts = None,
    encoding: Encoding = None,
) -> None:
    """Run a study on a model, and write the tables, figures and report."""
    from steerline.studies import run_study
    from steerline_cli.output.findings import print_findings

    template_options = parse_template_options(template_option)
    with model_flags.client_or_name() as model, closing(StageDisplay()) as stages:
        finished = run_study(
            study,
            model,
            out=out,
            quick=quick,
            as_published=as_published,
            alpha=alpha,
            template_options=template_options,
            encoding=encoding,
            **model_flags.launch_keywords,
            log=stages.say,
            progress=stages.report,
        )
    print_findings(finished.summary, out)


@app.command()
def analyze(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]) -> None:
    """Rebuild a run's tables, figures and report from its stored files, with no model."""
    import steerline_analysis
    from steerline_cli.output.findings import print_findings

    print_findings(steerline_analysis.analyze(folder), folder)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Two or more runs of one study.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the page and its figures go.")] = Path("comparison"),
) -> None:
    """Put runs side by side: heatmaps over relative depth, and the claims."""
    from steerline_analysis.report.comparison import PAGE, claims_side_by_side, compare_runs
    from steerline_cli.output.findings import print_claims_side_by_side

    summaries, cautions = compare_runs(folders, out)
    print_claims_side_by_side(claims_side_by_side(summaries))
    for caution in cautions:
        echo(caution)
    echo(f"\nComparison: {out / PAGE}")
