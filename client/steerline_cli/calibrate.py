"""`steerline calibrate`"""

import json
from typing import Annotated

import typer
from typer import Option

from steerline_cli import options, prompts
from steerline_cli.progress import progress


def calibrate(
    files: prompts.PromptFiles,
    monitor: Annotated[str, Option(metavar="JSON", help='Such as \'{"vector": "v", "layer": 12}\'.')],
    label_column: Annotated[str, Option(help="A column with two values, which says whether a text should trip it.")],
    positions: Annotated[str, Option(help="Those that will be monitored, such as 1: or 30:.")],
    positive: Annotated[str | None, Option(help="The positive label. Default: 1, true, yes or positive.")] = None,
    false_alarm_rate: Annotated[float, Option(help="The share of negative texts that may trip it.")] = 0.05,
    group_column: Annotated[str | None, Option(help="Rows that share this column's value stay in one half.")] = None,
    seed: Annotated[int, Option(min=0, help="For the split into halves.")] = 0,
    vectors: options.VectorFiles = None,
    model: options.Model = None,
    server: options.Server = None,
    dtype: options.Dtype = None,
    engine: options.Engine = None,
    device: options.Device = None,
    encoding: prompts.Encoding = None,
    text_column: prompts.TextColumn = None,
    id_column: prompts.IdColumn = None,
    chat: prompts.Chat = False,
    prefill: prompts.Prefill = "",
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Set a monitor's threshold on half of some labelled texts, and test it on the other half."""
    from steerline_cli.contrast import label_sides
    from steerline_data.generating import Monitor
    from steerline_data.grids import column_name
    from steerline_data.prompt_files import PromptFormat, read_labels, read_prompts

    form = PromptFormat(text_column, id_column, chat, prefill, encoding=encoding)
    table, watched, held = form.read(files), Monitor.from_json(monitor), options.load_vectors(vectors)
    rows = read_prompts(table, form)
    sides = label_sides(table, column_name(label_column), positive)
    groups = read_labels(table, [group_column]).popitem()[1] if group_column else None
    with options.open_model(model, server, dtype, engine, device) as client:
        if show_tokens:
            prompts.show(client, rows[0], [positions])
        prompts.refuse_too_long(client, rows)
        with progress("Reading texts") as report:
            found = client.calibrate(
                rows,
                sides,
                watched,
                positions=positions,
                false_alarm_rate=false_alarm_rate,
                vectors=held,
                groups=groups,
                seed=seed,
                progress=report,
            )
    typer.echo(
        f"On {found.positives} positive and {found.negatives} negative held-out texts: AUROC {found.auroc:.3f}, "
        f"{found.hit_rate:.0%} of the positive and {found.false_alarm_rate:.0%} of the negative trip it.",
        err=True,
    )
    typer.echo(json.dumps({name: value for name, value in vars(found.monitor).items() if value is not None}))
