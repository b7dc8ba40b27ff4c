"""`steerline patch`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from steerline_cli.flags.capture import Heads, Layers, Site
from steerline_cli.flags.choices import ChoiceFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import OutFolder, SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, kept_columns
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.inputs import Input, Typed
from steerline_data.sites import DEFAULT_SITE


@with_flag_groups
def patch(
    files: PromptPaths = None,
    *,
    out: OutFolder,
    source_column: Annotated[
        str | None, Option(metavar="COL", help="The column of prompts to take states from.")
    ] = None,
    source_prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="The prompt to take states from, for each --prompt.")
    ] = None,
    choice_flags: ChoiceFlags,
    site: Site = DEFAULT_SITE,
    by: Annotated[str, Option(help="Any of layer, position and head. The rest is patched whole.")] = "layer,position",
    layers: Layers = "all",
    heads: Heads = "",
    positions: Annotated[
        str | None, Option(help="Such as last or @subject. Default: all or, at unequal lengths, the spans.")
    ] = None,
    source_span: Annotated[
        list[str] | None, Option(metavar="NAME=COL", help="A span's text in the source, where it is not --span's.")
    ] = None,
    reverse: Annotated[bool, Option("--reverse", help="Swap each prompt with its source.")] = False,
    steer_flags: SteerFlags,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Put each source's states into its prompt's run, one cell at a time, and score the choices."""
    from steerline.runner.corpus import Corpus, table_block
    from steerline_cli.jobs import CommandJob
    from steerline_data.readers.prompts.labels import LabelReader
    from steerline_data.readers.prompts.reader import read_prompt_table
    from steerline_data.readers.prompts.sources import read_sources
    from steerline_data.specs import PatchSpec

    inputs, source_column = _inputs_with_sources(files, prompt_flags, source_column, source_prompt)
    form = choice_flags.format(prompt_flags.format())
    table = read_prompt_table(inputs, form)
    block = table_block(table, form, LabelReader(kept_columns(keep)), 0)
    sources = read_sources(table, form, source_column, source_span or ())
    spec = PatchSpec(
        choices=choice_flags.parse_choices(prompt_flags.escapes),
        values=choice_flags.parse_values(),
        site=site,
        by=by,
        layers=layers,
        heads=heads,
        positions=positions,
        steers=steer_flags.steers(),
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    choice_flags.check_used(block, prompt_flags.escapes)
    sets = steer_flags.load_sets()
    if sets and not spec.steers:
        raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer")
    pairs = block.with_sources(sources, reverse)

    with model_flags.resuming(out).open() as client:
        if show_tokens:
            show_first(client, pairs.listed(), spec, sets)
        corpus = Corpus.whole(pairs)
        rows = CommandJob(client, spec, corpus, sets, skip_too_long).to_folder("patch", out, "Patching")
    say_written(f"the patches of {rows.ran:,} pairs", out, rows.skipped)


def _inputs_with_sources(
    files: list[Path] | None, prompt_flags: PromptFlags, source_column: str | None, typed_sources: list[str] | None
) -> tuple[list[Input], str]:
    """Returns the inputs, and their column of sources. Typed prompts and sources become a table of two columns."""
    inputs = prompt_flags.inputs(files)
    typed_prompts = prompt_flags.prompt
    if source_column and not typed_prompts and not typed_sources:
        return inputs, source_column
    if not source_column and typed_prompts and typed_sources and len(typed_prompts) == len(typed_sources):
        return [Typed("--prompt and --source-prompt", {"text": typed_prompts, "source": typed_sources})], "source"
    raise SteerlineError("give a file and its --source-column, or else one --source-prompt for each --prompt")
