"""`steerline vectors extract`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.choices import SideFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import show_first
from steerline_cli.output.terminal import echo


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
    out: Annotated[Path, Option(metavar="FILE", help="The vector set to write: .safetensors or .gguf.")],
    negative_prompt: prompts.NegativePrompts = None,
    label_column: Annotated[str | None, Option(help="A column with two values, which gives each row's side.")] = None,
    positive: Annotated[str | None, Option(help="The positive label. Default: 1, true, yes or positive.")] = None,
    group_column: Annotated[str | None, Option(help="Rows that share this column's value stay in one fold.")] = None,
    sides: SideFlags,
    name: Annotated[str | None, Option(help="The vector's name. Default: the name of --out.")] = None,
    unit: Annotated[bool, Option("--unit", help="Scale each layer's row to length 1.")] = False,
    layers: prompts.Layers = "all",
    site: options.Site = "resid_post",
    positions: prompts.ReadPositions = None,
    pool: prompts.Pool = None,
    served: options.ModelFlags,
    source: prompts.PromptFlags,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Write the mean difference between positive and negative prompts, and print its held-out accuracy."""
    from steerline.client import wait
    from steerline.runner.start_token import clear_of_the_sink
    from steerline_cli.flags.contrast import read_contrast
    from steerline_cli.flags.single_file import check_vectors_out
    from steerline_data.specs import CaptureSpec

    reading = CaptureSpec(layers, positions, pool, site=site, template_options=source.template_options, bos=source.bos)
    check_vectors_out(out, site, layers)
    [given], label_column = source.labelled_inputs([file] if file else None, label_column, negative_prompt)
    form = sides.format(source.format())
    contrast = read_contrast(
        given, negatives, form, label_column=label_column, positive_label=positive, group_column=group_column
    )
    prompts.report_skipped(contrast.skipped)
    with served.open() as client:
        prompts.warn_of_padding(client, contrast.prompts)
        reading = wait(clear_of_the_sink(client.runner, reading, contrast.prompts))
        if reading.bos and not source.bos:
            echo("Leading each text with the model's start token, since some would be read at position 0.", err=True)
        if show_tokens:
            show_first(client, contrast.prompts, reading)
        with progress("Reading states") as report:
            results = client.capture(contrast.prompts, **vars(reading), progress=report)
    fitted = contrast.fitted(results, name or out.stem, unit)
    fitted.save(out)
    echo(f"{contrast}\n{'layer':>5} {'score':>9} {'norm':>10}")
    for layer, accuracy, norm in fitted.scores.select("layer", "score", "norm").rows():
        echo(f"{layer:5} {'-' if accuracy is None else f'{accuracy:.3f}':>9} {norm:10.4g}")
    if fitted.scores["score"].is_null().any():
        echo("An accuracy needs five or more examples that are no near copies, and both sides in several of them.")
    echo(f"Wrote {name or out.stem!r} to {out}")
    if fitted.doubt:
        echo(f"Warning: {fitted.doubt}")
