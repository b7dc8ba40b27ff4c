"""`steerline vectors train`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from steerline_cli.flags.choices import SideFlags
from steerline_cli.flags.groups import Without, with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import VECTORS_OUT, VectorName
from steerline_cli.flags.prompts import PromptFlags
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import say_skipped
from steerline_cli.output.terminal import echo

if TYPE_CHECKING:
    from steerline.trained import Trained
    from steerline_data.prompt import Prompt
    from steerline_data.readers.prompts.prompt_format import PromptFormat


@with_flag_groups
def train(
    file: Annotated[
        Path,
        Argument(
            help="Prompts that have a reply, pairs in the columns positive and negative, or the output of "
            "`generate`. - is standard input."
        ),
    ],
    *,
    out: Annotated[Path, VECTORS_OUT],
    name: VectorName = None,
    layers: Annotated[
        str | None, Option(help="Layers to train together, such as 8-23. Default: the middle one.")
    ] = None,
    positions: Annotated[str | None, Option(help="Where the vector is added. Default: reply.")] = None,
    steps: Annotated[int | None, Option(help="The most steps. Default: 30.")] = None,
    learning_rate: Annotated[
        float | None, Option(help="The size of a step, as a share of the states' norm. Default: 0.04.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Examples in one step. Default: 4.")] = None,
    held_out: Annotated[
        float | None, Option(help="How many examples to hold out, or what share. Default: a fifth, and at most 32.")
    ] = None,
    seed: Annotated[int, Option(help="Chooses the held-out examples, and the order of the others.")] = 0,
    side_flags: SideFlags,
    model_flags: ModelFlags,
    prompt_flags: Annotated[PromptFlags, Without("prompt")],
) -> None:
    """Write a vector under which the examples' replies are likely, found by gradient descent."""
    from steerline_cli.flags.single_file import check_vectors_out
    from steerline_data.sites import DEFAULT_SITE
    from steerline_data.training import TrainSpec

    given = {
        "layers": layers,
        "positions": positions,
        "steps": steps,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
        "held_out": held_out,
    }
    settings: dict[str, Any] = {keyword: value for keyword, value in given.items() if value is not None}
    settings |= {"seed": seed, "template_options": prompt_flags.template_options, "bos": prompt_flags.bos}
    TrainSpec(**settings)  # which refuses a bad one before the model is loaded
    check_vectors_out(out, DEFAULT_SITE, layers or "all")
    examples = _read_examples(file, side_flags.format(prompt_flags.format()))

    name = name or out.stem
    with model_flags.open() as client, progress("Training") as report:
        trained = client.train(examples, name=name, progress=report, **settings)
    trained.save(out)
    _print_history(trained, len(examples))
    echo(f"Wrote {name!r} to {out}")


def _read_examples(file: Path, form: "PromptFormat") -> "list[Prompt] | list[tuple[Prompt, Prompt]]":
    from steerline_data.prompt import EmptyRow
    from steerline_data.readers.prompts.pairs import read_pairs
    from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts

    if _holds_pairs(file, form):
        pairs = read_pairs([file], form)
        say_skipped([row.id for row in pairs if isinstance(row, EmptyRow)])
        return [row for row in pairs if not isinstance(row, EmptyRow)]
    prompts = read_prompts(read_prompt_table([file], form), form)
    say_skipped([row.id for row in prompts if isinstance(row, EmptyRow)])
    return [row for row in prompts if not isinstance(row, EmptyRow)]


def _holds_pairs(file: Path, form: "PromptFormat") -> bool:
    """Tells it from the flags or the columns. A pipe can be read only once, so for one only the flags count."""
    from steerline_data.readers.formats.inputs import STANDARD_INPUT

    if form.names_sides or file == STANDARD_INPUT or file.is_fifo():
        return form.names_sides
    [table] = replace(form, pairs=True).tables([file], None)
    return all(form.reads(table, column) for column in form.side_columns)


def _print_history(trained: "Trained", examples: int) -> None:
    from steerline_data.layers import format_layers

    echo(f"{examples} examples, of which {len(trained.held_out)} were held out.")
    echo(f"{'step':>5} {'loss':>9} {'held out':>9}")
    for step, loss, held_out_loss in trained.history.drop_nulls("held_out_loss").rows():
        shown_loss = "-" if loss is None else f"{loss:.4f}"
        mark = "  kept" if step == trained.kept_step else ""
        echo(f"{step:5} {shown_loss:>9} {held_out_loss:9.4f}{mark}")
    [name] = trained
    layers = format_layers(trained.layers(name))
    echo(f"It acts as trained at layers {layers}, with alpha 1 and positions {trained.steer.positions}.")
