"""What every overview has. `import steerline` loads this, so polars and matplotlib stay out of it."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from steerline_data.display import visible
from steerline_data.errors import SteerlineError
from steerline_data.table_text import drop_null_columns, table_text

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

MOST_ROWS = 40
NOTEBOOK_ROWS = 12
PicturePath = str | os.PathLike[str] | None


class Listing(NamedTuple):
    """A whole table, of which an overview may keep only some rows."""

    caption: str
    table: "pl.DataFrame"
    ranked_by: str | None = None  # the column whose largest absolute values are kept; else the first rows are


class Overview:
    """A result at a glance. `print` gives it as text, and a notebook shows it.

    title:          what the result is
    notes:          sentences that say how to read it. The last are its `cautions`, which `print` puts below the tables.
    tables:         frames that are ready to show, by their captions
    rows_left_out:  whether a table was cut short, which a note then says
    """

    picture_caption = ""

    def __init__(
        self,
        title: str,
        explanations: Sequence[str],
        listings: Sequence[Listing],
        most_rows: int | None,
        cautions: Sequence[str] = (),
    ) -> None:
        self.title = title
        self.explanations = list(explanations)
        self.cautions = list(cautions)
        self.rows_left_out = False
        tables = {}
        for listing in listings:
            table = listing.table
            if most_rows is not None and len(table) > most_rows:
                table = _shortened(listing, most_rows)
                self.explanations.append(_what_is_kept(listing, most_rows))
                self.rows_left_out = True
            if not table.is_empty():
                tables[listing.caption] = drop_null_columns(table)
        self.tables: Mapping[str, pl.DataFrame] = tables

    @property
    def notes(self) -> Sequence[str]:
        return [*self.explanations, *self.cautions]

    def plot(self, path: PicturePath = None) -> "Figure":
        """Draws the result's picture, and saves it if given a .png, .svg or .pdf."""
        raise SteerlineError("this overview has no picture")

    def pictures(self) -> Mapping[str, bytes]:
        """Draws the pictures, and returns each as a PNG under its caption."""
        from steerline_data.summaries.plot import styled

        png = io.BytesIO()
        try:
            with styled():
                self.plot().savefig(png, format="png")
        except (ValueError, ArithmeticError) as error:  # which matplotlib raises for numbers that no axis can hold
            raise SteerlineError(f"the picture cannot be drawn ({error!s:.200})") from error
        return {self.picture_caption: png.getvalue()}

    def __str__(self) -> str:
        paragraphs = ["\n".join([self.title, *self.explanations])]
        paragraphs += [f"{caption}:\n{table_text(table)}" for caption, table in self.tables.items()]
        return visible("\n".join(["\n\n".join(paragraphs), *self.cautions]))

    def __repr__(self) -> str:
        return f"Overview({self.title!r})"

    def _repr_html_(self) -> str:
        from steerline_data.overviews.notebook import displayed

        return displayed(self, lambda: self)


def _shortened(listing: Listing, rows: int) -> "pl.DataFrame":
    if listing.ranked_by is None:
        return listing.table.head(rows)
    sizes = listing.table[listing.ranked_by].abs().fill_nan(None)
    return listing.table.sort(sizes, descending=True, nulls_last=True, maintain_order=True).head(rows)


def _what_is_kept(listing: Listing, rows: int) -> str:
    kept = f"the first {rows:,} rows"
    if listing.ranked_by is not None:
        kept = f"the {rows:,} largest {listing.ranked_by.replace('_', ' ')}s"
    return f'"{listing.caption}" has only {kept} of {len(listing.table):,}.'
