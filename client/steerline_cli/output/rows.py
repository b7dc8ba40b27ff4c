"""What the commands that may skip rows say about them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from steerline_cli.flags import prompts
from steerline_cli.output.terminal import echo
from steerline_data.positions import parse_positions
from steerline_data.prompt import EmptyRow, Prompt

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.runner import VectorSets
    from steerline_data.specs import RunSpec

Rows = Sequence[Prompt | EmptyRow]
_AT_ONCE = 256


def usable_rows(client: "sl.Client", rows: Rows, spec: "RunSpec") -> Iterator[tuple[int, int]]:
    """Each row that is neither empty nor too long, with its count of tokens. Counts only as far as it is read."""
    from steerline.runner.checks import counting_spec

    asked = counting_spec(spec)
    filled = [(row, one) for row, one in enumerate(rows) if isinstance(one, Prompt)]
    for start in range(0, len(filled), _AT_ONCE):
        numbers, part = zip(*filled[start : start + _AT_ONCE], strict=True)
        found = client.tokenize(
            part, asked.choices, window=asked.window, template_options=asked.template_options, bos=asked.bos
        )
        yield from ((row, one.count) for row, one in zip(numbers, found, strict=True) if not one.too_long)


def show_first(client: "sl.Client", rows: Rows, spec: "RunSpec", vectors: "VectorSets" = None) -> None:
    """`--show-tokens`, for the first row that will run."""
    from steerline.client import wait
    from steerline.runner.checks import counting_spec
    from steerline_data.specs import CaptureSpec, LossSpec, PatchSpec, steers_of

    spec = wait(client.runner.spec_as_run(spec, vectors))
    asked, steers = counting_spec(spec), [steer.parsed_positions() for steer in steers_of(spec)]
    positions = [spec.parsed_positions()] if isinstance(spec, CaptureSpec) else steers or [parse_positions("last")]
    if isinstance(spec, LossSpec | PatchSpec):
        positions = [parse_positions(spec.on if isinstance(spec, LossSpec) else spec.positions or "all")]
    for row, _ in usable_rows(client, rows, spec):
        prompt = rows[row]
        assert isinstance(prompt, Prompt)
        prompts.show(
            client, prompt, positions, asked.choices, asked.window, dict(asked.template_options or {}), asked.bos
        )
        return


def say_written(what: str, where: object, skipped: int) -> None:
    echo(f"Wrote {what} to {where}" + f", and skipped {skipped:,} of the rows" * bool(skipped))
