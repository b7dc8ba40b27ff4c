"""From tokens to text that can be sent: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Mapping, Sequence

from steerline_server.tokenization.spelling import REPLACEMENT

_SURROGATES = range(0xD800, 0xE000)  # characters that no text holds


class TextStream:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        context: Sequence[int],
        stops: Sequence[str],
        special_tokens: Mapping[int, str],
    ) -> None:
        """`special_tokens` are those that the stop strings spell, and `decode` leaves out."""
        self._decode = decode
        # Each stands as one character, in the text and in the stop strings, so that no stop matches a part of its name.
        self._stand_ins = dict(zip(special_tokens, map(chr, _SURROGATES), strict=False))
        with_stand_ins = list(stops)
        for token, character in self._stand_ins.items():
            with_stand_ins = [stop.replace(special_tokens[token], character) for stop in with_stand_ins]
        self._stops = {*stops, *with_stand_ins}
        self._unsent = dict.fromkeys(map(ord, self._stand_ins.values()))
        # Some tokenizers mark a space on the token before it. A part of a character has none, and would swallow the
        # bytes that complete it.
        self._before = list(context[-1:])
        if decode(self._before).endswith(REPLACEMENT):
            self._before = []
        self._undecoded: list[int] = []
        self._held = ""  # it may turn out to begin a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        if token in self._stand_ins:
            text, self._undecoded = self._fresh().rstrip(REPLACEMENT), []
            return self._release(text + self._stand_ins[token])
        self._undecoded.append(token)
        text = self._fresh()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._before, self._undecoded = self._undecoded, []
        return self._release(text)

    def finish(self) -> str:
        """What was held back, less a last character that never became whole."""
        if self.stopped:
            return ""
        return self._release(self._fresh().rstrip(REPLACEMENT)) + self._held.translate(self._unsent)

    def _fresh(self) -> str:
        return self._decode(self._before + self._undecoded)[len(self._decode(self._before)) :]

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)].translate(self._unsent)
        cut = next(
            at for at in range(len(text) + 1) if not text[at:] or any(s.startswith(text[at:]) for s in self._stops)
        )
        self._held = text[cut:]
        return text[:cut].translate(self._unsent)
