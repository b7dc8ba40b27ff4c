"""Finding out which parts of a chat its template writes.

A template silently skips what it does not expect, such as a message with an unknown role. So a copy of the chat is
rendered with a labelled tracer on each text, and the labels that come out show what the template wrote.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Message, message_text

Render = Callable[[Sequence[Message]], str]  # a chat template, with its options already given
TRACER = f"#{secrets.randbits(64)}."  # no message holds it


def dropped_messages(messages: Sequence[Message], render: Render) -> list[int]:
    """Returns the indices of the messages whose text the template does not write.

    A list of parts counts as dropped too if the template prints it as Python does. A tracer goes on both ends of each
    text, and either will do, since a template may cut reasoning from it.
    """
    traced_messages: list[Message] = []
    labels_by_message: dict[int, set[str]] = {}
    for index, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, list):
            labels = [f"{index}.{number}" for number in range(len(content))]
            # No template reads this key, so its tracer comes out only where a part is printed whole.
            bait = {"unread": _traced("", _printed_whole_label(index))}
            parts = [
                {**part, "text": _traced(part["text"], label), **bait}
                for label, part in zip(labels, content, strict=True)
            ]
            labels_by_message[index] = set(labels)
            traced_messages.append({**message, "content": parts})
        elif message["role"] == "assistant" and message.get("tool_calls"):  # the calls may stand in for the content
            traced_messages.append(message)
        else:
            labels_by_message[index] = {str(index)}
            traced_messages.append({**message, "content": _traced(content or "", str(index))})

    written = set(re.findall(f"{re.escape(TRACER)}([^#]+)#", render(traced_messages)))
    return [
        index
        for index, labels in labels_by_message.items()
        if not labels <= written or _printed_whole_label(index) in written
    ]


def messages_with_dropped_calls(messages: Sequence[Message], render: Render) -> list[int]:
    """Returns the index of the message of each tool call whose name the template does not write."""
    traced_messages: list[Message] = []
    message_by_traced_name: dict[str, int] = {}
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or "tool_calls" not in message:
            traced_messages.append(message)
            continue
        calls = []
        for number, call in enumerate(message["tool_calls"]):
            traced_name = _traced("", f"{index}.{number}")
            message_by_traced_name[traced_name] = index
            calls.append({**call, "function": {**call["function"], "name": traced_name}})
        traced_messages.append({**message, "tool_calls": calls})
    if not message_by_traced_name:
        return []

    text = render(with_unreadable_parts_joined(traced_messages, render))
    written = set(re.findall(f"(?:{re.escape(TRACER)}[^#]+#){{2}}", text))
    return [index for name, index in message_by_traced_name.items() if name not in written]


def with_unreadable_parts_joined(messages: Sequence[Message], render: Render) -> list[Message]:
    """Returns the messages, with one string in place of each list of parts that the template cannot read.

    A template that takes only strings may fail on a list of parts, drop it, or print it as Python does.
    """
    to_join = {index for index, message in enumerate(messages) if isinstance(message.get("content"), list)}
    if to_join:
        empty = {index for index in to_join if not messages[index]["content"]}  # these have no text to trace
        with suppress(SteerlineError):  # the template fails on the lists, so all are joined
            to_join &= empty.union(dropped_messages(messages, render))

    joined = list(messages)
    for index in to_join:
        joined[index] = {**messages[index], "content": message_text(messages[index])}
    return joined


def _traced(text: str, label: str) -> str:
    return f"{TRACER}{label}#{text}{TRACER}{label}#"


def _printed_whole_label(message_index: int) -> str:
    return f"{message_index}.whole"
