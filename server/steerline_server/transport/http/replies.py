"""What a completion's and a chat's replies have in common, whole or as chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from steerline_data.generating import Token
from steerline_server.transport.http.choices import ChoicePart, PromptPart
from steerline_server.transport.http.reply_shapes import (
    ChoiceJson,
    PromptFieldsJson,
    ReplyJson,
    UsageJson,
    add_prompt_fields,
)


class ChoiceWriter(Protocol):
    """Gathers the parts of one choice, and writes them in its route's shape."""

    def add_prompt(self, tokens: Sequence[Token]) -> None: ...

    def add_generated(self, token: Token) -> None:
        """Takes the next token. One that a monitor withheld has no id, and its text is that of earlier tokens."""

    def take(self, index: int) -> ChoiceJson:
        """Returns the choice with what has been added since the last call."""

    def take_beside_choices(self) -> PromptFieldsJson:
        """Returns the fields that stand beside `choices`, unless it has returned them already."""


@dataclass(frozen=True)
class ReplyKind:
    id_prefix: str
    whole_object: str
    chunk_object: str


COMPLETION = ReplyKind("cmpl", "text_completion", "text_completion")
CHAT = ReplyKind("chatcmpl", "chat.completion", "chat.completion.chunk")


class Reply:
    """Makes the JSON of one reply from its choices' parts: either a `chunk` of each, or the `whole` of all."""

    def __init__(
        self, kind: ReplyKind, model: str, writers: Sequence[ChoiceWriter], prompt_tokens: int, monitored: bool
    ) -> None:
        self._kind = kind
        self._writers = writers
        self._id = f"{kind.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._generated_tokens = 0  # less those that monitors withheld
        self._monitored = monitored
        self._watched: dict[int, list[Token]] = defaultdict(list)  # by choice: those whose readings are not yet taken

    def chunk(self, part: ChoicePart) -> ReplyJson:
        self._add(part)
        choice = self._take(part.index)
        return self._json(self._kind.chunk_object, [choice], self._writers[part.index].take_beside_choices())

    def usage_chunk(self) -> ReplyJson:
        chunk = self._json(self._kind.chunk_object, choices=[], prompt_fields={})
        chunk["usage"] = self._usage()
        return chunk

    def whole(self, parts: Sequence[ChoicePart]) -> ReplyJson:
        for part in parts:
            self._add(part)
        choices = [self._take(index) for index in range(len(self._writers))]
        reply = self._json(self._kind.whole_object, choices, self._writers[0].take_beside_choices())
        reply["usage"] = self._usage()
        return reply

    def _json(self, object_name: str, choices: list[ChoiceJson], prompt_fields: PromptFieldsJson) -> ReplyJson:
        reply: ReplyJson = {
            "id": self._id,
            "created": self._created,
            "model": self._model,
            "object": object_name,
            "choices": choices,
        }
        add_prompt_fields(reply, prompt_fields)
        return reply

    def _add(self, part: ChoicePart) -> None:
        writer = self._writers[part.index]
        if isinstance(part, PromptPart):
            writer.add_prompt(part.tokens)
            return
        writer.add_generated(part.token)
        if part.token.token_id is not None:
            self._generated_tokens += 1
        if self._monitored:
            self._watched[part.index].append(part.token)

    def _take(self, index: int) -> ChoiceJson:
        """Returns a choice with what has been added to it since the last call."""
        choice = self._writers[index].take(index)
        if self._monitored:
            tokens = self._watched.pop(index, [])
            choice["readings"] = [token.readings for token in tokens]
            choice["monitor"] = tokens[-1].monitor if tokens else None
        return choice

    def _usage(self) -> UsageJson:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
        }
