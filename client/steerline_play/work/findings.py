"""What the page says of a search, a vector or a stored result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Self

import polars as pl

import steerline as sl


@dataclass(frozen=True, eq=False)
class Finding:
    title: str
    notes: Sequence[str] = ()
    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)  # by caption
    pictures: Mapping[str, bytes] = field(default_factory=dict)  # PNGs, by caption
    tuned: sl.Tuned | None = None  # if it has a steer that can be taken to the chat

    @classmethod
    def of_overview(cls, overview: sl.Overview, tuned: sl.Tuned | None = None) -> Self:
        """Draws the pictures, which takes a second or more. Where that is refused, a note says why."""
        notes = list(overview.notes)
        pictures: Mapping[str, bytes] = {}
        try:
            pictures = overview.pictures()
        except sl.SteerlineError as error:
            notes.append(f"There is no picture: {error}.")
        has_steer = tuned is not None and bool(tuned.steers)
        return cls(overview.title, notes, overview.tables, pictures, tuned if has_steer else None)

    @classmethod
    def of_fitted(cls, fitted: sl.Fitted) -> Self:
        scores = fitted.scores["score"].drop_nulls().to_list()  # one for each layer
        if not scores:
            note = "With about eight in each list, they can be tested for a difference that holds on new ones."
            return cls("There are too few examples for a verdict", [note])
        accuracy = (
            f"In cross-validation, the vector puts {median(scores):.0%} of the examples in their own list at the "
            f"median layer, and from {min(scores):.0%} to {max(scores):.0%} over all layers. Chance is 50%."
        )
        if fitted.doubt:
            return cls("The lists are not shown to differ", [accuracy])
        return cls("The model tells the two lists apart", [accuracy])


def cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)
