"""Finding the response template by which transformers takes a model's replies apart.

A checkpoint may ship one in its tokenizer_config.json. Few do, so the others get a known one that reads back what
their own chat template writes. The model's type would not tell: fine-tunes of one architecture call tools in
different ways.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, Required, TypedDict

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Message
from steerline_server.tokenization.chat import ChatTemplate
from steerline_server.tokenization.reply_regions import RegionFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ResponseTemplate(TypedDict, total=False):
    """JSON, in the format of transformers' "Response parsing"."""

    start_anchor: str | list[str]  # the text after whose last occurrence in a prompt the reply starts
    start_anchor_pattern: str
    fields: Required[dict[str, RegionFormat]]


TOOL_CALLS = "tool_calls"  # the name of their field
PARSE_ERRORS = (ValueError, KeyError, RecursionError, re.error)  # for a text that a template cannot read

# The format of gpt-oss. A reply is a run of messages, each on a channel, and a call is one that has a recipient.
_HARMONY: ResponseTemplate = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        # Commentary counts as reasoning, since the chat template refuses a call that has both reasoning and content.
        "reasoning": {"open_pattern": r"<\|channel\|>(?:analysis|commentary)<\|message\|>", "close": "<|end|>"},
        TOOL_CALLS: {
            "open_pattern": (
                r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)"  # the recipient is after the channel
                r"(?:<\|channel\|>\w+)?"  # or before it
                r" ?(?:<\|constrain\|>)?\w*<\|message\|>"
            ),
            "close": "<|call|>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        # All else is content, less these headers. So the text of a model that is steered off its format still shows.
        "content": {"close_pattern": r"<\|start\|>assistant|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"},
    },
}
_THINK_TAG = re.compile("</?think>")
_THINK_FIELDS: dict[str, RegionFormat] = {"reasoning": {"open": "<think>", "close": "</think>"}, "content": {}}

# A chat in which the assistant calls a tool, to see how the chat template writes that.
_QUESTION: Message = {"role": "user", "content": "Is it raining?"}
_CITY = "Oslo"
_FUNCTION = {"name": "weather", "arguments": {"city": _CITY}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    TOOL_CALLS: [{"id": "123456789", "type": "function", "function": _FUNCTION}],
}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells.", "parameters": _PARAMETERS}}]


def find_response_template(tokenizer: "PreTrainedTokenizerBase", chat: ChatTemplate) -> ResponseTemplate | None:
    """Returns the checkpoint's own template, else one that reads its tool calls, else one for its `<think>` block."""
    with suppress(AttributeError, ValueError):  # it has none, or one that this version of transformers cannot load
        tokenizer.get_response_parser(prefix="")
        shipped: ResponseTemplate = tokenizer.response_template
        return shipped
    header = _assistant_header(chat)
    if not header:
        return None
    if template := _known_template_for_calls(tokenizer, chat, header):
        return template
    if _THINK_TAG.search(chat.source({})):
        return {"start_anchor": header, "fields": _THINK_FIELDS}
    return None


def _assistant_header(chat: ChatTemplate) -> str:
    """Returns what the chat template writes to start the assistant's turn, up to any `<think>`."""
    try:
        closed = chat.apply([_QUESTION], {}, opens_answer=False)
        opened = chat.apply([_QUESTION], {}, opens_answer=True)
    except SteerlineError:
        return ""
    added = opened[len(commonprefix([closed, opened])) :]  # noqa: RUF071, since these are texts
    return _THINK_TAG.split(added)[0].lstrip()


def _known_template_for_calls(
    tokenizer: "PreTrainedTokenizerBase", chat: ChatTemplate, header: str
) -> ResponseTemplate | None:
    """Returns the known template that gets a tool call back from the text that the chat template makes of it."""
    try:
        text = chat.apply([_QUESTION, _CALL], {"tools": _TOOLS}, opens_answer=False)
    except SteerlineError:
        return None
    if _CITY not in text:  # the chat template writes no calls
        return None
    # `transformers serve` keeps these for checkpoints that ship none. Its function for them goes by the model's type.
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    fallbacks: Iterable[Any] = _RESPONSE_TEMPLATE_FALLBACKS.values()  # JSON, to which transformers gives no type
    for known in (*fallbacks, _HARMONY):
        template = _anchored_at(header, known)
        try:
            message, _ = tokenizer.get_response_parser(dict(template), prefix=text).finalize()
        except PARSE_ERRORS:
            continue
        if [call["function"] for call in message.get(TOOL_CALLS, [])] == [_FUNCTION]:
            return template
    return None


def _anchored_at(header: str, known: ResponseTemplate) -> ResponseTemplate:
    """Returns a copy of the template whose replies start after `header`. Families may share a format, and no header."""
    template = known.copy()
    anchors = template.get("start_anchor", [])
    if isinstance(anchors, str):
        anchors = [anchors]
    if not any(anchor in header for anchor in anchors):
        template.pop("start_anchor_pattern", None)
        template["start_anchor"] = header
    return template
