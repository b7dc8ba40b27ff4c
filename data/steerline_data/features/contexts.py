"""A peak's tokens as text."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from steerline_data.features.peaks import Peak

_CONTINUATION_BYTES = range(0x80, 0xC0)  # in UTF-8, those with which no character starts


@dataclass(frozen=True)
class Piece:
    """A token's text. Tokens that share a character are one piece, with the highest of their activations."""

    text: str
    activation: float | None  # None at position 0, which is left out
    is_peak: bool


@dataclass(frozen=True)
class Context:
    """The text around a token on which a feature peaks."""

    row: int
    id: str
    position: int  # of the peak
    activation: float
    pieces: tuple[Piece, ...]
    start: int  # the position of its first token

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)


def context_of(peak: Peak, spellings: Mapping[int, bytes]) -> Context:
    """Returns the peak's context, less the parts of characters at its ends. `spellings` has each token's UTF-8."""
    tokens = [spellings[token_id] for token_id in peak.token_ids]
    peak_token = peak.position - peak.start
    pieces: list[Piece] = []
    start = peak.position
    for run in _whole_characters(tokens):
        spelled = b"".join(tokens[token] for token in run)
        is_peak = peak_token in run
        is_cut = (not pieces and _starts_inside_a_character(spelled)) or _ends_inside_a_character(spelled)
        if is_cut and not is_peak:
            continue
        counted = [peak.activations[token] for token in run if peak.start + token > 0]
        pieces.append(Piece(spelled.decode(errors="replace"), max(counted, default=None), is_peak))
        start = min(start, peak.start + run.start)
    return Context(peak.row, peak.id, peak.position, peak.activation, tuple(pieces), start)


def _whole_characters(tokens: Sequence[bytes]) -> Iterator[range]:
    """Cuts tokens into the shortest runs between which no character is divided."""
    first = 0
    for stop in range(1, len(tokens) + 1):
        if stop == len(tokens) or not _ends_inside_a_character(b"".join(tokens[first:stop])):
            yield range(first, stop)
            first = stop


def _starts_inside_a_character(spelled: bytes) -> bool:
    return bool(spelled) and spelled[0] in _CONTINUATION_BYTES


def _ends_inside_a_character(spelled: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(spelled)
    waiting, _ = decoder.getstate()
    return bool(waiting)
