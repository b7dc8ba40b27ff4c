"""One choice of a reply to /v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence

from steerline_data.generating import Token
from steerline_server.engines.tokens import Ids
from steerline_server.tokenization.reply_parser import Delta, ReplyParser, ToolCall
from steerline_server.transport.http.bodies import Chat
from steerline_server.transport.http.logprobs import Json, Logprobs, id_of


class ChatChoice:
    """A `ChoiceWriter`. Without a parser, all that the model writes is content."""

    def __init__(self, body: Chat, logprobs: Logprobs, prompt_ids: Ids, parser: ReplyParser | None) -> None:
        self._body = body
        self._logprobs = logprobs
        self._parser = parser
        self._finish_reason: str | None = None
        self._begun = False
        self._calls_taken = 0
        # What has been added, and not yet taken:
        self._tokens: list[Token] = []
        self._deltas: list[Delta] = []
        self._about_the_prompt: Json = {"prompt_token_ids": prompt_ids} if body.return_token_ids else {}

    def add_prompt(self, tokens: Sequence[Token]) -> None:
        self._about_the_prompt["prompt_logprobs"] = self._logprobs.of_prompt(tokens)

    def add_generated(self, token: Token) -> None:
        self._tokens.append(token)
        self._deltas.append(self._parser.add(token) if self._parser else Delta(content=token.text))
        self._finish_reason = token.finish_reason

    def take(self) -> Json:
        choice: Json = {"delta" if self._body.stream else "message": self._take_message(), "logprobs": None}
        called = self._finish_reason == "stop" and self._calls_taken
        choice["finish_reason"] = "tool_calls" if called else self._finish_reason
        if self._body.logprobs:
            choice["logprobs"] = self._logprobs.of_chat(self._tokens)
        if self._body.return_token_ids:
            choice["token_ids"] = [id_of(token) for token in self._tokens]
        self._tokens = []
        return choice

    def take_beside_choices(self) -> Json:
        """A chat has one prompt, so what is said of it stands beside the choices."""
        fields = self._about_the_prompt
        self._about_the_prompt = {}
        return fields

    def _take_message(self) -> Json:
        content = "".join(delta.content for delta in self._deltas)
        reasoning = "".join(delta.reasoning for delta in self._deltas)
        calls = [call for delta in self._deltas for call in delta.tool_calls]
        self._deltas = []

        message: Json = {} if self._begun else {"role": "assistant"}
        self._begun = True
        message["content"] = content
        if reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # vLLM's earlier name, which many clients still read
        if not self._body.parallel_tool_calls:
            calls = [] if self._calls_taken else calls[:1]
        if calls:
            message["tool_calls"] = [self._entry(call, index) for index, call in enumerate(calls, self._calls_taken)]
            self._calls_taken += len(calls)
        if calls and not content and not self._body.stream:
            message["content"] = None
        return message

    def _entry(self, call: ToolCall, index: int) -> Json:
        # Mistral's chat templates refuse any id but one of nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        entry: Json = {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        if self._body.stream:
            entry["index"] = index
        return entry
