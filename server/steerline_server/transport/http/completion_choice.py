"""One choice of a reply to /v1/completions."""

from collections.abc import Sequence

from steerline_data.generating import Token
from steerline_server.engines.tokens import Ids
from steerline_server.tokenization.text_offsets import PlacedToken, PromptText, TokenPlacer
from steerline_server.transport.http.bodies import CompletionBody
from steerline_server.transport.http.logprobs import LogprobsWriter, id_of
from steerline_server.transport.http.reply_shapes import (
    CompletionChoiceJson,
    PromptFieldsJson,
    add_prompt_fields,
    finish_reason_of,
)


class CompletionChoice:
    """The `ChoiceWriter` of a completion.

    A token's id and logprob wait until the text has reached it, so that its offset is known.
    """

    def __init__(
        self, body: CompletionBody, logprobs: LogprobsWriter, prompt_ids: Ids, echo: PromptText | None
    ) -> None:
        self._body = body
        self._logprobs = logprobs
        self._echo = echo
        self._echo_length = len(echo.text) if echo else 0
        self._placer = TokenPlacer(logprobs.bytes_in_text)
        self._finish_reason: str | None = None
        # What has been added, and not yet taken:
        self._texts: list[str] = []
        self._placed: list[PlacedToken] = []
        self._generated_ids: list[int] = []
        self._prompt_fields: PromptFieldsJson = {"prompt_token_ids": prompt_ids} if body.return_token_ids else {}

    def add_prompt(self, tokens: Sequence[Token]) -> None:
        if self._body.prompt_logprobs is not None:
            self._prompt_fields["prompt_logprobs"] = self._logprobs.of_prompt(tokens)
        if self._echo:
            self._texts.append(self._echo.text)
            self._placed += [
                PlacedToken(token, offset) for token, offset in zip(tokens, self._echo.offsets, strict=True)
            ]
        if self._body.token_limit == 0:
            self._finish_reason = "length"

    def add_generated(self, token: Token) -> None:
        self._texts.append(token.text)
        self._finish_reason = finish_reason_of(token)
        if self._body.logprobs is None:
            if token.token_id is not None:
                self._generated_ids.append(token.token_id)
            return
        for placed in self._placer.add(token):
            self._generated_ids.append(id_of(placed.token))
            self._placed.append(PlacedToken(placed.token, self._echo_length + placed.offset))

    def take(self, index: int) -> CompletionChoiceJson:
        choice: CompletionChoiceJson = {
            "index": index,
            "text": "".join(self._texts),
            "finish_reason": self._finish_reason,
            "logprobs": None,
        }
        add_prompt_fields(choice, self._prompt_fields)
        if self._body.logprobs is not None:
            choice["logprobs"] = self._logprobs.of_completion(self._placed)
        if self._body.return_token_ids:
            choice["token_ids"] = self._generated_ids
        self._texts = []
        self._placed = []
        self._generated_ids = []
        self._prompt_fields = {}
        return choice

    def take_beside_choices(self) -> PromptFieldsJson:
        return {}
