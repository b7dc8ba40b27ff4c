"""Printing, so that users' text cannot command the terminal."""

from typing import TYPE_CHECKING

import typer

from steerline_data.display import visible

if TYPE_CHECKING:
    import polars as pl

__all__ = ["echo", "echo_table", "visible"]


def echo(message: str, *, err: bool = False, bold: bool = False) -> None:
    """Every command prints its lines through this: any of them may hold a name, a path or a cell."""
    typer.secho(visible(message), err=err, bold=bold or None)


def echo_table(table: "pl.DataFrame") -> None:
    import polars as pl

    plain = {"tbl_hide_dataframe_shape": True, "tbl_hide_column_data_types": True, "tbl_formatting": "NOTHING"}
    whole = {"tbl_rows": -1, "tbl_cols": -1, "tbl_width_chars": -1, "fmt_table_cell_list_len": -1}
    breaks = ["\n", "\r"], [r"\n", r"\r"]  # in a cell, one would read as another row
    shown = table.with_columns(
        pl.col(pl.String).str.replace_many(*breaks),
        pl.col(pl.List(pl.String)).list.eval(pl.element().str.replace_many(*breaks)),
    )
    with pl.Config(**plain, **whole, fmt_str_lengths=1000, float_precision=4):  # type: ignore[arg-type]
        echo(str(shown))
