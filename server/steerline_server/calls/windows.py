"""Choosing positions in the windows of a long prompt."""

from collections.abc import Sequence
from dataclasses import replace

from steerline_data.positions import Positions
from steerline_server.tokenization.tokens import Piece


def positions_in(piece: Piece, positions: Positions) -> Sequence[int]:
    """Returns the chosen positions of one window, less the token that leads a later one."""
    length = len(piece.ids)
    if piece.start:
        # The prompt's last piece may be too short for some of the indices, or for all. Position 0 is added so that
        # something is always chosen, and taken out again.
        indices = [index for index in positions.indices if -length <= index < length]
        chosen = replace(positions, indices=(0, *indices)).resolve(length)[1:]
    else:
        chosen = positions.resolve(length)
    is_one_run = bool(chosen) and chosen[-1] - chosen[0] + 1 == len(chosen)
    return range(chosen[0], chosen[-1] + 1) if is_one_run else chosen  # a range takes no memory
