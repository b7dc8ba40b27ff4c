"""Printing the summary of a job's results."""

import polars as pl

from steerline_cli.output.terminal import drop_null_columns, echo, echo_table
from steerline_data.store.manifest import Manifest
from steerline_data.summaries.agreement import Agreement, has_estimates
from steerline_data.summaries.summary import Summary

_POOR_FIT = 0.5  # of the variance that an SAE explains
_SAID_BY_A_CASES_NAME = {"vector", "site", "layer", "op", "alpha"}
_TITLES = {"attention": "The attention", "logit_attribution": "The direct effects"}
_RANKED_BY = {"attention": "weight", "patterns": "top_weight"}  # or else by effect


def print_summary(summary: Summary, manifest: Manifest, most_effects: int | None) -> None:
    """Prints what the results are, their table, and a note on rounding. A longer table keeps its largest effects."""
    prompts = manifest.rows - len(manifest.skipped)
    title = _TITLES.get(manifest.kind, f"A {manifest.kind}")
    echo(f"{title} of {prompts:,} prompts on {manifest.model} ({manifest.dtype})")
    table = summary.table
    if "measure" in table.columns:
        measure = table["measure"][0].replace("expected", "expected value")
        echo(f"The measure is the {measure}.")
        table = table.drop("measure")
    if summary.kind == "sweep" and table["kl"].is_not_null().any():
        echo("The kl is of the one token after the prompt. For a steer's cost as it generates, run loss on its texts.")
    if summary.kind == "patch" and manifest.request.get("values"):
        echo("A patch's effect is in the first choice's log-odds. The values give only the table's column `expected`.")
    if summary.kind == "patch" and has_estimates(table):
        echo(str(Agreement.of(table)))
    if summary.kind == "patterns":
        echo("A head's top is the token that it weighs most, other than the first.")
    if summary.kind == "logit_attribution" and not summary.by:
        echo(f"The effects sum to {table['effect'].sum():.4f}, the first choice's logit less the mean of the others'.")
    if "variance_explained" in table.columns and not summary.by:
        _say_variance_explained(table["variance_explained"][0])
        table = table.drop("variance_explained")
    noise_note = None
    if "within_noise" in table.columns:
        noise_note = _noise_note(table, manifest.dtype)
        table = _with_noise_in_words(table)
    table = drop_null_columns(table)
    if "case" in table.columns:
        table = table.drop(_SAID_BY_A_CASES_NAME - set(summary.by), strict=False)
        table = table.with_columns(pl.col("case").fill_null("(baseline)"))
    ranked = _RANKED_BY.get(summary.kind, "effect")
    if ranked in table.columns and most_effects is not None and len(table) > most_effects:
        echo(f"The {most_effects} largest {ranked.replace('_', ' ')}s of {len(table):,}; --all prints every row.")
        table = table.sort(pl.col(ranked).abs(), descending=True, nulls_last=True).head(most_effects)
    echo_table(table)
    if noise_note:
        echo(noise_note)


def _say_variance_explained(share: float | None) -> None:
    if share is None:
        return
    echo(f"The SAE explains {share:.1%} of the states' variance.")
    if share < _POOR_FIT:
        echo("That is little: was it trained on another model, site or layer, or on very different text?")


def _noise_note(table: pl.DataFrame, dtype: str) -> str | None:
    """Returns a sentence that counts the figures which rounding could explain, or None if there are none."""
    counts = []
    for column, name in (("within_noise", "effects"), ("kl_within_noise", "KLs")):
        if column in table.columns and table[column].any():
            counts.append(f"{table[column].sum()} of the {name}")
    if not counts:
        return None
    return f"Rounding in {dtype} alone could give {' and '.join(counts)}; --dtype float32 tells them from noise."


def _with_noise_in_words(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the table with one last column, `within_noise`, which names those of a row's figures: "effect, kl"."""
    names = [pl.when("within_noise").then(pl.lit("effect"))]
    if "kl_within_noise" in table.columns:
        names.append(pl.when("kl_within_noise").then(pl.lit("kl")))
    in_words = table.select(within_noise=pl.concat_str(names, separator=", ", ignore_nulls=True))
    return table.drop("within_noise", "kl_within_noise", strict=False).hstack(in_words)
