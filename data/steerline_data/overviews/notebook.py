"""An overview as the HTML that a notebook shows. It has no script, and takes its colours from the notebook."""

import base64
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from steerline_data.display import on_one_line
from steerline_data.errors import SteerlineError
from steerline_data.overviews.overview import Overview
from steerline_data.pages import environment

if TYPE_CHECKING:
    import polars as pl

_LONGEST_TEXT = 400  # characters in a cell
_LONGEST_UNWRAPPED = 40
_MOST_ITEMS = 5  # of a list in a cell


class Column(NamedTuple):
    name: str
    is_numeric: bool
    wraps: bool = False


class Table(NamedTuple):
    caption: str
    columns: list[Column]
    rows: list[list[str]]


class _Picture(NamedTuple):
    caption: str
    base64_png: str


def displayed(subject: object, make: Callable[[], Overview], *, with_picture: bool = True) -> str:
    """Returns the HTML of the overview that `make` gives, with its first picture. What fails is said, not raised."""
    try:
        overview = make()
    except Exception as error:
        overview = Overview(repr(subject), [f"It cannot be displayed: {error}"], [], None)
    cautions = list(overview.cautions)
    picture = None
    if with_picture and overview.picture_caption:
        try:
            caption, png = next(iter(overview.pictures().items()))
            picture = _Picture(caption, base64.b64encode(png).decode())
        except Exception as error:
            cause = str(error) if isinstance(error, SteerlineError) else repr(error)
            cautions.append(f"There is no picture: {cause}.")
    tables = [_in_words(caption, table) for caption, table in overview.tables.items()]
    return render("overview.html", overview=overview, tables=tables, picture=picture, cautions=cautions)


def render(template: str, **values: object) -> str:
    return environment("steerline_data.overviews").get_template(template).render(**values)


def _in_words(caption: str, table: "pl.DataFrame") -> Table:
    rows = [[cell_text(value) for value in row] for row in table.iter_rows()]
    columns = []
    for place, (name, dtype) in enumerate(table.schema.items()):
        longest = max(len(row[place]) for row in rows)
        columns.append(Column(name, dtype.is_numeric(), wraps=longest > _LONGEST_UNWRAPPED))
    return Table(caption, columns, rows)


def cell_text(value: object) -> str:
    """Returns a value in few characters, on one line."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        items = [repr(item) if isinstance(item, str) else cell_text(item) for item in value[:_MOST_ITEMS]]
        if len(value) > _MOST_ITEMS:
            items.append(f"… of {len(value):,}")
        return f"[{', '.join(items)}]"
    text = str(value)
    return on_one_line(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…")
