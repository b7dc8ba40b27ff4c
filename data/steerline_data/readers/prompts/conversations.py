"""Conversations as data sets keep them, turned into OpenAI-style messages."""

from collections.abc import Mapping
from itertools import pairwise

from steerline_data.errors import SteerlineError
from steerline_data.prompt import SYSTEM_ROLES, Message
from steerline_data.readers.formats.cells import list_cell

Conversation = list[Message]  # `Prompt` checks each message's role and content
TextOrConversation = str | Conversation
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
}


def read_messages(cell: object, column: str, system: object = None) -> Conversation:
    """Returns a cell's conversation. `system` is the row's cell of that name, where ShareGPT keeps a system prompt."""
    listed = list_cell(cell, column)
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        raise SteerlineError(f"{column} must be a list of messages, not {cell!r:.60}")
    turns = [_without_nulls(turn) for turn in listed]
    messages = [_from_sharegpt(turn) if _is_sharegpt(turn) else turn for turn in turns]
    if system and isinstance(system, str) and any(map(_is_sharegpt, turns)) and not has_system(messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def as_conversation(question: TextOrConversation) -> Conversation:
    """Returns a text as the user's only turn, an empty text as no turn, and a conversation as it is."""
    if isinstance(question, list):
        return question
    return [{"role": "user", "content": question}] if question else []


def is_message(cell: object) -> bool:
    """Tells whether it is an object that names a speaker, as OpenAI or ShareGPT does."""
    return isinstance(cell, dict) and ("role" in cell or "from" in cell)


def has_system(messages: Conversation) -> bool:
    return any(message.get("role") in SYSTEM_ROLES for message in messages)


def texts_of(messages: Conversation, role: str) -> list[str]:
    """Returns what the role says, trimmed: a text for each message, or for each part of one."""
    texts = []
    for message in messages:
        if message.get("role") != role:
            continue
        content = message.get("content")
        parts = content if isinstance(content, list) else [content]
        for part in parts:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str) and text.strip():
                texts.append(text.strip())
    return texts


def is_copy(text: str, messages: Conversation) -> bool:
    """Tells whether a text is one of the user's turns, or the whole conversation in some template."""
    user_texts = texts_of(messages, "user")
    if not user_texts:
        return False
    if text.strip() in user_texts:
        return True
    return all(_stands_in(text, turn) for turn in [*user_texts, *texts_of(messages, "assistant")])


def _stands_in(text: str, turn: str) -> bool:
    """Tells whether the turn occurs in the text, and not just inside a longer word."""
    around_occurrences = pairwise(text.split(turn))
    return any(not before[-1:].isalnum() and not after[:1].isalnum() for before, after in around_occurrences)


def _is_sharegpt(turn: Message) -> bool:
    return "role" not in turn and isinstance(turn.get("from"), str)


def _from_sharegpt(turn: Message) -> Message:
    if "value" not in turn:
        raise SteerlineError(f"a turn from {turn['from']!r:.40} has no value; its keys are {list(turn)!r:.100}")
    speaker = str(turn["from"]).lower()
    extra = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if speaker != "function_call":
        return {**extra, "role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn["value"]}
    called = list_cell(turn["value"], "a function_call's value")
    functions = called if isinstance(called, list) else [called]
    tool_calls = [{"type": "function", "function": function} for function in functions]
    return {**extra, "role": "assistant", "content": None, "tool_calls": tool_calls}


def _without_nulls(turn: Mapping[str, object]) -> Message:
    """Drops the keys that are null, from a message or from a part of its content.

    Parquet gives each message every key that any has, and a template asks `if 'tool_calls' in message`.
    """
    kept: dict[str, object] = {}
    for key, value in turn.items():
        if key == "content" and isinstance(value, list):
            kept[key] = [_without_nulls(part) if isinstance(part, dict) else part for part in value]
        elif value is not None:
            kept[key] = value
        elif key == "content" and turn.get("role"):  # a message with tool calls has a null content of its own
            kept[key] = None
    return kept
