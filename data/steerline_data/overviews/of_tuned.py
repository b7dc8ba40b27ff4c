"""The overview of a search for a steer: its verdict, the held-out table and typical replies."""

from typing import TYPE_CHECKING

import polars as pl

from steerline_data.overviews.overview import Listing, Overview, PicturePath
from steerline_data.tuned import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steerline_data.tuned.record import Tuned


class TunedOverview(Overview):
    picture_caption = "Trait against fluency by dose, and the held-out cases"

    def __init__(self, tuned: "Tuned", most_rows: int | None) -> None:
        self._tuned = tuned
        explanations = [tuned.reason]
        explanations += [f"{fact.label.capitalize()}: {fact.text}." for fact in text.facts(tuned)]
        listings = []
        if not tuned.held_out.is_empty():
            explanations.append(text.ABOUT_THE_LEAD)
            listings.append(Listing(text.HELD_OUT_CAPTION, text.held_out_in_words(tuned.held_out)))
        typical = text.typical_replies(tuned.replies)
        if typical.exchanges:
            listings.append(Listing(typical.caption, pl.concat(typical.exchanges).rename({"text": "reply"})))
        super().__init__(text.verdict(tuned), explanations, listings, most_rows)

    def plot(self, path: PicturePath = None) -> "Figure":
        return self._tuned.plot(path)

    def __str__(self) -> str:
        """Returns the same findings in the layout of a `Tuned`, whose replies wrap to fit a terminal."""
        return str(self._tuned)
