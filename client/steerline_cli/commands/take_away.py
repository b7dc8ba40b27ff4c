"""`steerline export` and `steerline bake`"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_cli.flags.groups import Without, with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.prompts import PromptFlags, read_corpus
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.stages import staged_progress
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError
from steerline_data.portable import DEFAULT_MIN_KEPT

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.block import Prompts

_Model = Annotated[str, Argument(help="A hub name or a folder.")]
_LaunchFlags = Annotated[ModelFlags, Without("model", "server")]
_PromptFlags = Annotated[PromptFlags, Without("id_column", "span")]


@dataclass(frozen=True)
class _MeasureFlags:
    prompts: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Measure on the replies to these. Default: neutral questions. May be repeated."),
    ] = None
    min_kept: Annotated[float, Option(help="Refuse a result that keeps a smaller share of the steer's effect.")] = (
        DEFAULT_MIN_KEPT
    )


@with_flag_groups
def export(
    model: _Model,
    *,
    out: Annotated[Path, Option(metavar="FILE.gguf", help="A new file.")],
    steer_flags: SteerFlags,
    measure_flags: _MeasureFlags,
    launch_flags: _LaunchFlags,
    prompt_flags: _PromptFlags,
) -> None:
    """Write a steer as a control vector for llama.cpp, and measure how much of its effect that keeps."""
    import steerline as sl

    _take_away(sl.export, model, out, steer_flags, measure_flags, launch_flags, prompt_flags)
    echo(f"To use it, give llama.cpp --control-vector {shlex.quote(str(out))}")


@with_flag_groups
def bake(
    model: _Model,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    steer_flags: SteerFlags,
    measure_flags: _MeasureFlags,
    launch_flags: _LaunchFlags,
    prompt_flags: _PromptFlags,
) -> None:
    """Write a steer into a copy of the model's weights, and measure how much of its effect that keeps."""
    import steerline as sl

    _take_away(sl.bake, model, out, steer_flags, measure_flags, launch_flags, prompt_flags)
    echo(f"To use it, give transformers or vLLM {shlex.quote(str(out))} as the model")


def _take_away(
    write: Callable[..., "sl.Portable"],
    model: str,
    out: Path,
    steer_flags: SteerFlags,
    measure_flags: _MeasureFlags,
    launch_flags: ModelFlags,
    prompt_flags: PromptFlags,
) -> None:
    with staged_progress() as report:
        result = write(
            model,
            steer_flags.steers(),
            out=out,
            vectors=steer_flags.load_sets(),
            prompts=_read_prompts(measure_flags.prompts, prompt_flags),
            min_kept=measure_flags.min_kept,
            template_options=prompt_flags.template_options,
            bos=prompt_flags.bos,
            progress=report,
            **launch_flags.launch_keywords,
        )
    echo(str(result))


def _read_prompts(files: list[Path] | None, flags: PromptFlags) -> "Prompts | None":
    """Returns None for the neutral questions."""
    if files or flags.prompt:
        return read_corpus(flags.inputs(files), flags.format(), keep=None).first.listed()
    if flags != PromptFlags(template_option=flags.template_option, bos=flags.bos):
        raise SteerlineError("flags such as --chat and --system say how to read prompts; give --prompts FILE too")
    return None
