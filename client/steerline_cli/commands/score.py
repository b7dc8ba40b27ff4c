"""`steerline score`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from steerline_cli.flags.choices import ChoiceFlags, SideFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, read_corpus
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first
from steerline_cli.output.terminal import echo_table


@with_flag_groups
def score(
    files: PromptPaths = None,
    *,
    choice_flags: ChoiceFlags,
    side_flags: SideFlags,
    steer_flags: SteerFlags,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.parquet", help="Write the scores instead of printing. The same command resumes."),
    ] = None,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Give the probability of each choice after each prompt, steered or not."""
    from steerline_cli.flags.single_file import check_parquet_out
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import ScoreSpec
    from steerline_data.store.single_file import work_folder

    inputs = prompt_flags.inputs(files)
    corpus = read_corpus(inputs, choice_flags.format(prompt_flags.format(), side_flags), keep)
    choice_flags.check_used(corpus.first, prompt_flags.escapes)
    steers = steer_flags.steers()
    sets = steer_flags.load_steered_sets()
    spec = ScoreSpec(
        choices=choice_flags.parse_choices(prompt_flags.escapes),
        values=choice_flags.parse_values(),
        steers=steers,
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    if out:
        check_parquet_out(out, inputs)
        model_flags = model_flags.resuming(work_folder(out))

    with model_flags.open() as client:
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        job = CommandJob(client, spec, corpus, sets, skip_too_long)
        if out:
            rows = job.to_file("score", out, "Scoring")
            say_written(f"{rows.ran:,} scores", out, rows.skipped)
        else:
            echo_table(job.to_frame("score", "Scoring").drop("logprobs"))
