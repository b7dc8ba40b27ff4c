"""`steerline patch`"""

from typing import Annotated

from typer import Option

from steerline_cli import options, prompts
from steerline_cli.flag_groups import with_flag_groups
from steerline_cli.jobs import write_folder
from steerline_cli.rows import say_written, show_first
from steerline_data.errors import SteerlineError


@with_flag_groups
def patch(
    files: prompts.PromptFiles,
    out: options.OutFolder,
    source_column: Annotated[str, Option(metavar="COL", help="The column of prompts to take states from.")],
    choices: options.Choices = "",
    values: options.Values = "",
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
    *,
    served: options.ModelFlags,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Put each source's states into its prompt's run, one cell at a time, and score the choices."""
    from steerline.runner.corpus import Corpus
    from steerline.runner.source import Source
    from steerline_data.readers.cells import split_row
    from steerline_data.readers.labels import read_labels
    from steerline_data.readers.prompts import check_choices_used, read_prompts
    from steerline_data.readers.sources import read_sources
    from steerline_data.specs import PatchSpec

    form = source.format(scored=True)
    table = form.read(files)
    rows, sources = read_prompts(table, form), read_sources(table, form, source_column, source_span or ())
    spec = PatchSpec(
        choices=split_row(choices),
        values=options.parse_numbers(values, "--values"),
        site=site,
        by=by,
        layers=layers,
        heads=heads,
        positions=positions,
        steers=options.parse_steers(steer),
        template_options=source.template_options,
        bos=source.bos,
    )
    check_choices_used(rows, spec.choices, spec.values)
    if (held := options.load_vectors(vectors, sae)) and not spec.steers:
        raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer")
    pairs = Source.of(rows, read_labels(table, prompts.kept_columns(keep))).with_sources(sources, reverse)
    with served.resuming_folder(out).open(ray, ray_workers) as client:
        if show_tokens:
            show_first(client, list(pairs.prompts.values()), spec)
        ran, skipped = write_folder(
            client, spec, Corpus(lambda _: [pairs], None), held, ("patch", out), "Patching", skip_too_long
        )
    say_written(f"the patches of {ran:,} pairs", out, skipped)
