"""`steerline calibrate`"""

import json
from typing import Annotated

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.output.progress import progress
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError


@with_flag_groups
def calibrate(
    files: prompts.PromptFiles = None,
    *,
    monitor: Annotated[str, Option(metavar="JSON", help='Such as \'{"vector": "v", "layer": 12}\'.')],
    positions: Annotated[str, Option(help="Those that will be monitored, such as 1: or 30:.")],
    label_column: Annotated[
        str | None, Option(help="A column with two values, which says whether a text should trip it.")
    ] = None,
    negative_prompt: prompts.NegativePrompts = None,
    positive: Annotated[str | None, Option(help="The positive label. Default: 1, true, yes or positive.")] = None,
    false_alarm_rate: Annotated[float, Option(help="The share of negative texts that may trip it.")] = 0.05,
    group_column: Annotated[str | None, Option(help="Rows that share this column's value stay in one half.")] = None,
    seed: Annotated[int, Option(min=0, help="For the split into halves.")] = 0,
    vectors: options.VectorFiles = None,
    served: options.ModelFlags,
    source: prompts.PromptFlags,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Set a monitor's threshold on half of some labelled texts, and test it on the other half."""
    from steerline_data.generating import Monitor
    from steerline_data.positions import parse_positions
    from steerline_data.readers.prompts.labels import read_labelled

    inputs, label_column = source.labelled_inputs(files, label_column, negative_prompt)
    if not label_column:
        raise SteerlineError("give --label-column, the column that says whether each text should trip the monitor")
    texts = read_labelled(inputs, source.format(), label_column, positive)
    watched, held = Monitor.from_json(monitor), options.load_vectors(vectors)
    groups = texts.groups(group_column)
    prompts.report_skipped(texts.skipped)
    with served.open() as client:
        if show_tokens:
            prompts.show(
                client,
                texts.prompts[0],
                [parse_positions(positions)],
                template_options=source.template_options,
                bos=source.bos,
            )
        prompts.warn_of_padding(client, texts.prompts)
        prompts.refuse_too_long(client, texts.prompts, source.template_options, source.bos)
        with progress("Reading texts") as report:
            found = client.calibrate(
                texts.prompts,
                texts.positive,
                watched,
                positions=positions,
                false_alarm_rate=false_alarm_rate,
                vectors=held,
                groups=groups,
                seed=seed,
                template_options=source.template_options,
                bos=source.bos,
                progress=report,
            )
    echo(
        f"On {found.positives} positive and {found.negatives} negative held-out texts: AUROC {found.auroc:.3f}, "
        f"{found.hit_rate:.0%} of the positive and {found.false_alarm_rate:.0%} of the negative trip it.",
        err=True,
    )
    echo(json.dumps({name: value for name, value in found.monitor.describe().items() if value is not None}))
