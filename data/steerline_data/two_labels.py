"""The two labels of a target, and which of them is the positive side."""

from collections.abc import Sequence

POSITIVE_LABELS = {"1", "1.0", "true", "yes", "positive", "pos"}
NEGATIVE_LABELS = {"0", "0.0", "false", "no", "negative", "neg"}


def as_label(cell: object) -> str:
    """Returns the same text for cells that differ only in their type, their case or the spaces around them."""
    return "" if cell is None else str(cell).strip().lower()


def ask_for_positive(labels: Sequence[str]) -> str:
    first, second = labels
    return f"say with --positive which label is the positive side: {first!r} or {second!r}"
