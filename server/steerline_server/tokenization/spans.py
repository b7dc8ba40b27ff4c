"""From a prompt's named spans to its tokens. A span has every token that holds any of its characters."""

import secrets
from contextlib import suppress
from dataclasses import replace

from steerline_data.errors import SteerlineError
from steerline_data.positions import OWN_REPLY, Spans
from steerline_data.prompt import Prompt, SpanPlace
from steerline_server.tokenization.chat import Options
from steerline_server.tokenization.special_tokens import MARK
from steerline_server.tokenization.tokens import BareTokens, Offsets, Tokenizer

_TRACER = f"#{secrets.randbits(64)}#"  # put around a span in a copy of a chat, to see where the template writes it


def has_spans(prompt: Prompt) -> bool:
    return bool(prompt.spans or prompt.prefill) or prompt.ends_with_closed_turn


def find_spans(
    tokenizer: Tokenizer, prompt: Prompt, bare: BareTokens, options: Options, bos: bool, context_length: int
) -> Spans:
    """Returns each span's positions in the context, which lacks any last tokens that a choice merges with.

    `bare` must have been made with offsets. A prefill or a reply that cannot be placed has no tokens, so that it keeps
    only those calls from running whose positions need it.
    """
    lead = len(tokenizer.lead_for(prompt, bare.ids, bos))

    def in_context(characters: range) -> range:
        held = _tokens_holding(tokenizer, bare, characters)
        return range(lead + held.start, lead + held.stop) if held else range(0)

    spans = {}
    for name in prompt.spans:
        place = prompt.locate(name)
        if prompt.token_ids:
            spans[name] = place.extent
            continue
        spans[name] = in_context(_characters(tokenizer, prompt, options, bare.text, name, place))
        if spans[name].stop > context_length:
            raise SteerlineError(f"the end of span {name!r} merges with a choice; start the choices with a space")

    implied = range(0)
    with suppress(SteerlineError):
        if prompt.prefill:
            if held := in_context(range(len(bare.text) - len(prompt.prefill), len(bare.text))):
                implied = range(held.start, context_length)
        elif prompt.ends_with_closed_turn:
            held = in_context(_last_turn(tokenizer, prompt, options, bare.text))
            implied = range(held.start, min(held.stop, context_length))
    if prompt.prefill:
        spans["prefill"] = implied
    if "reply" in prompt.spans:
        spans[OWN_REPLY] = spans["reply"]
    elif prompt.prefill or prompt.ends_with_closed_turn:
        spans["reply"] = implied
    return spans


def _tokens_holding(tokenizer: Tokenizer, bare: BareTokens, characters: range) -> range:
    """Returns the bare tokens that hold any of these characters of the text."""
    offsets = bare.offsets
    if MARK in bare.text:  # a message spells a special token, so the text is tokenised in another spelling
        offsets, [characters] = tokenizer.chat.special_tokens.offsets(bare.text, [characters])
    if offsets is None:
        raise SteerlineError("spans need a tokenizer with a tokenizer.json; give positions as indices")
    return _overlapping(offsets, characters)


def _overlapping(offsets: Offsets, characters: range) -> range:
    tokens = []
    for token, (start, stop) in enumerate(offsets):
        # A token of spaces alone may have its offsets trimmed to nothing, at its end.
        if min(start, stop - 1) < characters.stop and stop > characters.start:
            tokens.append(token)
    return range(tokens[0], tokens[-1] + 1) if tokens else range(0)


def _characters(
    tokenizer: Tokenizer, prompt: Prompt, options: Options, text: str, name: str, place: SpanPlace
) -> range:
    """Returns where the span is in `text`, which is the prompt as the tokenizer gets it."""
    index, within = place
    content = prompt.texts[index]
    if index >= len(prompt.messages):  # it is in the text or the prefill, with which `text` ends
        content_start = len(text) - len(content)
        return range(content_start + within.start, content_start + within.stop)

    # A template may trim a message, so the span is looked for without the white space around it.
    words = content[within.start : within.stop].strip()
    start = content.index(words, within.start)
    if traced := _traced(tokenizer, prompt, options, text, SpanPlace(index, range(start, start + len(words)))):
        return traced

    times_given = sum(given.count(words) for given in prompt.texts)
    if words and times_given == 1 and text.count(words) == 1:
        return range(text.index(words), text.index(words) + len(words))
    raise SteerlineError(f"the model's chat template drops, repeats or rewrites span {name!r}; send the chat as text")


def _last_turn(tokenizer: Tokenizer, prompt: Prompt, options: Options, text: str) -> range:
    """Returns where the last message's content is in `text`, with the white space around it that the template keeps."""
    index = len(prompt.messages) - 1
    whole = SpanPlace(index, range(len(prompt.texts[index])))
    untrimmed = _traced(tokenizer, prompt, options, text, whole)
    return untrimmed or _characters(tokenizer, prompt, options, text, "reply", whole)


def _traced(tokenizer: Tokenizer, prompt: Prompt, options: Options, text: str, place: SpanPlace) -> range | None:
    """Returns where the template writes a part of a message, if it writes it once and as it is."""
    index, within = place
    content = prompt.texts[index]
    traced = _TRACER.join([content[: within.start], content[within.start : within.stop], content[within.stop :]])
    messages = list(prompt.messages)
    messages[index] = {**messages[index], "content": traced}
    with suppress(SteerlineError, ValueError):  # the template refuses the tracers, or does not write each once
        rendered = tokenizer.chat.render(replace(prompt, messages=messages, spans={}), options)
        before, inside, after = rendered.split(_TRACER)
        if before + inside + after == text:
            return range(len(before), len(before) + len(inside))
    return None
