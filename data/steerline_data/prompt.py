"""A prompt, with what may differ from one prompt to the next."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Real
from types import UnionType
from typing import Any

from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import SPAN_NAME
from steerline_data.steer import Steer
from steerline_data.tokenized import is_tokenizer_output, unpadded_rows

Message = Mapping[str, Any]  # as `apply_chat_template` takes it
Span = str | tuple[int, int]  # its text, or where it starts and stops
Choice = str | int | Sequence[int]  # a text, or token ids, which a Prompt holds as a tuple
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_MOST_NESTED = 64


@dataclass(frozen=True, slots=True)
class Prompt:
    """Text, token ids or chat messages. Its `choices` and `values` replace the call's; its `steers` follow them.

    The choices are all texts, or all token ids: for each choice one id, or a list of them.
    A span's offsets count the characters of the text or of the last message from the user, or else the token ids.
    """

    text: str | None = None
    _: KW_ONLY
    token_ids: Sequence[int] = ()
    messages: Sequence[Message] = ()
    prefill: str = ""
    id: str | None = None
    choices: Sequence[Choice] = ()
    values: Sequence[float] = ()
    steers: Sequence[Steer] = ()
    spans: Mapping[str, Span] = field(default_factory=dict, hash=False)
    source: "Prompt | None" = None  # what `patch` takes states from

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None) or not isinstance(self.prefill, str):
            raise SteerlineError("text and prefill must be strings")
        token_ids = _check_token_ids(self.token_ids, "token_ids")
        messages = []
        for index, message in enumerate(
            listed(self.messages, Mapping, "messages", "objects with a role and a content")
        ):
            with error_context(f"message {index}"):
                messages.append(_check_message(message))
        forms = bool(self.text) + bool(token_ids) + bool(messages)
        if forms != 1:
            problem = "the prompt is empty" if not forms else "the prompt has several forms"
            raise SteerlineError(f"{problem}; give one of text, token_ids and messages")
        if self.prefill and not messages:
            raise SteerlineError("a prefill starts the assistant's answer, so it needs messages (or --chat)")
        object.__setattr__(self, "token_ids", token_ids)
        object.__setattr__(self, "messages", tuple(messages))
        object.__setattr__(self, "id", None if self.id is None else str(self.id))
        object.__setattr__(self, "choices", _own_choices(self.choices))
        object.__setattr__(self, "values", check_values(self.values))
        object.__setattr__(self, "steers", check_steers(self.steers))
        if self.spans != {}:
            if not isinstance(self.spans, Mapping):
                raise SteerlineError(f"spans must map names to texts or offsets, not {self.spans!r:.60}")
            object.__setattr__(self, "spans", {name: _as_span(name, span) for name, span in self.spans.items()})
            for name in self.spans:
                self.locate(name)

    def source_as_run(self) -> "Prompt":
        """Its source is scored on its own choices, and under its own steers."""
        assert self.source is not None
        if self.source.steers or self.source.source:
            raise SteerlineError("a source cannot have steers or a source of its own; its prompt's steers act on both")
        return replace(self.source, id=self.id, choices=self.choices, values=self.values, steers=self.steers)

    def locate(self, name: str) -> tuple[int, range]:
        """A span's place: which of `texts` it is in, and where there."""
        span, texts = self.spans[name], self.texts
        if isinstance(span, tuple):
            asked = [at for at, message in enumerate(self.messages) if message["role"] == "user"]
            index = asked[-1] if asked else max(len(self.messages) - 1, 0)
            if span[1] > (length := len(self.token_ids or texts[index])):
                raise SteerlineError(f"span {name!r} ends at {span[1]}, past the prompt's length of {length}")
            return index, range(*span)
        if self.token_ids:
            raise SteerlineError(f"span {name!r} is text and the prompt is token ids; give its start and stop")
        found = [(index, at) for index, text in enumerate(texts) for at in _occurrences(span, text)]
        if len(found) != 1:
            problem = "more than once; give more of the text, or its offsets" if found else "nowhere"
            raise SteerlineError(f"span {name!r}: the prompt has {span!r:.60} {problem}")
        [(index, at)] = found
        return index, range(at, at + len(span))

    @property
    def choice_texts(self) -> list[str]:
        """Its choices, if they are texts."""
        return [choice for choice in self.choices if isinstance(choice, str)]

    @property
    def choice_ids(self) -> list[tuple[int, ...]]:
        """Its choices, if they are token ids."""
        return [choice for choice in self.choices if isinstance(choice, tuple)]

    @property
    def texts(self) -> list[str]:
        """The text; or each message's, and then the prefill."""
        return [*map(message_text, self.messages), self.prefill] if self.messages else [self.text or ""]

    def content(self) -> str:
        """The same for two prompts that the model cannot tell apart."""
        # A template writes a tool call's arguments in their own order, so only a message's own keys are sorted.
        messages = [dict(sorted(message.items())) for message in self.messages]
        return json.dumps([self.text, self.token_ids, messages, self.prefill])


@dataclass(frozen=True, slots=True)
class EmptyRow:
    """Stands in a list of prompts for a row that is left out, so that the others keep their row numbers."""

    id: str


PromptLike = Prompt | str | Sequence[int] | Sequence[Message] | Mapping[str, object]


def as_prompt(given: PromptLike) -> Prompt:
    """A string is text, a list is messages or token ids by what it holds, and a mapping is a tokenizer's output."""
    if isinstance(given, Prompt):
        return given
    if isinstance(given, str):
        return Prompt(given)
    if is_tokenizer_output(given):
        rows = unpadded_rows(given)
        if len(rows) != 1:
            raise SteerlineError(f"it is a tokenizer's output for {len(rows)} texts; pass it in place of the list")
        return Prompt(token_ids=rows[0])
    parts = listed(given, object, "a prompt that is not text", "token ids or messages")
    if parts and isinstance(parts[0], Prompt):
        raise SteerlineError("it is a pair of prompts; to score a file's pairs, use sl.read_prompts(path, pairs=True)")
    return Prompt(messages=parts) if parts and isinstance(parts[0], Mapping) else Prompt(token_ids=parts)


def message_text(message: Message) -> str:
    """A message's content as one string."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def is_plain(message: Message) -> bool:
    """Whether it is a role and a string, and nothing else."""
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def json_copy(value: Any, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, which is what a chat template is given."""
    if depth > _MOST_NESTED:
        raise SteerlineError(f"it is nested more than {_MOST_NESTED} deep")
    value = _unwrapped(value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: json_copy(member, depth + 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [json_copy(member, depth + 1) for member in value]
    if isinstance(value, str | int | float | None):
        return value
    raise SteerlineError(f"{value!r:.60} is not JSON; use strings, numbers, lists, and objects whose keys are strings")


def _as_span(name: object, given: Any) -> Span:
    if not isinstance(name, str) or not re.fullmatch(SPAN_NAME, name) or name == "prefill":
        raise SteerlineError(f"{name!r:.80} cannot name a span; use letters, digits and _, and not 'prefill'")
    span = _unwrapped(given)
    if isinstance(span, str) and span.strip():
        return span
    if isinstance(span, list | tuple) and [type(end) for end in span] == [int, int] and 0 <= span[0] < span[1] < 2**31:
        return span[0], span[1]
    raise SteerlineError(f"span {name!r} must be some of the prompt's text, or its start and stop; not {given!r:.60}")


def _occurrences(part: str, text: str) -> list[int]:
    """The first two, which may overlap."""
    first = text.find(part)
    return [at for at in (first, text.find(part, first + 1)) if at >= 0]


def _check_message(given: Message) -> Message:
    if not isinstance(given.get("role"), str):
        raise SteerlineError(f"it needs a role, which is a string; its keys are {list(given)!r:.100}")
    content = _unwrapped(given.get("content"))
    if not isinstance(content, str | list | tuple | None):
        raise SteerlineError(f"its content must be a string or a list of text parts, not {content!r:.60}")
    for part in () if isinstance(content, str | None) else content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(kind, str) and kind != "text":
            raise SteerlineError(f"it has a part of type {kind!r:.40}, and Steerline reads only text; leave it out")
        if kind is None or not isinstance(part.get("text"), str):
            raise SteerlineError(f'a part of its content must be {{"type": "text", "text": "..."}}, not {part!r:.60}')
    if media := [key for key in _MEDIA_KEYS if _unwrapped(given.get(key))]:
        raise SteerlineError(f"it has {media[0]!r}, and Steerline reads only text; leave that out")
    message: Message = json_copy(given)
    if content is None and not message.get("tool_calls"):
        raise SteerlineError(f"it needs a content, or tool_calls; its keys are {list(given)!r:.100}")
    return message


def _check_token_ids(given: object, name: str) -> tuple[int, ...]:
    ids = listed(given, Integral, name, "whole numbers")
    if not all(0 <= token < 2**31 and type(token) is not bool for token in ids):
        raise SteerlineError(f"{name} must be from 0 up to the size of the vocabulary")
    return tuple(map(int, ids))


def _own_choices(given: object) -> tuple[Choice, ...]:
    choices = [_unwrapped(choice) for choice in listed(given, object, "choices", "strings or token ids")]
    texts = [choice for choice in choices if isinstance(choice, str)]
    if len(texts) == len(choices):
        return tuple(texts)
    if texts:
        raise SteerlineError(f"choices must be all strings or all token ids, not {given!r:.60}")
    as_lists = ([choice] if isinstance(choice, Integral) else choice for choice in choices)
    return tuple(_check_token_ids(ids, "a choice's token ids") for ids in as_lists)


def check_choices(choices: Iterable[str]) -> tuple[str, ...]:
    return listed(choices, str, "choices", "strings")


def check_steers(steers: Iterable[Steer]) -> tuple[Steer, ...]:
    return listed(steers, Steer, "steers", "Steer objects")


def check_values(values: Iterable[float]) -> tuple[float, ...]:
    numbers = tuple(map(float, listed(values, Real, "values", "numbers")))
    if not all(map(math.isfinite, numbers)):
        raise SteerlineError(f"values must be finite, not {list(numbers)}")
    return numbers


def listed(given: object, kind: type | UnionType, name: str, described: str) -> tuple[Any, ...]:
    """The members of a list of `kind`. A lone string, a mapping, a set or a data frame would iterate misleadingly."""
    misleading = isinstance(given, str | bytes | Mapping | set | frozenset) or hasattr(given, "columns")
    if not misleading and isinstance(unwrapped := _unwrapped(given), Iterable) and not isinstance(unwrapped, str):
        members = tuple(unwrapped)
        if all(isinstance(member, kind) for member in members):
            return members
    raise SteerlineError(f"{name} must be a list of {described}, not {given!r:.60}")


def _unwrapped(given: Any) -> Any:
    """An array or a tensor as Python's own lists and numbers."""
    return given.tolist() if hasattr(given, "tolist") else given
