"""The points of a patch's table: what names them, and which have the largest estimates."""

import polars as pl

_AXES = ("cell", "layer", "head", "neuron", "position", "span")  # the fields of a GridPoint
IS_PROMPT = pl.col("run") == "prompt"
IS_SOURCE = pl.col("run") == "source"
IS_PATCHED = pl.col("run") == "patched"
IS_ESTIMATED = pl.col("run") == "estimated"
# A span's token is known by its name alone, so that pairs of different lengths line up.
POSITION_UNLESS_IN_A_SPAN = pl.when(pl.col("span").is_null()).then("position").alias("position")


def log_odds_of_first_choice() -> pl.Expr:
    """Returns the log-odds against the other choices together. A lone choice has its logprob."""
    logprobs = pl.col("logprobs")
    mass_of_others = logprobs.list.slice(1).list.eval(pl.element().exp()).list.sum()
    logprob_of_others = pl.when(logprobs.list.len() > 1).then(mass_of_others.log()).otherwise(0)
    return logprobs.list.first() - logprob_of_others


def naming_columns(own_runs: pl.DataFrame) -> list[str]:
    """Returns the columns that may name a point, given the rows of the prompts' and sources' own runs.

    Those rows are of no point. So a `cell` or a `neuron` that they have is a label, and no axis.
    """
    return [axis for axis in _AXES if axis in own_runs.columns and own_runs[axis].is_null().all()]


def largest_estimates(table: pl.LazyFrame, count: int) -> pl.DataFrame:
    """Returns the axes of up to `count` points, from the largest absolute mean change down. None is 0 in every pair.

    The table is read in pieces, and only a row for each pair and each point is held.
    """
    own_runs = table.filter(IS_PROMPT | IS_SOURCE).collect()
    axes = naming_columns(own_runs)
    log_odds = log_odds_of_first_choice()
    prompts = own_runs.filter(IS_PROMPT).select("row", prompt=log_odds)
    sources = own_runs.filter(IS_SOURCE).select("row", source=log_odds)
    # Each pair is turned to face one way, or pairs whose answers are swapped would cancel.
    facings = prompts.join(sources, "row").select("row", facing=(pl.col("source") - pl.col("prompt")).sign())

    estimates = table.filter(IS_ESTIMATED).select("row", *axes, "change").with_columns(POSITION_UNLESS_IN_A_SPAN)
    change = pl.col("change")
    points = (
        estimates.join(facings.lazy(), "row")
        .group_by(axes)
        .agg(mean=(change * pl.col("facing")).mean(), changes_anything=(change != 0).any())
    )
    # Ties go by the points' names, so that a job which resumes chooses the same.
    ranked = points.filter("changes_anything").sort(-pl.col("mean").abs(), *axes).collect(engine="streaming")
    return ranked.select(axes).head(count)
