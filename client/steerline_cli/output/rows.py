"""What the commands say about the rows of their input: the first one's tokens, and how many ran or were skipped."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from steerline_cli.output.terminal import echo
from steerline_data.positions import Positions, parse_positions

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.runner import VectorSets
    from steerline_data.prompt import EmptyRow
    from steerline_data.specs import RunSpec, TokenizeSpec


def show_first(
    client: "sl.Client", rows: Sequence["sl.Prompt | EmptyRow"], spec: "RunSpec", vectors: "VectorSets" = None
) -> None:
    """Prints the tokens of the first row that will run, as `spec` will run them."""
    from steerline.client import wait
    from steerline.counting import usable_rows
    from steerline.runner.checks import counting_spec

    spec = wait(client.runner.spec_as_run(spec, vectors))
    if first := next(usable_rows(client, rows, spec), None):
        show_prompt(client, first.prompt, counting_spec(spec), _starred_positions(spec))


def show_prompt(
    client: "sl.Client", prompt: "sl.Prompt", counting: "TokenizeSpec", starred: Sequence[Positions]
) -> None:
    """Prints the prompt's tokens, or those of its first window, with a star at the positions `starred`."""
    [tokens] = client.tokenize(
        [prompt],
        counting.choices,
        window=counting.window,
        pieces=True,
        template_options=counting.template_options,
        bos=counting.bos,
    )
    length = min(tokens.count, counting.window) if counting.window else tokens.count
    stars: set[int] = set()
    for positions in starred:
        stars.update(*positions.bound(tokens.spans).ranges(length))
    for position in range(length):
        mark = "*" if position in stars else " "
        print(f"{mark} {position:4} {tokens.token_ids[position]:7} {tokens.pieces[position]!r}")
    sys.stdout.flush()


def say_skipped(ids: Sequence[str]) -> None:
    if ids:
        listed = ", ".join(map(repr, ids))
        print(f"--skip-empty leaves out {len(ids):,} of the rows: {listed:.200}", file=sys.stderr)


def say_written(what: str, where: object, skipped: int) -> None:
    line = f"Wrote {what} to {where}"
    if skipped:
        line += f", and skipped {skipped:,} of the rows"
    echo(line)


def _starred_positions(spec: "RunSpec") -> list[Positions]:
    """Returns the positions that the spec reads, counts or patches; else those that it steers; else the last."""
    from steerline_data.specs import AttentionSpec, CaptureSpec, LossSpec, PatchSpec, steers_of

    if isinstance(spec, CaptureSpec):
        return [spec.parsed_positions()]
    if isinstance(spec, LossSpec):
        return [parse_positions(spec.on)]
    if isinstance(spec, PatchSpec):
        return [parse_positions(spec.positions or "all")]
    if isinstance(spec, AttentionSpec):
        return [parse_positions(chosen) for chosen in (spec.positions, spec.keys) if chosen]
    steered = [steer.parsed_positions() for steer in steers_of(spec)]
    return steered or [parse_positions("last")]
