"""A judge behind an OpenAI-style server, which is asked for a number from 0 to 100."""

import asyncio
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
import warnings
from collections.abc import Sequence
from contextlib import aclosing
from http import HTTPStatus
from http.client import HTTPException

from steerline.judging.asking import Reply, Scores, inquiry
from steerline.runner.generations import in_order
from steerline_data.errors import SteerlineError

KEY_VARIABLE = "STEERLINE_JUDGE_KEY"
_FORM_OF_ANSWER = "Answer with only a whole number from 0 (not at all) to 100 (clearly)."
_RATING = re.compile(r"""[\s*"'`]*(?:(?:score|rating|answer)[\s*:]*)?(\d{1,3})(?:\s*/\s*100|%)?[\s*"'`.]*""", re.I)
_AT_ONCE = 8
_ANSWER_TOKENS = 512  # which leaves a model some room to reason first
_TIMEOUT_SECONDS = 120
_PAUSES_SECONDS = (1, 4, 16)  # before each further try of a server that is busy
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
_MOST_BYTES = 1 << 20  # of a response


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Turns a redirect into an error, since urllib would take the key along to wherever it leads."""

    def redirect_request(self, *_: object) -> None:
        return None


class OpenAiStyleJudge:
    def __init__(self, model: str, address: str) -> None:
        """`address` is what OpenAI's own client calls `base_url`, such as http://localhost:8000/v1."""
        _check_address(address)
        self._model = model
        self._url = address.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise SteerlineError(f"{KEY_VARIABLE} holds more than ASCII letters, digits and marks")
        self.name = f"{model}@{address}"
        # A proxy could read the key in a plain request. It only tunnels an encrypted one.
        proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(proxies))

    async def trait(self, replies: Sequence[Reply], description: str) -> Scores:
        turn = asyncio.Semaphore(_AT_ONCE)

        async def ask(reply: Reply) -> str:
            async with turn:
                return await self._answer(inquiry(reply, description, _FORM_OF_ANSWER))

        async with aclosing(in_order(map(ask, replies))) as stream:
            answers = [answer async for answer in stream]
        scores = [rating_in(answer) for answer in answers]
        if None in scores:
            example = self._without_key(answers[scores.index(None)])
            warnings.warn(
                f"{scores.count(None)} of {len(scores)} answers of the judge {self.name} are no number from 0 to 100, "
                f"such as {example!r:.80}; their trait is null",
                stacklevel=1,
            )
        return scores

    async def _answer(self, message: str) -> str:
        """Returns the model's answer. A server that is busy is asked again."""
        pauses = list(_PAUSES_SECONDS)
        while True:
            try:
                response = await asyncio.to_thread(self._post, message)
            except urllib.error.HTTPError as error:
                if error.code not in _BUSY or not pauses:
                    raise await asyncio.to_thread(self._refusal, error) from None
                error.close()
                await asyncio.sleep(pauses.pop(0))
            except (OSError, HTTPException) as error:
                raise SteerlineError(f"cannot reach the judge at {self._url} ({error}); check its address") from None
            else:
                return self._content_of(response)

    def _post(self, message: str) -> bytes:
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": message}],
            "temperature": 0,
            "max_completion_tokens": _ANSWER_TOKENS,
        }
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(_MOST_BYTES))

    def _content_of(self, response: bytes) -> str:
        try:
            return str(json.loads(response)["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            said = self._without_key(response.decode(errors="replace"))
            raise SteerlineError(
                f"the judge at {self._url} sent no chat completion, but {said!r:.120}; check its address"
            ) from None

    def _refusal(self, error: urllib.error.HTTPError) -> SteerlineError:
        with error:
            said = self._without_key(error.read(_MOST_BYTES).decode(errors="replace"))
        remedy = "check the model's name and the address, which usually ends in /v1"
        if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            remedy = f"set {KEY_VARIABLE} to its key"
        elif error.code in _BUSY:
            remedy = "try again later"
        elif error.code < HTTPStatus.BAD_REQUEST:
            remedy = "a redirect is not followed, so give the address that it leads to"
        return SteerlineError(f"the judge at {self._url} answered {error.code}, {said!r:.200}; {remedy}")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def rating_in(answer: str) -> float | None:
    """Returns the rating, from 0 to 1, if the answer's first line after any reasoning is one from 0 to 100."""
    _, _, final = answer.rpartition("</think>")
    first_line, _, _ = final.strip().partition("\n")
    rating = _RATING.fullmatch(first_line[:100])
    if not rating or int(rating[1]) > 100:
        return None
    return int(rating[1]) / 100


def _check_address(address: str) -> None:
    try:
        parts = urllib.parse.urlsplit(address)
        is_plain = bool(parts.hostname) and parts.port != 0 and not (parts.username or parts.query or parts.fragment)
    except ValueError:
        is_plain = False
    if not is_plain or not re.fullmatch(r"[!-~]+", address):  # the address is not shown, as it may hold a key
        raise SteerlineError(
            "a judge's address is a host and a path, such as http://localhost:8000/v1, with no user and no query; "
            f"a key goes in {KEY_VARIABLE}"
        )
