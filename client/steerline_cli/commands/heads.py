"""`steerline attention` and `steerline logit-attribution`"""

from typing import Annotated

from typer import Option

from steerline_cli.flags.capture import Layers
from steerline_cli.flags.choices import ChoiceFlags, SideFlags
from steerline_cli.flags.groups import Without, with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import OutFolder, SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, read_corpus
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first


@with_flag_groups
def attention(
    files: PromptPaths = None,
    *,
    out: OutFolder,
    layers: Layers = "all",
    heads: Annotated[str, Option(help="Only these of each layer, such as 3,5-9.")] = "",
    positions: Annotated[str, Option(help="The tokens that attend: last, all, @span, or indices such as -2.")] = "last",
    keys: Annotated[
        str | None, Option(metavar="POSITIONS", help="Write only the sum of the weights on these, such as @name.")
    ] = None,
    steer_flags: SteerFlags,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Give the weights with which heads attend to each prompt's tokens, steered or not."""
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import AttentionSpec

    corpus = read_corpus(prompt_flags.inputs(files), prompt_flags.format(), keep, out)
    spec = AttentionSpec(
        layers=layers,
        heads=heads,
        positions=positions,
        keys=keys,
        steers=steer_flags.steers(),
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    sets = steer_flags.load_steered_sets()

    with model_flags.resuming(out).open() as client:
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        rows = CommandJob(client, spec, corpus, sets, skip_too_long).to_folder("attention", out, "Reading attention")
    say_written(f"the attention of {rows.ran:,} prompts", out, rows.skipped)


@with_flag_groups
def logit_attribution(
    files: PromptPaths = None,
    *,
    out: OutFolder,
    choice_flags: Annotated[ChoiceFlags, Without("values")],
    side_flags: SideFlags,
    steer_flags: SteerFlags,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Give what each head and each MLP adds directly to the first choice's logit, less the mean of the others'."""
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import LogitAttributionSpec

    form = choice_flags.format(prompt_flags.format(), side_flags)
    corpus = read_corpus(prompt_flags.inputs(files), form, keep, out)
    choice_flags.check_used(corpus.first, prompt_flags.escapes)
    spec = LogitAttributionSpec(
        choices=choice_flags.parse_choices(prompt_flags.escapes),
        steers=steer_flags.steers(),
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    sets = steer_flags.load_steered_sets()

    with model_flags.resuming(out).open() as client:
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        rows = CommandJob(client, spec, corpus, sets, skip_too_long).to_folder("logit_attribution", out, "Attributing")
    say_written(f"the direct effects of {rows.ran:,} prompts", out, rows.skipped)
