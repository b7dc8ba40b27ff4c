"""Finding the response template by which transformers takes a model's replies apart.

A checkpoint may ship one in its tokenizer_config.json. Few do, so the others get a known one that reads back what
their own chat template writes. The model's type would not tell: fine-tunes of one architecture call tools in
different ways.
"""

import re
from contextlib import suppress
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Message
from steerline_server.tokenization.chat import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ResponseTemplate = dict[str, Any]  # JSON, in the format of transformers' "Response parsing"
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
_THINK_FIELDS = {"reasoning": {"open": "<think>", "close": "</think>"}, "content": {}}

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
        return dict(tokenizer.response_template)
    header = _assistant_header(chat)
    if not header:
        return None
    if template := _that_reads_tool_calls(tokenizer, chat, header):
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


def _that_reads_tool_calls(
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

    for known in (*_RESPONSE_TEMPLATE_FALLBACKS.values(), _HARMONY):
        template: ResponseTemplate = dict(known)
        anchor = template.get("start_anchor", [])
        anchors = [anchor] if isinstance(anchor, str) else anchor
        if not any(one in header for one in anchors):  # another family writes its calls so, under its own header
            template.pop("start_anchor_pattern", None)
            template["start_anchor"] = header
        try:
            message, _ = tokenizer.get_response_parser(template, prefix=text).finalize()
        except PARSE_ERRORS:
            continue
        if [call["function"] for call in message.get(TOOL_CALLS, [])] == [_FUNCTION]:
            return template
    return None
