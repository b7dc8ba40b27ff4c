"""One choice of a reply to /v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence

from steerline_data.generating import Token
from steerline_server.engines.tokens import Ids
from steerline_server.tokenization.reply_parser import Delta, ReplyParser, ToolCall
from steerline_server.transport.http.bodies import ChatBody
from steerline_server.transport.http.logprobs import LogprobsWriter, id_of
from steerline_server.transport.http.reply_shapes import (
    ChatChoiceJson,
    ChatMessageJson,
    PromptFieldsJson,
    ToolCallJson,
    finish_reason_of,
)

# Mistral's chat templates refuse a tool call whose id is not nine letters and digits.
_CALL_ID_LENGTH = 9
_CALL_ID_CHARACTERS = string.ascii_letters + string.digits


class ChatChoice:
    """The `ChoiceWriter` of a chat. Without a parser, all that the model writes is content."""

    def __init__(self, body: ChatBody, logprobs: LogprobsWriter, prompt_ids: Ids, parser: ReplyParser | None) -> None:
        self._body = body
        self._logprobs = logprobs
        self._parser = parser
        self._finish_reason: str | None = None
        self._begun = False
        self._calls_taken = 0
        # What has been added, and not yet taken:
        self._tokens: list[Token] = []
        self._deltas: list[Delta] = []
        self._prompt_fields: PromptFieldsJson = {"prompt_token_ids": prompt_ids} if body.return_token_ids else {}

    def add_prompt(self, tokens: Sequence[Token]) -> None:
        self._prompt_fields["prompt_logprobs"] = self._logprobs.of_prompt(tokens)

    def add_generated(self, token: Token) -> None:
        if token.token_id is not None:
            self._tokens.append(token)
        delta = self._parser.add(token) if self._parser else Delta(content=token.text)
        self._deltas.append(delta)
        self._finish_reason = finish_reason_of(token)

    def take(self, index: int) -> ChatChoiceJson:
        choice: ChatChoiceJson = {"index": index, "logprobs": None, "finish_reason": self._finish_reason}
        if self._body.stream:
            choice["delta"] = self._take_message()
        else:
            choice["message"] = self._take_message()
        if self._finish_reason == "stop" and self._calls_taken:
            choice["finish_reason"] = "tool_calls"
        if self._body.logprobs:
            choice["logprobs"] = self._logprobs.of_chat(self._tokens)
        if self._body.return_token_ids:
            choice["token_ids"] = [id_of(token) for token in self._tokens]
        self._tokens = []
        return choice

    def take_beside_choices(self) -> PromptFieldsJson:
        """Returns what is said of the prompt, which stands beside the choices since a chat has only one."""
        fields = self._prompt_fields
        self._prompt_fields = {}
        return fields

    def _take_message(self) -> ChatMessageJson:
        content = "".join(delta.content for delta in self._deltas)
        reasoning = "".join(delta.reasoning for delta in self._deltas)
        calls = [call for delta in self._deltas for call in delta.tool_calls]
        self._deltas = []

        message: ChatMessageJson = {} if self._begun else {"role": "assistant"}
        self._begun = True
        message["content"] = content
        if reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if not self._body.parallel_tool_calls:
            calls = [] if self._calls_taken else calls[:1]
        if calls:
            message["tool_calls"] = [self._entry(call, index) for index, call in enumerate(calls, self._calls_taken)]
            self._calls_taken += len(calls)
        if calls and not content and not self._body.stream:
            message["content"] = None
        return message

    def _entry(self, call: ToolCall, index: int) -> ToolCallJson:
        id = "".join(secrets.choice(_CALL_ID_CHARACTERS) for _ in range(_CALL_ID_LENGTH))
        entry: ToolCallJson = {
            "id": id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        if self._body.stream:
            entry["index"] = index
        return entry
