"""`steerline judge`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import OUT_FOLDER
from steerline_cli.output.progress import progress
from steerline_cli.output.terminal import echo, echo_table
from steerline_data.table_text import drop_null_columns

JudgeAddress = Annotated[
    str | None,
    Option(
        "--judge",
        metavar="ADDRESS",
        help="A model to ask about the trait: MODEL@URL of an OpenAI-style server, or HOST:PORT of a Steerline one.",
    ),
]


@with_flag_groups
def judge(
    results: Annotated[Path, Argument(metavar="RESULTS", help="What `generate --out` wrote.")],
    *,
    trait: Annotated[str, Option(metavar="TEXT", help='Such as "talks like a pirate", or a trait file.')],
    judge_address: JudgeAddress = None,
    out: Annotated[Path | None, OUT_FOLDER] = None,
    model_flags: ModelFlags,
) -> None:
    """Score generated replies from 0 to 1, for a trait and for fluency."""
    import polars as pl

    from steerline.judging.judges import check_judge
    from steerline.judging.table import replies_in, table_of
    from steerline.methods.judging import check_apart
    from steerline_data.readers.traits import as_trait
    from steerline_data.summaries.judged import of_judged

    wanted = as_trait(trait)
    if judge_address is not None:
        check_judge(judge_address)
    table = table_of(results, questions=None)
    if out:
        check_apart(results, out)
    with model_flags.resuming(out).open() as client, progress("Judging") as report:
        judged = client.judge(table, wanted, judge=judge_address, out=out, progress=report)

    summary = of_judged(judged.lazy(), by=[]).drop("layer", "alpha", strict=False)
    summary = drop_null_columns(summary.with_columns(pl.col("^case$").fill_null("(baseline)")))
    echo_table(summary)
    echo("`both` is the share of replies whose trait and fluency are 0.5 or more.")
    if "effect" in summary.columns:
        echo("`effect` is the change in the trait from each prompt's baseline.")
    if not all(reply.question for reply in replies_in(table)):
        echo("A reply with no `question` was not checked for ignoring it.")
    if out:
        echo(f"Wrote {len(judged):,} judged replies to {out}")
