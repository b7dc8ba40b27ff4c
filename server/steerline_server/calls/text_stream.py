"""From tokens to text that can be sent: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what a character whose bytes have not all come decodes to
_CONTEXT_TOKENS = 4  # some tokenizers decode a token differently at the start of a text


class TextStream:
    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        # A tokenizer with byte fallback spoils a whole run of bytes that starts inside a character.
        tails = (list(context[-count:]) for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4))
        self._before = min(tails, key=lambda tail: decode(tail).startswith(_REPLACEMENT))
        self._undecoded: list[int] = []
        self._held = ""  # it may turn out to begin a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        text = self._fresh()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._before, self._undecoded = self._undecoded, []
        return self._release(text)

    def finish(self) -> str:
        """What was held back, less a last character that never became whole."""
        return "" if self.stopped else self._release(self._fresh().rstrip(_REPLACEMENT)) + self._held

    def _fresh(self) -> str:
        return self._decode(self._before + self._undecoded)[len(self._decode(self._before)) :]

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next(
            at for at in range(len(text) + 1) if not text[at:] or any(s.startswith(text[at:]) for s in self._stops)
        )
        self._held = text[cut:]
        return text[:cut]
