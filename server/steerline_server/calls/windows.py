"""Choosing positions in the windows of a long prompt."""

from collections.abc import Sequence
from dataclasses import replace

from steerline_data.positions import Positions
from steerline_server.tokenization.tokens import Piece


def positions_in(piece: Piece, positions: Positions) -> Sequence[int]:
    """The chosen positions of one window, less the token that leads a later one."""
    length = len(piece.ids)
    if piece.start:  # the prompt's last piece may be too short for some of the positions, or for all
        positions = replace(positions, indices=(0, *(at for at in positions.indices if -length <= at < length)))
    chosen = positions.resolve(length)[piece.start :]
    return range(chosen[0], chosen[-1] + 1) if chosen and len(chosen) == chosen[-1] + 1 - chosen[0] else chosen
