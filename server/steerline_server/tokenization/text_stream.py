"""From tokens to text that can be sent: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Mapping, Sequence

from steerline_server.tokenization.spelling import REPLACEMENT

_SURROGATES = range(0xD800, 0xE000)  # characters that no text holds


class TextStream:
    """Turns one generation's tokens into text, and notices a stop string in it."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        context: Sequence[int],
        stops: Sequence[str],
        special_tokens: Mapping[int, str],
    ) -> None:
        """Starts after `context`. `special_tokens` are those that the stop strings spell, and `decode` leaves out."""
        self._decode = decode
        # Each such token stands as one character, in the text and in the stop strings, so that no stop matches a part
        # of its name.
        self._stand_ins = dict(zip(special_tokens, map(chr, _SURROGATES), strict=False))
        self._deleting_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))  # a table for `str.translate`
        stops_with_stand_ins = list(stops)
        for token, stand_in in self._stand_ins.items():
            stops_with_stand_ins = [stop.replace(special_tokens[token], stand_in) for stop in stops_with_stand_ins]
        self._stops = {*stops, *stops_with_stand_ins}

        # New tokens are decoded after the last decoded ones, since some tokenizers mark a space on the token before
        # it. A part of a character marks none, and would swallow the bytes that complete it.
        self._last_decoded = list(context[-1:])
        if decode(self._last_decoded).endswith(REPLACEMENT):
            self._last_decoded = []
        self._undecoded: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        """Returns the text that can be sent, now that this token has come."""
        if token in self._stand_ins:
            text = self._undecoded_text().rstrip(REPLACEMENT)
            self._undecoded = []
            return self._release(text + self._stand_ins[token])
        self._undecoded.append(token)
        text = self._undecoded_text()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._last_decoded = self._undecoded
        self._undecoded = []
        return self._release(text)

    def finish(self) -> str:
        """Returns what was held back, less a last character that never became whole."""
        if self.stopped:
            return ""
        released = self._release(self._undecoded_text().rstrip(REPLACEMENT))
        return released + self._held.translate(self._deleting_stand_ins)

    def _undecoded_text(self) -> str:
        known_length = len(self._decode(self._last_decoded))
        return self._decode(self._last_decoded + self._undecoded)[known_length:]

    def _release(self, new_text: str) -> str:
        """Returns the text up to a stop string, or up to an end that may begin one, which it holds back."""
        text = self._held + new_text
        if stop_offsets := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            self._held = ""
            cut = min(stop_offsets)
        else:
            cut = self._start_of_possible_stop(text)
            self._held = text[cut:]
        return text[:cut].translate(self._deleting_stand_ins)

    def _start_of_possible_stop(self, text: str) -> int:
        """Returns the offset of the longest end of the text that a stop string begins with, or else its length."""
        for offset in range(len(text)):
            if any(stop.startswith(text[offset:]) for stop in self._stops):
                return offset
        return len(text)
