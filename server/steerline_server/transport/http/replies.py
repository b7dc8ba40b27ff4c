"""What a completion's and a chat's replies have in common, whole or as chunks."""

import time
import uuid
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

    def add_generated(self, token: Token) -> None: ...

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

    def __init__(self, kind: ReplyKind, model: str, writers: Sequence[ChoiceWriter], prompt_tokens: int) -> None:
        self._kind = kind
        self._writers = writers
        self._id = f"{kind.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._generated_tokens = 0

    def chunk(self, part: ChoicePart) -> ReplyJson:
        self._add(part)
        writer = self._writers[part.index]
        return self._json(self._kind.chunk_object, [writer.take(part.index)], writer.take_beside_choices())

    def usage_chunk(self) -> ReplyJson:
        chunk = self._json(self._kind.chunk_object, choices=[], prompt_fields={})
        chunk["usage"] = self._usage()
        return chunk

    def whole(self, parts: Sequence[ChoicePart]) -> ReplyJson:
        for part in parts:
            self._add(part)
        choices = [writer.take(index) for index, writer in enumerate(self._writers)]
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
        else:
            writer.add_generated(part.token)
            self._generated_tokens += 1

    def _usage(self) -> UsageJson:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
        }
