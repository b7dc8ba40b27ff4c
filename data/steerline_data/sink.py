"""Keeps the attention sink out of what is worked out from a dump's rows."""

import polars as pl


def without_the_sink(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Drops each prompt's rows at position 0, whose state is about 100 times as long as the others.

    A prompt that was read nowhere else keeps them.
    """
    elsewhere = pl.col("position").ne_missing(0)
    return rows.filter(elsewhere | ~elsewhere.any().over("row"))
