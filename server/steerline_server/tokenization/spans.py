"""From a prompt's named spans to its tokens. A span has every token that holds any of its characters."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from steerline_data.errors import SteerlineError
from steerline_data.positions import Spans
from steerline_data.prompt import Prompt
from steerline_server.tokenization.chat import Options
from steerline_server.tokenization.special_tokens import MARK
from steerline_server.tokenization.tokens import BareTokens, Offsets, Tokenizer

_TRACER = f"#{secrets.randbits(64)}#"  # put around a span in a copy of a chat, to see where the template writes it


def has_spans(prompt: Prompt) -> bool:
    return bool(prompt.spans or prompt.prefill)


def find_spans(
    tokenizer: Tokenizer, prompt: Prompt, bare: BareTokens, options: Options, bos: bool, context_length: int
) -> Spans:
    """Returns each span's positions in the context, which lacks any last tokens that a choice merges with.

    `bare` must have been made with offsets.
    """
    if prompt.token_ids:
        return {name: prompt.locate(name).extent for name in prompt.spans}
    text = bare.text
    characters = {name: _characters(tokenizer, prompt, options, text, name) for name in prompt.spans}
    if prompt.prefill:
        characters["prefill"] = range(len(text) - len(prompt.prefill), len(text) + 1)
    lead = len(tokenizer.lead_for(prompt, bare.ids, bos))
    spans = {}
    for name, held in zip(characters, _tokens_holding(tokenizer, bare, list(characters.values())), strict=True):
        if not held:
            spans[name] = range(0)
        elif name == "prefill":
            spans[name] = range(lead + held.start, context_length)
        elif lead + held.stop <= context_length:
            spans[name] = range(lead + held.start, lead + held.stop)
        else:
            raise SteerlineError(f"the end of span {name!r} merges with a choice; start the choices with a space")
    return spans


def _tokens_holding(tokenizer: Tokenizer, bare: BareTokens, places: Sequence[range]) -> list[range]:
    """Returns, for each range of the text's characters, the bare tokens that hold any of them."""
    offsets = bare.offsets
    if MARK in bare.text:  # a message spells a special token, so the text is tokenised in another spelling
        offsets, places = tokenizer.chat.special_tokens.offsets(bare.text, places)
    if offsets is None:
        raise SteerlineError("spans need a tokenizer with a tokenizer.json; give positions as indices")
    return [_overlapping(offsets, place) for place in places]


def _overlapping(offsets: Offsets, characters: range) -> range:
    tokens = []
    for token, (start, stop) in enumerate(offsets):
        # A token of spaces alone may have its offsets trimmed to nothing, at its end.
        if min(start, stop - 1) < characters.stop and stop > characters.start:
            tokens.append(token)
    return range(tokens[0], tokens[-1] + 1) if tokens else range(0)


def _characters(tokenizer: Tokenizer, prompt: Prompt, options: Options, text: str, name: str) -> range:
    """Returns where the span is in `text`, which is the prompt as the tokenizer gets it."""
    index, within = prompt.locate(name)
    content = prompt.texts[index]
    if index >= len(prompt.messages):  # it is in the text or the prefill, with which `text` ends
        content_start = len(text) - len(content)
        return range(content_start + within.start, content_start + within.stop)

    # A template may trim a message, so the span is looked for without the white space around it.
    words = content[within.start : within.stop].strip()
    start = content.index(words, within.start)
    traced = _TRACER.join([content[:start], words, content[start + len(words) :]])
    messages = list(prompt.messages)
    messages[index] = {**messages[index], "content": traced}
    with suppress(SteerlineError, ValueError):  # the template refuses the tracers, or does not write each once
        rendered = tokenizer.chat.render(replace(prompt, messages=messages, spans={}), options)
        before, inside, after = rendered.split(_TRACER)
        if before + inside + after == text:
            return range(len(before), len(before) + len(inside))

    times_given = sum(given.count(words) for given in prompt.texts)
    if words and times_given == 1 and text.count(words) == 1:
        return range(text.index(words), text.index(words) + len(words))
    raise SteerlineError(f"the model's chat template drops, repeats or rewrites span {name!r}; send the chat as text")
