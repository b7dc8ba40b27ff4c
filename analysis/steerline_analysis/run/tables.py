"""Small operations on the tables of a run's findings."""

from collections.abc import Mapping

import polars as pl


def stacked(tables: Mapping[str, pl.DataFrame], column: str) -> pl.DataFrame:
    """Returns the tables one below the other, with each one's name in a new first column."""
    named = [table.select(pl.lit(name).alias(column), pl.all()) for name, table in tables.items()]
    return pl.concat(named, how="vertical_relaxed")


def column_mean(table: pl.DataFrame, column: str) -> float:
    mean = table[column].mean()
    assert isinstance(mean, float)
    return mean
