"""`steerline circuit`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from steerline_cli.flags.choices import ChoiceFlags
from steerline_cli.flags.groups import Without, with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import SkipTooLong
from steerline_cli.flags.pairs import SourceFlags
from steerline_cli.flags.prompts import PromptFlags, PromptPaths, ShowTokens
from steerline_cli.output.rows import say_written, show_first
from steerline_cli.output.stages import staged_progress
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError


@with_flag_groups
def circuit(
    files: PromptPaths = None,
    *,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for every edge, the faithfulness and the picture.")
    ] = None,
    source_flags: Annotated[SourceFlags, Without("source_span")],
    choice_flags: ChoiceFlags,
    method: Annotated[str, Option(help="integrated, or gradient, which is quicker and rougher.")] = "integrated",
    sizes: Annotated[
        str | None, Option(help="How many edges each circuit has, such as 30,100,300. Default: 0.1% to 10% of them.")
    ] = None,
    edges: Annotated[
        Path | None, Option(metavar="DIR", help="Measure this earlier circuit's edges on these pairs, and score none.")
    ] = None,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelFlags,
    prompt_flags: Annotated[PromptFlags, Without("span")],
    show_tokens: ShowTokens = False,
) -> None:
    """Find the edges that carry each prompt's answer to its source's, and measure how faithful they are."""
    from steerline.circuit_search import CircuitSearch
    from steerline.client import wait
    from steerline_data.circuits.folder import PICTURE
    from steerline_data.overviews.of_circuit import CircuitOverview
    from steerline_data.specs import EdgeScoresSpec

    # All that can be refused without a model is refused before one loads.
    spec = EdgeScoresSpec(
        choices=choice_flags.parse_choices(prompt_flags.escapes),
        values=choice_flags.parse_values(),
        method=method,
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    search = CircuitSearch.of(spec, _parse_sizes(sizes), edges, out)
    pairs = source_flags.read_pairs(files, prompt_flags, choice_flags)

    with model_flags.open() as client:
        if show_tokens:
            show_first(client, pairs.listed(), spec)
        with staged_progress() as report:
            found = wait(search.run(client.runner, pairs, skip_too_long, report))
    echo(str(CircuitOverview(found, most_rows=None)))
    if out:
        say_written(f"the circuit and its picture, {PICTURE},", out, len(found.description.skipped))


def _parse_sizes(text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise SteerlineError(
            f"--sizes takes numbers of edges with commas between, such as 30,100; not {text!r}"
        ) from None
