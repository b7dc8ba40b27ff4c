"""Printing, so that users' text cannot command the terminal."""

from typing import TYPE_CHECKING

import typer

from steerline_data.display import visible
from steerline_data.table_text import table_text

if TYPE_CHECKING:
    import polars as pl


def echo(message: str, *, err: bool = False, bold: bool = False) -> None:
    """Prints a line with its control characters escaped. Any line may hold a user's name, path or cell."""
    typer.secho(visible(message), err=err, bold=bold or None)


def echo_table(table: "pl.DataFrame") -> None:
    echo(table_text(table))
