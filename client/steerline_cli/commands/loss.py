"""`steerline loss`"""

from dataclasses import replace
from typing import Annotated

from typer import Option

from steerline_cli.flags.capture import Window
from steerline_cli.flags.cases import CaseFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import OutFolder, SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, read_corpus
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError


@with_flag_groups
def loss(
    files: PromptPaths = None,
    *,
    out: OutFolder,
    on: Annotated[str, Option(metavar="POSITIONS", help="The tokens whose prediction counts, such as @reply.")] = "1:",
    per_token: Annotated[bool, Option("--per-token", help="A row for each token, in place of their means.")] = False,
    window: Window = None,
    steer_flags: SteerFlags,
    case_flags: CaseFlags,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Give each text's likelihood, and its KL from the baseline, under a steer, cases or a grid."""
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import LossSpec

    corpus = read_corpus(prompt_flags.inputs(files), prompt_flags.format(), keep, out)
    sets = steer_flags.load_sets()
    steers = steer_flags.steers()
    spec = LossSpec(
        cases=case_flags.read(sets).with_steers(steers),
        on=on,
        per_token=per_token,
        window=window,
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    if sets and not spec.steers:
        raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer, --cases or --alphas")

    with model_flags.resuming(out).open() as client:
        spec = replace(spec, cases=case_flags.read(sets, client.info()).with_steers(steers))
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        rows = CommandJob(client, spec, corpus, sets, skip_too_long).to_folder("loss", out, "Scoring")
    say_written(f"the loss of {rows.ran:,} texts", out, rows.skipped)
