"""A prompt's own tokens, as a generation would have reported them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from steerline_data.generating import Token
from steerline_server.calls.common import Backend, Row
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.scheduling.chunks import Usage


async def prompt_logprobs(
    backend: Backend, rows: Sequence[Row], top: int | None, usage: Usage
) -> AsyncGenerator[tuple[int, list[Token]]]:
    """Yields each row's place among `rows`, and its tokens. They have no text, and the first has no logprob.

    Without `top`, the model does not run.
    """
    scored = []
    for at, row in enumerate(rows):
        if top is None or len(row.context) == 1:
            yield at, [Token(id) for id in row.context]
        else:
            scored.append(at)
    scored.sort(key=lambda at: rows[at].context)  # so that those which start alike are in one batch
    items = (
        Item(row.context, CaseList([row.case]), (OwnTokens(range(1, len(row.context)), top=top or 0),))
        for row in (rows[at] for at in scored)
    )
    places = iter(scored)
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            for output, at in zip(outputs, places, strict=False):
                yield at, _tokens(rows[at], rows[at].checked(output).of(TokenLogprobs))


def _tokens(row: Row, scored: TokenLogprobs) -> list[Token]:
    each = zip(scored.top_ids[0].tolist(), scored.top_logprobs[0].tolist(), strict=True)
    tops = [dict(zip(ids, logprobs, strict=True)) for ids, logprobs in each]
    later = zip(row.context[1:], scored.logprobs[0].tolist(), tops, strict=True)
    return [Token(row.context[0]), *(Token(id, logprob=logprob, top_logprobs=top) for id, logprob, top in later)]
