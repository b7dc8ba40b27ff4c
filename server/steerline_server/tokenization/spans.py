"""From a prompt's named spans to its tokens. A span has every token that holds any of its characters."""

import secrets
from contextlib import suppress
from dataclasses import replace

from steerline_data.errors import SteerlineError
from steerline_data.positions import Spans
from steerline_data.prompt import Prompt
from steerline_server.tokenization.chat import Options
from steerline_server.tokenization.tokens import Tokenizer

_TRACER = f"#{secrets.randbits(64)}#"  # put around a span in a copy of a chat, to see where the template writes it


def find_spans(tokenizer: Tokenizer, prompt: Prompt, options: Options, bos: bool, length: int) -> Spans:
    """`length` is the context's, which lacks any last tokens that a choice merges with."""
    if prompt.token_ids or not (prompt.spans or prompt.prefill):
        return {name: prompt.locate(name)[1] for name in prompt.spans}
    text = tokenizer.chat.render(prompt, options) if prompt.messages else prompt.text or ""
    places = {name: _characters(tokenizer, prompt, options, text, name) for name in prompt.spans}
    spans = (
        dict(zip(places, tokenizer.covering(prompt, text, list(places.values()), bos), strict=True)) if places else {}
    )
    for name, tokens in spans.items():
        if tokens.stop > length:
            raise SteerlineError(f"the end of span {name!r} merges with a choice; start the choices with a space")
    if prompt.prefill:
        [tokens] = tokenizer.covering(prompt, text, [range(len(text) - len(prompt.prefill), len(text) + 1)], bos)
        spans["prefill"] = range(tokens.start, length) if tokens else tokens
    return spans


def _characters(tokenizer: Tokenizer, prompt: Prompt, options: Options, text: str, name: str) -> range:
    """Where the span is in `text`, which is the prompt as the tokenizer gets it."""
    index, within = prompt.locate(name)
    own = prompt.texts[index]
    if index >= len(prompt.messages):  # the text or the prefill
        return range(len(text) - len(own) + within.start, len(text) - len(own) + within.stop)
    piece = own[within.start : within.stop]
    start, piece = within.start + len(piece) - len(piece.lstrip()), piece.strip()  # a template may trim a message
    content = _TRACER.join([own[:start], piece, own[start + len(piece) :]])
    messages = [{**one, "content": content} if at == index else one for at, one in enumerate(prompt.messages)]
    with suppress(SteerlineError, ValueError):
        before, inside, after = tokenizer.chat.render(replace(prompt, messages=messages, spans={}), options).split(
            _TRACER
        )
        if before + inside + after == text:
            return range(len(before), len(before) + len(inside))
    if piece and text.count(piece) == 1 == sum(one.count(piece) for one in prompt.texts):
        return range(text.index(piece), text.index(piece) + len(piece))
    raise SteerlineError(f"the model's chat template drops, repeats or rewrites span {name!r}; send the chat as text")
