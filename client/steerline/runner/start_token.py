"""When a call's texts are led by the model's start token, though the caller did not ask for one."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from steerline.records import Info, Tokens
from steerline.runner.block import PromptBlock
from steerline.runner.checks import count_tokens
from steerline.runner.task import Task, saes_with_bos, steered_sae_with_bos
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions, parse_positions
from steerline_data.prompt import Prompt
from steerline_data.sae import Sae
from steerline_data.specs import (
    AttentionSpec,
    CaptureSpec,
    CasesSpec,
    GenerateSpec,
    LossSpec,
    PatchSpec,
    Spec,
    monitors_of,
)
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    from steerline.runner.runner import Runner


async def task_clear_of_the_sink(runner: "Runner", spec: CaptureSpec, prompts: Sequence[Prompt]) -> Task[CaptureSpec]:
    """Returns the capture's task, with `bos` if any prompt would otherwise be read at position 0.

    That state is the attention sink, which is a hundred times as long as the others and says nothing of the text.
    """
    block = PromptBlock.of(prompts)
    if spec.parsed_positions().names_position_0:
        return await runner.task(spec, block)
    for attempt in (spec, replace(spec, bos=True)):
        counted = await count_tokens(await runner.task(attempt, block))
        at_the_sink = [row for row, tokens in enumerate(counted.tokens) if _is_read_at_the_sink(attempt, tokens, row)]
        if not at_the_sink:
            return counted.task
    raise SteerlineError(
        f"prompt {at_the_sink[0]} would be read at position 0, whose state says nothing of the text; lead token ids "
        "with the model's start token, or read later positions"
    )


def _is_read_at_the_sink(spec: CaptureSpec, tokens: Tokens, row: int) -> bool:
    """Tells whether position 0 is read. It is in a mean over a text of one token, which has nothing else to read."""
    with error_context(f"prompt {row}"):
        read = spec.parsed_positions().bound(tokens.spans).ranges(tokens.count)
    return tokens.count == 1 or any(0 in positions for positions in read)


def sae_that_needs_bos(spec: Spec, steers: Sequence[Steer], sets: Sequence[Vectors | Sae], info: Info) -> str | None:
    """Names an SAE that the call runs and that needs a start token, if the call's texts would have none."""
    if spec.bos or info.adds_bos:
        return None
    with_bos = saes_with_bos(info, sets)
    if isinstance(spec, CaptureSpec) and spec.sae_name in with_bos:
        return spec.sae_name
    for monitor in monitors_of(spec):
        if monitor.encoder in with_bos:
            return monitor.encoder
    return steered_sae_with_bos(steers, info, sets)


def warn_of_start_token(sae: str, spec: Spec, steers: Sequence[Steer]) -> None:
    """Says so where the start token that `sae` needs changes what the call's positions or numbers mean."""
    cause = f"SAE {sae!r} was trained on texts with a start token, so these get one"
    if moved := [positions.text for positions in _positions_of(spec, steers) if positions.counts_from_the_start]:
        warnings.warn(
            f"{cause}, and positions {moved[0]!r} count it: a text's own first token is at 1; "
            "give bos=True (--bos) to say that this is meant",
            stacklevel=1,
        )
    encodes = isinstance(spec, CaptureSpec) and spec.sae_name == sae
    has_baseline = isinstance(spec, CasesSpec) or (isinstance(spec, GenerateSpec) and not spec.steers)
    if any(monitor.encoder == sae for monitor in monitors_of(spec)):
        warnings.warn(
            f"{cause}; give bos=True (--bos) to any unmonitored call that you compare with this one", stacklevel=1
        )
    elif not encodes and not has_baseline:
        warnings.warn(
            f"{cause}; give bos=True (--bos) to any unsteered call that you compare with this one", stacklevel=1
        )


def _positions_of(spec: Spec, steers: Sequence[Steer]) -> list[Positions]:
    """Returns the positions that the call reads, scores, patches or steers."""
    positions = [steer.parsed_positions() for steer in steers]
    if isinstance(spec, CaptureSpec):
        positions.append(spec.parsed_positions())
    elif isinstance(spec, AttentionSpec):
        positions += spec.positions_and_keys()
    elif isinstance(spec, LossSpec):
        positions.append(parse_positions(spec.on))
    elif isinstance(spec, PatchSpec) and spec.positions:
        positions.append(parse_positions(spec.positions))
    return positions
