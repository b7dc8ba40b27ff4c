"""Conversations as data sets keep them, turned into OpenAI-style messages."""

from itertools import pairwise
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import list_cell

Message = dict[str, Any]
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
}


def read_messages(cell: object, column: str, system: object = None) -> list[Message]:
    """`system` is the row's cell of that name, where ShareGPT files keep the system prompt."""
    turns = list_cell(cell, column)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise SteerlineError(f"{column} must be a list of messages, not {cell!r:.60}")
    turns = [_without_nulls(turn) for turn in turns]
    messages = [_from_sharegpt(turn) if _is_sharegpt(turn) else turn for turn in turns]
    if system and isinstance(system, str) and any(map(_is_sharegpt, turns)) and not has_system(messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def has_system(messages: list[Message]) -> bool:
    return any(message.get("role") in ("system", "developer") for message in messages)


def texts_of(messages: list[Message], role: str) -> list[str]:
    contents = [message.get("content") for message in messages if message.get("role") == role]
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return [text.strip() for text in texts if isinstance(text, str) and text.strip()]


def is_copy(text: str, messages: list[Message]) -> bool:
    """Whether a text is one of the user's turns, or the whole conversation in some template, as data sets keep them."""
    asked = texts_of(messages, "user")
    if text.strip() in asked:
        return True
    return bool(asked) and all(_stands_in(text, turn) for turn in [*asked, *texts_of(messages, "assistant")])


def _stands_in(text: str, turn: str) -> bool:
    """And not just inside a longer word."""
    around = pairwise(text.split(turn))
    return any(not before[-1:].isalnum() and not after[:1].isalnum() for before, after in around)


def _is_sharegpt(turn: Message) -> bool:
    return "role" not in turn and isinstance(turn.get("from"), str)


def _from_sharegpt(turn: Message) -> Message:
    if "value" not in turn:
        raise SteerlineError(f"a turn from {turn['from']!r:.40} has no value; its keys are {list(turn)!r:.100}")
    speaker, extra = turn["from"].lower(), {key: value for key, value in turn.items() if key not in ("from", "value")}
    if speaker != "function_call":
        return extra | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn["value"]}
    calls = list_cell(turn["value"], "a function_call's value")
    calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return extra | {"role": "assistant", "content": None, "tool_calls": calls}


def _without_nulls(turn: Message) -> Message:
    """Parquet gives each message every key that any has, and a template asks `if 'tool_calls' in message`."""
    kept = {key: value for key, value in turn.items() if value is not None or (key == "content" and turn.get("role"))}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = [_without_nulls(part) if isinstance(part, dict) else part for part in parts]
    return kept
