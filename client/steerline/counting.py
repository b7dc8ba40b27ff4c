"""Counting prompts' tokens on the server, before any work is asked of the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steerline.client import Client
from steerline.runner.checks import counting_spec, too_long
from steerline_data.errors import SteerlineError
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.specs import RunSpec, TemplateOptions

_PROMPTS_AT_ONCE = 256


class UsableRow(NamedTuple):
    """A row of the user's input that is neither empty nor too long."""

    offset: int  # among the rows that were given
    prompt: Prompt
    tokens: int


def usable_rows(client: Client, rows: Sequence[Prompt | EmptyRow], spec: RunSpec) -> Iterator[UsableRow]:
    """Yields the rows that `spec` can run, in order. Tokens are counted only as far as the caller reads."""
    counting = counting_spec(spec)
    prompts = {offset: row for offset, row in enumerate(rows) if isinstance(row, Prompt)}
    offsets = list(prompts)
    for start in range(0, len(offsets), _PROMPTS_AT_ONCE):
        batch = offsets[start : start + _PROMPTS_AT_ONCE]
        counted = client.tokenize(
            [prompts[offset] for offset in batch],
            counting.choices,
            window=counting.window,
            template_options=counting.template_options,
            bos=counting.bos,
        )
        for offset, tokens in zip(batch, counted, strict=True):
            if not tokens.too_long:
                yield UsableRow(offset, prompts[offset], tokens.count)


def checked_token_total(client: Client, prompts: Sequence[Prompt], template_options: TemplateOptions) -> int:
    """Returns the prompts' total of tokens, and refuses them if any is too long for the server."""
    counted = client.tokenize(prompts, template_options=template_options)
    over_long_ids = [str(prompt.id) for prompt, tokens in zip(prompts, counted, strict=True) if tokens.too_long]
    if over_long_ids:
        raise SteerlineError(f"{too_long(client.info(), over_long_ids)}; shorten them")
    return sum(tokens.count for tokens in counted)
