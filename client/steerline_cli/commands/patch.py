"""`steerline patch`"""

from typing import Annotated

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.choices import ChoiceFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.jobs import write_folder
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.inputs import Typed


@with_flag_groups
def patch(
    files: prompts.PromptFiles = None,
    *,
    out: options.OutFolder,
    source_column: Annotated[
        str | None, Option(metavar="COL", help="The column of prompts to take states from.")
    ] = None,
    source_prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="The prompt to take states from, for each --prompt.")
    ] = None,
    scoring: ChoiceFlags,
    site: options.Site = "resid_post",
    by: Annotated[str, Option(help="Any of layer, position and head. The rest is patched whole.")] = "layer,position",
    layers: prompts.Layers = "all",
    heads: options.Heads = "",
    positions: Annotated[
        str | None, Option(help="Such as last or @subject. Default: all or, at unequal lengths, the spans.")
    ] = None,
    source_span: Annotated[
        list[str] | None, Option(metavar="NAME=COL", help="A span's text in the source, where it is not --span's.")
    ] = None,
    reverse: Annotated[bool, Option("--reverse", help="Swap each prompt with its source.")] = False,
    vectors: options.VectorFiles = None,
    sae: options.Saes = None,
    steer: options.Steers = None,
    skip_too_long: options.SkipTooLong = False,
    served: options.ModelFlags,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Put each source's states into its prompt's run, one cell at a time, and score the choices."""
    from steerline.runner.corpus import Corpus, table_source
    from steerline_data.readers.prompts.labels import LabelReader
    from steerline_data.readers.prompts.reader import read_prompt_table
    from steerline_data.readers.prompts.sources import read_sources
    from steerline_data.specs import PatchSpec

    inputs = source.inputs(files)
    if source.prompt and source_prompt and len(source_prompt) == len(source.prompt) and not source_column:
        inputs = [Typed("--prompt and --source-prompt", {"text": source.prompt, "source": source_prompt})]
        source_column = "source"
    elif source.prompt or source_prompt or not source_column:
        raise SteerlineError("give a file and its --source-column, or else one --source-prompt for each --prompt")
    form = scoring.format(source.format())
    table = read_prompt_table(inputs, form)
    given = table_source(table, form, LabelReader(prompts.kept_columns(keep)), 0)
    sources = read_sources(table, form, source_column, source_span or ())
    spec = PatchSpec(
        choices=scoring.texts(source.escapes),
        values=scoring.numbers,
        site=site,
        by=by,
        layers=layers,
        heads=heads,
        positions=positions,
        steers=options.parse_steers(steer),
        template_options=source.template_options,
        bos=source.bos,
    )
    scoring.check_used(given, source.escapes)
    if (held := options.load_vectors(vectors, sae)) and not spec.steers:
        raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer")
    pairs = given.with_sources(sources, reverse)
    with served.resuming(out).open(ray, ray_workers) as client:
        if show_tokens:
            show_first(client, list(pairs.prompts.values()), spec, held)
        ran, skipped = write_folder(
            client, spec, Corpus(lambda _: [pairs], None), held, ("patch", out), "Patching", skip_too_long
        )
    say_written(f"the patches of {ran:,} pairs", out, skipped)
