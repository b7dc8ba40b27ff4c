"""What a completion's and a chat's replies have in common, whole or as chunks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from steerline_data.generating import Token
from steerline_server.transport.http.choices import Part, PromptPart
from steerline_server.transport.http.logprobs import Json


class ChoiceWriter(Protocol):
    """Gathers the parts of one choice, and writes them in its route's shape."""

    def add_prompt(self, tokens: Sequence[Token]) -> None: ...

    def add_generated(self, token: Token) -> None: ...

    def take(self) -> Json:
        """Returns the choice with what has been added since the last call."""

    def take_beside_choices(self) -> Json:
        """Returns the fields that stand beside `choices`, unless it has returned them already."""


@dataclass(frozen=True)
class ReplyKind:
    id_prefix: str
    whole_object: str
    chunk_object: str


COMPLETION = ReplyKind("cmpl", "text_completion", "text_completion")
CHAT = ReplyKind("chatcmpl", "chat.completion", "chat.completion.chunk")


class Reply:
    def __init__(self, kind: ReplyKind, model: str, writers: Sequence[ChoiceWriter], prompt_tokens: int) -> None:
        self._kind = kind
        self._writers = writers
        self._head: Json = {"id": f"{kind.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._generated_tokens = 0

    def chunk(self, part: Part) -> Json:
        self._add(part)
        writer = self._writers[part.index]
        choices = [{"index": part.index} | writer.take()]
        return self._head | {"object": self._kind.chunk_object, "choices": choices} | writer.take_beside_choices()

    def usage_chunk(self) -> Json:
        return self._head | {"object": self._kind.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self, parts: Sequence[Part]) -> Json:
        for part in parts:
            self._add(part)
        choices = [{"index": index} | writer.take() for index, writer in enumerate(self._writers)]
        reply = self._head | {"object": self._kind.whole_object, "choices": choices, "usage": self._usage()}
        return reply | self._writers[0].take_beside_choices()

    def _add(self, part: Part) -> None:
        writer = self._writers[part.index]
        if isinstance(part, PromptPart):
            writer.add_prompt(part.tokens)
        else:
            writer.add_generated(part.token)
            self._generated_tokens += 1

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
        }
