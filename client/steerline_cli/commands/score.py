"""`steerline score`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.choices import ChoiceFlags, SideFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import say_written, show_first
from steerline_cli.output.terminal import echo_table
from steerline_data.errors import SteerlineError


@with_flag_groups
def score(
    files: prompts.PromptFiles = None,
    *,
    scoring: ChoiceFlags,
    sides: SideFlags,
    vectors: options.VectorFiles = None,
    sae: options.Saes = None,
    steer: options.Steers = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.parquet", help="Write the scores instead of printing. The same command resumes."),
    ] = None,
    skip_too_long: options.SkipTooLong = False,
    served: options.ModelFlags,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Give the probability of each choice after each prompt, steered or not."""
    from steerline.client import wait
    from steerline.runner import sinks
    from steerline_cli.flags.single_file import check_out
    from steerline_data.specs import ScoreSpec
    from steerline_data.store.results import to_frame
    from steerline_data.store.single_file import work_folder

    inputs = source.inputs(files)
    given = prompts.read_corpus(inputs, scoring.format(source.format(), sides), keep).first
    scoring.check_used(given, source.escapes)
    steers, held = options.parse_steers(steer), options.load_vectors(vectors, sae)
    if held and not steers:
        raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer")
    spec = ScoreSpec(
        choices=scoring.texts(source.escapes),
        values=scoring.numbers,
        steers=steers,
        template_options=source.template_options,
        bos=source.bos,
    )
    if out:
        check_out(out, ".parquet", inputs)
    with served.resuming(out and work_folder(out)).open() as client:
        if show_tokens:
            show_first(client, given.listed(), spec, held)
        with progress("Scoring") as report:
            task = wait(client.runner.checked_task(spec, given, held, report, skip_too_long))
            if out:
                wait(sinks.to_file(task, "score", out))
            else:
                scores = to_frame(wait(sinks.to_memory(task))["score"])
    if out:
        say_written(f"{len(given) - len(task.skipped):,} scores", out, len(task.skipped))
    else:
        echo_table(scores.drop("logprobs"))
