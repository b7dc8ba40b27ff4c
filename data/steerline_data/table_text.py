"""A table as plain text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_NO_LIMIT = -1


def table_text(table: "pl.DataFrame") -> str:
    """Returns the whole table, without borders."""
    import polars as pl

    # A line break in a value would read as another row.
    escapes = {"\n": r"\n", "\r": r"\r"}
    shown = table.with_columns(
        pl.col(pl.String).str.replace_many(escapes),
        pl.col(pl.List(pl.String)).list.eval(pl.element().str.replace_many(escapes)),
    )
    with pl.Config(
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
        tbl_formatting="NOTHING",
        tbl_rows=_NO_LIMIT,
        tbl_cols=_NO_LIMIT,
        tbl_width_chars=_NO_LIMIT,
        fmt_table_cell_list_len=_NO_LIMIT,
        fmt_str_lengths=1000,
        float_precision=4,
    ):
        return str(shown)


def drop_null_columns(table: "pl.DataFrame") -> "pl.DataFrame":
    """Returns the table without the columns that have nothing to show."""
    return table.drop(column.name for column in table if column.is_null().all())
