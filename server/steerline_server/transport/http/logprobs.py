"""Logprobs in the three shapes that replies have: a completion's, a chat's, and vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from itertools import islice

from steerline_data.generating import Token
from steerline_server.tokenization.text_offsets import PlacedToken
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.http.bodies import GeneratingBody
from steerline_server.transport.http.reply_shapes import (
    ChatLogprobsJson,
    ChatTokenJson,
    CompletionLogprobsJson,
    PromptLogprobJson,
    PromptLogprobsJson,
)


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, body: GeneratingBody) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._name = _as_id if body.return_tokens_as_token_ids else tokenizer.text

    def bytes_in_text(self, token: int) -> bytes:
        """Returns the bytes that a generated token adds to the text. A special one, or one that ends it, adds none."""
        if token in self._tokenizer.stop_tokens and not self._body.ignore_eos:
            return b""
        return self._tokenizer.spelling.bytes_in_text(token)

    def of_completion(self, placed_tokens: Sequence[PlacedToken]) -> CompletionLogprobsJson:
        tokens = [placed.token for placed in placed_tokens]
        return {
            "tokens": [self._name(id_of(token)) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top_by_name(token) for token in tokens],
            "text_offset": [placed.offset for placed in placed_tokens],
        }

    def of_chat(self, tokens: Sequence[Token]) -> ChatLogprobsJson:
        content = []
        for token in tokens:
            entry = self._chat_entry(id_of(token), token.logprob)
            entry["top_logprobs"] = [self._chat_entry(id, logprob) for id, logprob in token.top_logprobs.items()]
            content.append(entry)
        return {"content": content}

    def of_prompt(self, tokens: Sequence[Token]) -> PromptLogprobsJson:
        """Returns, for each position but the first, the prompt's own token and then the likeliest, by their ids."""
        positions: PromptLogprobsJson = [None]
        for token in tokens[1:]:
            ranks = {id: rank for rank, id in enumerate(token.top_logprobs, 1)}
            likeliest = islice(token.top_logprobs.items(), self._body.prompt_logprobs)
            # Clients take the first entry for the prompt's own token.
            listed = {id_of(token): token.logprob} | dict(likeliest)
            by_id: dict[str, PromptLogprobJson] = {}
            for id, logprob in listed.items():
                by_id[str(id)] = {"logprob": logprob, "rank": ranks.get(id), "decoded_token": self._tokenizer.text(id)}
            positions.append(by_id)
        return positions

    def _top_by_name(self, token: Token) -> dict[str, float] | None:
        """Returns the likeliest tokens and the token itself. Of two that are spelt alike, one is named by its id.

        The token itself always keeps its name, so that looking it up gives its own logprob.
        """
        if token.logprob is None:
            return None
        own_id = id_of(token)
        own_name = self._name(own_id)
        listed = dict(islice(token.top_logprobs.items(), self._body.top_count))
        listed[own_id] = token.logprob
        by_name: dict[str, float] = {}
        for id, logprob in listed.items():
            name = self._name(id)
            if id != own_id and (name == own_name or name in by_name):
                name = _as_id(id)
            by_name[name] = logprob
        return by_name

    def _chat_entry(self, id: int, logprob: float | None) -> ChatTokenJson:
        return {"token": self._name(id), "logprob": logprob, "bytes": list(self.bytes_in_text(id))}


def id_of(token: Token) -> int:
    assert token.token_id is not None  # a choice leaves out the token that a monitor withheld
    return token.token_id


def _as_id(token: int) -> str:
    return f"token_id:{token}"
