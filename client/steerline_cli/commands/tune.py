"""`steerline tune`"""

import shlex
import warnings
from typing import Annotated

from typer import Argument, Option

from steerline_cli.commands.judge import JudgeAddress
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.options import OutFolder
from steerline_cli.flags.prompts import TemplateOptionTexts, parse_template_options
from steerline_cli.output.stages import staged_progress
from steerline_cli.output.terminal import echo


@with_flag_groups
def tune(
    trait: Annotated[str, Argument(help="A sentence, such as 'talks like a pirate', or a YAML or JSON trait file.")],
    *,
    out: OutFolder,
    method: Annotated[
        list[str] | None, Option(help="means or train. May be repeated. Default: all that the engine has.")
    ] = None,
    judge_address: JudgeAddress = None,
    seed: Annotated[int, Option(help="Another seed deals the questions anew, and samples other replies.")] = 0,
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply.")] = None,
    portable: Annotated[
        bool, Option("--portable", help="Try only steers that export and bake keep whole: they act at every position.")
    ] = False,
    template_option: TemplateOptionTexts = None,
    bos: Annotated[bool, Option("--bos", help="Lead each chat with the model's start token.")] = False,
    model_flags: ModelFlags,
) -> None:
    """Find a steer that gives replies a trait, and test it on held-out questions."""
    from steerline.judging.judges import check_judge
    from steerline.tuning.questions import questions_for
    from steerline_data.readers.traits import as_trait
    from steerline_data.tuned.description import PICTURE, REPLIES_TO_READ
    from steerline_data.tuned.saving import check_tuned_folder
    from steerline_data.tuning import DEFAULT_MAX_TOKENS, TuneSpec

    # All that can be refused without a model is refused before one loads.
    wanted = as_trait(trait)
    spec = TuneSpec(
        methods=method,
        seed=seed,
        max_tokens=DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens,
        portable=portable,
        template_options=parse_template_options(template_option),
        bos=bos,
    )
    questions_for(wanted, spec.seed)
    if judge_address is not None:
        check_judge(judge_address)
    check_tuned_folder(out)

    with model_flags.open() as client, staged_progress() as report, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tune found no steer")  # the verdict below says so
        tuned = client.tune(
            wanted,
            judge=judge_address,
            methods=spec.methods,
            out=out,
            seed=spec.seed,
            max_tokens=spec.max_tokens,
            portable=spec.portable,
            template_options=spec.template_options,
            bos=spec.bos,
            progress=report,
        )
    echo(str(tuned))
    echo(f"\nThe picture is {out / PICTURE}, and the replies are in {out / REPLIES_TO_READ}")
    if tuned.works:
        echo(f"To use the steer, give generate, serve, export or bake --tuned {shlex.quote(str(out))}")
