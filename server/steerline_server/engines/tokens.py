"""Sequences of token ids."""

from collections.abc import Sequence

Ids = tuple[int, ...]


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Counts the tokens that two sequences start with alike."""
    for position, (token_of_a, token_of_b) in enumerate(zip(a, b, strict=False)):
        if token_of_a != token_of_b:
            return position
    return min(len(a), len(b))
