"""`steerline vectors extract`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_cli.flags.capture import CaptureFlags
from steerline_cli.flags.choices import SideFlags
from steerline_cli.flags.groups import Without, with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import VECTORS_OUT, FoldGroupColumn, PositiveLabel, VectorName
from steerline_cli.flags.prompts import NegativePrompts, PromptFlags, ShowTokens
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import say_skipped, show_first
from steerline_cli.output.terminal import echo

if TYPE_CHECKING:
    import polars as pl


@with_flag_groups
def extract(
    file: Annotated[
        Path | None,
        Argument(
            metavar="PROMPTS",
            help="Pairs, labelled prompts, or the positive prompts. Quote a glob. - is standard input.",
        ),
    ] = None,
    negatives: Annotated[Path | None, Argument(metavar="NEGATIVES", help="The negative prompts.")] = None,
    *,
    out: Annotated[Path, VECTORS_OUT],
    negative_prompt: NegativePrompts = None,
    label_column: Annotated[str | None, Option(help="A column with two values, which gives each row's side.")] = None,
    positive: PositiveLabel = None,
    group_column: FoldGroupColumn = None,
    side_flags: SideFlags,
    name: VectorName = None,
    unit: Annotated[bool, Option("--unit", help="Scale each layer's row to length 1.")] = False,
    capture_flags: Annotated[CaptureFlags, Without("heads", "window")],
    model_flags: ModelFlags,
    prompt_flags: PromptFlags,
    show_tokens: ShowTokens = False,
) -> None:
    """Write the mean difference between positive and negative prompts, and print its held-out accuracy."""
    from steerline.client import wait
    from steerline.runner import sinks
    from steerline.runner.start_token import task_clear_of_the_sink
    from steerline_cli.flags.contrast import read_contrast
    from steerline_cli.flags.single_file import check_vectors_out
    from steerline_cli.jobs import warn_of_padding

    spec = capture_flags.spec(prompt_flags)
    check_vectors_out(out, spec.site, spec.layers)
    [first_input], label_column = prompt_flags.labelled_inputs([file] if file else None, label_column, negative_prompt)
    form = side_flags.format(prompt_flags.format())
    contrast = read_contrast(
        first_input, negatives, form, label_column=label_column, positive_label=positive, group_column=group_column
    )
    say_skipped(contrast.skipped)

    with model_flags.open() as client:
        warn_of_padding(client, contrast.prompts)
        task = wait(task_clear_of_the_sink(client.runner, spec, contrast.prompts))
        if task.spec.bos and not prompt_flags.bos:
            echo("Leading each text with the model's start token, since some would be read at position 0.", err=True)
        if show_tokens:
            show_first(client, contrast.prompts, task.spec)
        with progress("Reading states") as report:
            states = wait(sinks.to_states(replace(task, progress=report)))

    name = name or out.stem
    fitted = contrast.fitted(states, name, unit)
    fitted.save(out)
    echo(str(contrast))
    _print_scores(fitted.scores)
    echo(f"Wrote {name!r} to {out}")
    if fitted.doubt:
        echo(f"Warning: {fitted.doubt}")


def _print_scores(scores: "pl.DataFrame") -> None:
    echo(f"{'layer':>5} {'score':>9} {'norm':>10}")
    for layer, accuracy, norm in scores.select("layer", "score", "norm").rows():
        shown_accuracy = "-" if accuracy is None else f"{accuracy:.3f}"
        echo(f"{layer:5} {shown_accuracy:>9} {norm:10.4g}")
    if scores["score"].has_nulls():
        echo("An accuracy needs five or more examples that are no near copies, and both sides in several of them.")
