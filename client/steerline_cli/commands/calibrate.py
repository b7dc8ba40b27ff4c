"""`steerline calibrate`"""

import json
from typing import Annotated

from typer import Option

from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import PositiveLabel
from steerline_cli.flags.prompts import NegativePrompts, PromptFlags, PromptPaths, ShowTokens
from steerline_cli.flags.steers import Saes, VectorFiles, load_sets
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import say_skipped, show_prompt
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError


@with_flag_groups
def calibrate(
    files: PromptPaths = None,
    *,
    monitor: Annotated[
        str, Option(metavar="JSON", help='Such as \'{"vector": "v", "layer": 12}\' or \'{"sae": "s", "feature": 3}\'.')
    ],
    positions: Annotated[str, Option(help="Those that will be monitored, such as 1: or 30:.")],
    label_column: Annotated[
        str | None, Option(help="A column with two values, which says whether a text should trip it.")
    ] = None,
    negative_prompt: NegativePrompts = None,
    positive: PositiveLabel = None,
    false_alarm_rate: Annotated[float, Option(help="The share of negative texts that may trip it.")] = 0.05,
    group_column: Annotated[str | None, Option(help="Rows that share this column's value stay in one half.")] = None,
    seed: Annotated[int, Option(min=0, help="For the split into halves.")] = 0,
    vectors: VectorFiles = None,
    sae: Saes = None,
    model_flags: ModelFlags,
    prompt_flags: PromptFlags,
    show_tokens: ShowTokens = False,
) -> None:
    """Set a monitor's threshold on half of some labelled texts, and test it on the other half."""
    from steerline.runner.task import saes_with_bos
    from steerline_cli.jobs import warn_of_padding
    from steerline_data.generating import Monitor
    from steerline_data.positions import parse_positions
    from steerline_data.readers.prompts.labels import read_labelled
    from steerline_data.specs import TokenizeSpec

    inputs, label_column = prompt_flags.labelled_inputs(files, label_column, negative_prompt)
    if not label_column:
        raise SteerlineError("give --label-column, the column that says whether each text should trip the monitor")
    texts = read_labelled(inputs, prompt_flags.format(), label_column, positive)
    uncalibrated = Monitor.from_json(monitor)
    sets = load_sets(vectors, sae)
    groups = texts.groups(group_column)
    template_options = prompt_flags.template_options
    say_skipped(texts.skipped)

    with model_flags.open() as client:
        if show_tokens:
            has_bos = prompt_flags.bos or uncalibrated.encoder in saes_with_bos(client.info(), sets)
            counting = TokenizeSpec(template_options=template_options, bos=has_bos)
            show_prompt(client, texts.prompts[0], counting, [parse_positions(positions)])
        warn_of_padding(client, texts.prompts)
        with progress("Reading texts") as report:
            calibration = client.calibrate(
                texts.prompts,
                texts.positive,
                uncalibrated,
                positions=positions,
                false_alarm_rate=false_alarm_rate,
                vectors=sets,
                groups=groups,
                seed=seed,
                template_options=template_options,
                bos=prompt_flags.bos,
                progress=report,
            )

    echo(
        f"On {calibration.positives} positive and {calibration.negatives} negative held-out texts: "
        f"AUROC {calibration.auroc:.3f}, {calibration.hit_rate:.0%} of the positive and "
        f"{calibration.false_alarm_rate:.0%} of the negative trip it.",
        err=True,
    )
    fields = calibration.monitor.describe()
    echo(json.dumps({name: value for name, value in fields.items() if value is not None}))
