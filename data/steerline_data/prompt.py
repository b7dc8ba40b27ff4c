"""A prompt, with what may differ from one prompt to the next."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.steer import Steer


@dataclass(frozen=True, slots=True)
class Prompt:
    """Text, token ids or chat messages. Its `choices` and `values` replace the call's; its `steers` follow them."""

    text: str | None = None
    _: KW_ONLY
    token_ids: Sequence[int] = ()
    messages: Sequence[Mapping[str, str]] = ()
    prefill: str = ""
    id: str | None = None
    choices: Sequence[str] = ()
    values: Sequence[float] = ()
    steers: Sequence[Steer] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None) or not isinstance(self.prefill, str):
            raise SteerlineError("text and prefill must be strings")
        token_ids = listed(self.token_ids, Integral, "token_ids", "whole numbers")
        if not all(0 <= token < 2**31 for token in token_ids):
            raise SteerlineError("token_ids must be from 0 up to the size of the vocabulary")
        messages = listed(self.messages, Mapping, "messages", "objects with a role and a content")
        for message in messages:
            if message.keys() != {"role", "content"} or not all(isinstance(v, str) for v in message.values()):
                raise SteerlineError("each message has a role and a content, both strings, and nothing else")
        forms = bool(self.text) + bool(token_ids) + bool(messages)
        if forms != 1:
            problem = "the prompt is empty" if not forms else "the prompt has several forms"
            raise SteerlineError(f"{problem}; give one of text, token_ids and messages")
        if self.prefill and not messages:
            raise SteerlineError("a prefill starts the assistant's answer, so it needs messages (or --chat)")
        object.__setattr__(self, "token_ids", tuple(map(int, token_ids)))
        object.__setattr__(self, "messages", tuple(map(dict, messages)))
        object.__setattr__(self, "id", None if self.id is None else str(self.id))
        object.__setattr__(self, "choices", check_choices(self.choices))
        object.__setattr__(self, "values", check_values(self.values))
        object.__setattr__(self, "steers", check_steers(self.steers))

    def content(self) -> str:
        """The same for two prompts that the model cannot tell apart."""
        return json.dumps([self.text, self.token_ids, self.messages, self.prefill], sort_keys=True)


PromptLike = Prompt | str | Sequence[int] | Sequence[Mapping[str, str]]


def as_prompt(given: PromptLike) -> Prompt:
    """A string is text; a list is messages or token ids, by what it holds."""
    if isinstance(given, Prompt):
        return given
    if isinstance(given, str):
        return Prompt(given)
    parts = listed(given, object, "a prompt that is not text", "token ids or messages")
    return Prompt(messages=parts) if parts and isinstance(parts[0], Mapping) else Prompt(token_ids=parts)


def check_choices(choices: Iterable[str]) -> tuple[str, ...]:
    return listed(choices, str, "choices", "strings")


def check_steers(steers: Iterable[Steer]) -> tuple[Steer, ...]:
    return listed(steers, Steer, "steers", "Steer objects")


def check_values(values: Iterable[float]) -> tuple[float, ...]:
    numbers = tuple(map(float, listed(values, Real, "values", "numbers")))
    if not all(map(math.isfinite, numbers)):
        raise SteerlineError(f"values must be finite, not {list(numbers)}")
    return numbers


def listed(given: object, kind: type, name: str, described: str) -> tuple[Any, ...]:
    """The members of a list of `kind`. A lone string, a mapping, a set or a data frame would iterate misleadingly."""
    misleading = isinstance(given, str | bytes | Mapping | set | frozenset) or hasattr(given, "columns")
    if isinstance(given, Iterable) and not misleading:
        members = tuple(given)
        if all(isinstance(member, kind) for member in members):
            return members
    raise SteerlineError(f"{name} must be a list of {described}, not {given!r:.60}")
