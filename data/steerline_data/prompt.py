"""A prompt, with what may differ from one prompt to the next."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    InstanceOf,
    PlainValidator,
    Strict,
    TypeAdapter,
    model_validator,
)

from steerline_data.errors import SteerlineError, error_context
from steerline_data.field_types import ChoiceValues, Index, WholeNumber
from steerline_data.json_values import json_copy
from steerline_data.layers import INDEX_LIMIT
from steerline_data.positions import SPAN_NAME
from steerline_data.steer import SteerList
from steerline_data.tokenized import is_tokenizer_output, unpadded_rows
from steerline_data.validation import checked_as, list_of, listed, record, refusal, such_that, unwrapped

Message = Mapping[str, Any]  # as `apply_chat_template` takes it: a template may read any key
Span = str | tuple[int, int]  # its text, or where it starts and stops
Choice = str | int | Sequence[int]  # a text, or token ids, which a Prompt holds as a tuple
SYSTEM_ROLES = ("system", "developer")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")


def _checked_messages(messages: Sequence[Message]) -> tuple[Message, ...]:
    checked = []
    for index, message in enumerate(messages):
        with error_context(f"message {index}"):
            checked.append(_checked_message(message))
    return tuple(checked)


def _checked_message(given: Message) -> Message:
    """Returns a copy in JSON's types, with its keys in their order. A template may write them in that order."""
    if not isinstance(given.get("role"), str):
        raise SteerlineError(f"it needs a role, which is a string; its keys are {list(given)!r:.100}")
    content = unwrapped(given.get("content"))
    if isinstance(content, list | tuple):
        for part in content:
            _check_text_part(part)
    elif not isinstance(content, str | None):
        raise SteerlineError(f"its content must be a string or a list of text parts, not {content!r:.60}")
    for key in _MEDIA_KEYS:
        if unwrapped(given.get(key)):
            raise SteerlineError(f"it has {key!r}, and Steerline reads only text; leave that out")
    message = json_copy(given)
    if content is None and not message.get("tool_calls"):
        raise SteerlineError(f"it needs a content, or tool_calls; its keys are {list(given)!r:.100}")
    return message


def _check_text_part(part: object) -> None:
    match part:
        case {"type": str(kind)} if kind != "text":
            raise SteerlineError(f"it has a part of type {kind!r:.40}, and Steerline reads only text; leave it out")
        case {"type": kind, "text": str()} if kind is not None:
            return
    raise SteerlineError(f'a part of its content must be {{"type": "text", "text": "..."}}, not {part!r:.60}')


def _are_in_range(token_ids: Sequence[int]) -> bool:
    return not token_ids or (min(token_ids) >= 0 and max(token_ids) < INDEX_LIMIT)


def _token_ids(name: str) -> GetPydanticSchema:
    """Checks a list of token ids, which its messages call `name`."""
    whole = list_of(WholeNumber, "whole numbers", name)
    out_of_range = refusal(f"{name} must be from 0 up to the size of the vocabulary")
    return checked_as(Annotated[object, whole, such_that(_are_in_range), out_of_range])


_CHOICE_IDS = TypeAdapter[tuple[int, ...]](
    Annotated[tuple[int, ...], _token_ids("a choice's token ids")], config=ConfigDict(strict=True)
)


def _checked_choices(given: object) -> tuple[Choice, ...]:
    """Returns a text for every choice, or else a tuple of token ids for every choice."""
    choices = [unwrapped(choice) for choice in listed(given, object, "choices", "strings or token ids")]
    texts = [choice for choice in choices if isinstance(choice, str)]
    if len(texts) == len(choices):
        return tuple(texts)
    if texts:
        raise SteerlineError(f"choices must be all strings or all token ids, not {given!r:.60}")
    id_lists = [[choice] if isinstance(choice, Integral) else choice for choice in choices]
    return tuple(_CHOICE_IDS.validate_python(ids) for ids in id_lists)


def _checked_source(given: object) -> "Prompt | None":
    if given is None or isinstance(given, Prompt):
        return given
    raise SteerlineError(f"source must be a Prompt, not {given!r:.60}")


_Text = Annotated[str, refusal("text and prefill must be strings")]
_Messages = Annotated[
    Sequence[Message],
    list_of(InstanceOf[Mapping[str, object]], "objects with a role and a content"),
    AfterValidator(_checked_messages),
]
_SpanName = Annotated[
    str,
    such_that(lambda name: re.fullmatch(SPAN_NAME, name)),
    refusal("{given!r:.80} cannot name a span; use letters, digits and _"),
]
_SpanText = Annotated[str, such_that(str.strip)]
_SpanOffsets = Annotated[
    list[Index] | tuple[Index, ...],
    such_that(lambda offsets: len(offsets) == 2 and offsets[0] < offsets[1]),
    AfterValidator(tuple),
]
_Span = Annotated[_SpanText | _SpanOffsets, BeforeValidator(unwrapped)]
_Spans = Annotated[
    Mapping[str, Span],
    checked_as(Annotated[dict[_SpanName, _Span], Strict(False)]),  # not strict: any mapping will do
    refusal(
        "spans must map names to texts or offsets, not {given!r:.60}",
        of_member="span {key!r} must be some of the prompt's text, or its start and stop; not {given!r:.60}",
    ),
]


class SpanPlace(NamedTuple):
    text_index: int  # into the prompt's `texts`
    extent: range  # of characters in that text, or of tokens in a prompt of token ids


@record(slots=True)
class Prompt:
    """Text, token ids or chat messages. Its `choices` and `values` replace the call's; its `steers` follow them.

    The choices are all texts, or all token ids: for each choice one id, or a list of them.
    A span's offsets count the characters of the text or of the last message from the user, or else the token ids.
    Its reply is its span called `reply`, or else its prefill, or else the content of a final turn of the assistant's.
    """

    text: _Text | None = None
    _: KW_ONLY
    token_ids: Annotated[Sequence[int], _token_ids("token_ids")] = ()
    messages: _Messages = ()
    prefill: _Text = ""
    id: Annotated[str, PlainValidator(str)] | None = None
    choices: Annotated[Sequence[Choice], PlainValidator(_checked_choices)] = ()
    values: ChoiceValues = ()
    steers: SteerList = ()
    spans: _Spans = field(default_factory=dict, hash=False)
    source: Annotated["Prompt | None", PlainValidator(_checked_source)] = None  # what `patch` takes states from

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        forms = [form for form in (self.text, self.token_ids, self.messages) if form]
        if len(forms) != 1:
            problem = "the prompt has several forms" if forms else "the prompt is empty"
            raise SteerlineError(f"{problem}; give one of text, token_ids and messages")
        if self.prefill and not self.messages:
            raise SteerlineError("a prefill starts the assistant's answer, so it needs messages (or --chat)")
        if "prefill" in self.spans and not self.token_ids:
            raise SteerlineError("'prefill' cannot name a span, except in token ids: it is a chat's own prefill")
        for name in self.spans:
            self.locate(name)
        return self

    def source_as_run(self) -> "Prompt":
        """Returns the source as a patch runs it: with this prompt's id, choices and steers."""
        assert self.source is not None
        if self.source.steers or self.source.source:
            raise SteerlineError("a source cannot have steers or a source of its own; its prompt's steers act on both")
        return replace(self.source, id=self.id, choices=self.choices, values=self.values, steers=self.steers)

    def with_system(self, system: str | None) -> "Prompt":
        """Returns the chat with this system prompt in place of its own, or else first. None changes nothing."""
        if system is None:
            return self
        if not self.messages:
            raise SteerlineError("it is no chat, so it cannot take a system prompt; give messages (or --chat)")
        spans = dict(self.spans)
        for name in spans:  # as offsets, a span of the question stays in one place, whatever the system prompt says
            place = self.locate(name)
            if place.text_index == self._last_question():
                spans[name] = (place.extent.start, place.extent.stop)
        messages = list(self.messages)
        own = [index for index, message in enumerate(messages) if message["role"] in SYSTEM_ROLES]
        if own:
            messages[own[0]] = {"role": messages[own[0]]["role"], "content": system}
        else:
            messages.insert(0, {"role": "system", "content": system})
        return replace(self, messages=messages, spans=spans)

    def locate(self, name: str) -> SpanPlace:
        """Returns which of `texts` a span is in, and where there."""
        span = self.spans[name]
        if isinstance(span, str):
            return self._locate_text(name, span)
        start, stop = span
        text_index = self._last_question()
        length = len(self.token_ids or self.texts[text_index])
        if stop > length:
            raise SteerlineError(f"span {name!r} ends at {stop}, past the prompt's length of {length}")
        return SpanPlace(text_index, range(start, stop))

    def _locate_text(self, name: str, span: str) -> SpanPlace:
        if self.token_ids:
            raise SteerlineError(f"span {name!r} is text and the prompt is token ids; give its start and stop")
        places = [
            SpanPlace(text_index, range(start, start + len(span)))
            for text_index, text in enumerate(self.texts)
            for start in _first_two_starts(span, text)
        ]
        if len(places) != 1:
            problem = "more than once; give more of the text, or its offsets" if places else "nowhere"
            raise SteerlineError(f"span {name!r}: the prompt has {span!r:.60} {problem}")
        return places[0]

    def _last_question(self) -> int:
        """Returns the index in `texts` of the user's last message, or else of the last message or the only text."""
        from_the_user = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        if from_the_user:
            return from_the_user[-1]
        return max(len(self.messages) - 1, 0)

    @property
    def question(self) -> str | None:
        """Returns the text, or the user's last message. Token ids have none, nor has a chat without a user."""
        asked = [message_text(message) for message in self.messages if message["role"] == "user"]
        return asked[-1] if asked else self.text

    @property
    def ends_with_closed_turn(self) -> bool:
        """Tells whether it is a chat whose last turn is the assistant's, with no prefill after it."""
        return bool(self.messages) and self.messages[-1]["role"] == "assistant" and not self.prefill

    @property
    def choice_texts(self) -> list[str]:
        """Lists the choices, if they are texts."""
        return [choice for choice in self.choices if isinstance(choice, str)]

    @property
    def choice_ids(self) -> list[tuple[int, ...]]:
        """Lists the choices, if they are token ids."""
        return [choice for choice in self.choices if isinstance(choice, tuple)]

    @property
    def texts(self) -> list[str]:
        """Lists the text alone, or each message's text and then the prefill."""
        if self.messages:
            return [*map(message_text, self.messages), self.prefill]
        return [self.text or ""]

    def content(self) -> str:
        """Returns a string that is the same for two prompts that the model cannot tell apart."""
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
    members = listed(given, object, "a prompt that is not text", "token ids or messages")
    if members and isinstance(members[0], Prompt):
        raise SteerlineError("it is a pair of prompts; to score a file's pairs, use sl.read_prompts(path, pairs=True)")
    if members and isinstance(members[0], Mapping):
        return Prompt(messages=members)
    return Prompt(token_ids=members)


def message_text(message: Message) -> str:
    """Returns a message's content as one string."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def is_plain(message: Message) -> bool:
    """Tells whether a message is a role and a string, and nothing else."""
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def _first_two_starts(part: str, text: str) -> list[int]:
    """Returns where `part` first occurs in the text, and where it next does, which may overlap the first."""
    first = text.find(part)
    second = text.find(part, first + 1)
    return [start for start in (first, second) if start >= 0]


_VALUES = TypeAdapter[Sequence[float]](ChoiceValues)


def check_values(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(_VALUES.validate_python(values))
