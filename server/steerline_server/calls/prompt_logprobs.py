"""A prompt's own tokens, as a generation would have reported them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from steerline_data.generating import Token
from steerline_server.calls.common import Backend
from steerline_server.calls.prompts import CheckedPrompt
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.scheduling.chunks import Usage


async def prompt_logprobs(
    backend: Backend, prompts: Sequence[CheckedPrompt], top: int | None, usage: Usage
) -> AsyncGenerator[tuple[int, list[Token]]]:
    """Yields each prompt's place among `prompts`, and its tokens. They have no text, and the first has no logprob.

    Without `top`, the model does not run.
    """
    to_score = []
    for index, prompt in enumerate(prompts):
        if top is None or len(prompt.context) == 1:
            yield index, [Token(token_id) for token_id in prompt.context]
        else:
            to_score.append(index)
    to_score.sort(key=lambda index: prompts[index].context)  # so that those which start alike are in one batch
    items = (_item(prompts[index], top or 0) for index in to_score)
    awaited = iter(to_score)
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                index = next(awaited)
                prompt = prompts[index]
                yield index, _tokens(prompt, prompt.checked(output).of(TokenLogprobs))


def _item(prompt: CheckedPrompt, top: int) -> Item:
    all_but_the_first = range(1, len(prompt.context))
    return Item(prompt.context, CaseList([prompt.case]), (OwnTokens(all_but_the_first, top=top),))


def _tokens(prompt: CheckedPrompt, scored: TokenLogprobs) -> list[Token]:
    first, *later = prompt.context
    # Each is for the one case, and has an entry for each later token.
    [logprobs] = scored.logprobs.tolist()
    [top_ids] = scored.top_ids.tolist()
    [top_logprobs] = scored.top_logprobs.tolist()
    tokens = [Token(first)]
    for index, token_id in enumerate(later):
        top = dict(zip(top_ids[index], top_logprobs[index], strict=True))
        tokens.append(Token(token_id, logprob=logprobs[index], top_logprobs=top))
    return tokens
