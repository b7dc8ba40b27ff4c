"""`summary`, `plot` and `agreement`, for whatever a call returned. What they need is imported only then."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from steerline.probing.probe import Probe
from steerline_data.errors import SteerlineError
from steerline_data.store.results import Results
from steerline_data.summaries.agreement import Agreement, has_estimates

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

    from steerline_data.summaries.summary import Summary

    Table = pl.DataFrame | pl.LazyFrame | Results | Probe


def summary(table: "Table", by: str | Sequence[str] | None = None, *, contrast: str | None = None) -> "pl.DataFrame":
    """Returns a row for each case, grid point or layer, and each value of the columns `by`, with a 95% interval.

    For a loss, `contrast` names a kept column that is true for the wanted texts and false for the others. The `effect`
    is then the others' rise in nll less that of the wanted texts, so it is positive where a case favours the wanted.
    """
    return _summarised(table, by, contrast).table


def plot(
    table: "Table",
    path: str | os.PathLike[str] | None = None,
    by: str | Sequence[str] | None = None,
    *,
    contrast: str | None = None,
) -> "Figure":
    """Draws the summary, and saves it if given a .png, .svg or .pdf."""
    import polars as pl

    from steerline.probing.picture import is_evaluation, plot_evaluation
    from steerline_data.summaries.plot import plot_summary

    if isinstance(table, pl.DataFrame) and is_evaluation(table):
        if by is not None or contrast is not None:
            raise SteerlineError("what `evaluate` returned is drawn by set and layer; leave `by` out, and `contrast`")
        return plot_evaluation(table, path)
    return plot_summary(_summarised(table, by, contrast), path)


def agreement(table: "Table") -> Agreement:
    """Returns how well a patch's estimates agree with the exact runs of the largest."""
    summarised = _summarised(table, by=None, contrast=None).table
    if not has_estimates(summarised):
        raise SteerlineError("this table has no estimates; give a patch of the method 'gradient' or 'integrated'")
    return Agreement.of(summarised)


def _summarised(table: "Table", by: str | Sequence[str] | None, contrast: str | None) -> "Summary":
    import polars as pl

    from steerline_data.circuits.circuit import Circuit
    from steerline_data.summaries.summary import summarise

    if isinstance(table, Circuit):
        raise SteerlineError("a circuit has its own `edges`, `faithfulness` and `plot()`; use those")
    if isinstance(table, Results):
        return summarise(table.scan(), by, contrast)
    frame = table.scores if isinstance(table, Probe) else table
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise SteerlineError(f"give a polars frame, or what a call or `load` returned; not {type(table).__name__}")
    return summarise(frame, by, contrast)
