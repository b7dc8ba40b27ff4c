"""The overview of a job's results: their summary, and the sentences that explain it."""

from collections.abc import Sequence

import polars as pl
from matplotlib.figure import Figure

from steerline_data.errors import SteerlineError
from steerline_data.overviews.overview import NOTEBOOK_ROWS, Listing, Overview, PicturePath
from steerline_data.store.manifest import Manifest
from steerline_data.store.results import Results
from steerline_data.summaries.agreement import Agreement, has_estimates
from steerline_data.summaries.plot import plot_summary
from steerline_data.summaries.summary import Summary, summarise

_POOR_FIT = 0.5  # of the variance that an SAE explains
_SAID_BY_A_CASES_NAME = {"vector", "site", "layer", "op", "alpha"}
_TITLES = {"attention": "The attention", "logit_attribution": "The direct effects"}
_RANKED_BY = {"attention": "weight", "patterns": "top_weight"}  # or else by effect
# Larger results are not summarised merely because a notebook displays them.
_MOST_DISPLAYED_BYTES = 32 << 20
_MOST_DISPLAYED_ROWS = 200_000
_FIRST_ROWS = 5


class ResultsOverview(Overview):
    picture_caption = "The summary, drawn"

    def __init__(
        self,
        results: Results,
        most_rows: int | None,
        by: str | Sequence[str] | None = None,
        contrast: str | None = None,
        *,
        cuts_only_ranked: bool = False,
    ) -> None:
        """With `cuts_only_ranked`, a summary that has no largest rows to keep, such as one by layer, stays whole."""
        manifest = results.manifest
        summary = summarise(results.scan(), by, contrast)
        self._summary = summary
        ranked = _RANKED_BY.get(summary.kind, "effect")
        is_ranked = ranked in summary.table.columns and summary.table[ranked].dtype.is_numeric()
        if cuts_only_ranked and not is_ranked:
            most_rows = None
        listing = Listing("Summary", _ready_to_show(summary), ranked if is_ranked else None)
        explanations = [*_say_unfinished(results), *_explanations(summary, manifest)]
        super().__init__(_title(manifest), explanations, [listing], most_rows, _say_noise(summary.table, manifest))

    def plot(self, path: PicturePath = None) -> Figure:
        return plot_summary(self._summary, path)


def quick_overview(results: Results) -> Overview:
    """Returns the overview of small results. Of large ones, or those without a summary, it shows the first rows."""
    reason = "They are too large to summarise unasked; `summary()`, `plot()` and `sl.overview` read them whole."
    if results.fits_in(stored_bytes=_MOST_DISPLAYED_BYTES, rows=_MOST_DISPLAYED_ROWS):
        try:
            return ResultsOverview(results, NOTEBOOK_ROWS)
        except SteerlineError as error:
            reason = f"They have no summary: {error}."
    notes = [*_say_unfinished(results), reason]
    return Overview(_title(results.manifest), notes, [Listing("The first rows", results.head(_FIRST_ROWS))], None)


def _title(manifest: Manifest) -> str:
    prompts = manifest.rows - len(manifest.skipped)
    kind = _TITLES.get(manifest.kind, f"A {manifest.kind}")
    return f"{kind} of {prompts:,} prompts on {manifest.model} ({manifest.dtype})"


def _say_unfinished(results: Results) -> list[str]:
    return ["The job is unfinished, and this is only of the rows that it has so far."] if results.is_partial else []


def _explanations(summary: Summary, manifest: Manifest) -> list[str]:
    table = summary.table
    said = []
    if _has_a_measure(summary):
        measure = table["measure"][0].replace("expected", "expected value")
        said.append(f"The measure is the {measure}.")
    if summary.contrast is not None:
        said.append(
            f"The effect is the rise in nll of the texts where {summary.contrast!r} is false, less that of the texts "
            "where it is true, in nats a token. A positive effect favours those where it is true."
        )
        said.append("The nll and the kl are of all the texts.")
    if summary.kind == "loss" and "mispredicted" in table.columns:
        said.append("A token is mispredicted if it is not the one that the case finds likeliest.")
    if summary.kind == "sweep" and table["kl"].is_not_null().any():
        said.append(
            "The kl is of the one token after the prompt. For a steer's cost as it generates, run loss on its texts."
        )
    if summary.kind == "patch" and manifest.request.get("values"):
        said.append(
            "A patch's effect is in the first choice's log-odds. The values give only the table's column `expected`."
        )
    if summary.kind == "patch" and has_estimates(table):
        said += str(Agreement.of(table)).splitlines()
    if summary.kind == "patterns":
        said.append("A head's top is the token that it weighs most, other than the first.")
    if summary.kind == "logit_attribution" and not summary.by:
        total = table["effect"].sum()
        said.append(f"The effects sum to {total:.4f}, the first choice's logit less the mean of the others'.")
    if _has_one_variance_explained(summary):
        said += _say_variance_explained(table["variance_explained"][0])
    return said


def _has_a_measure(summary: Summary) -> bool:
    return summary.kind in ("score", "sweep")


def _has_one_variance_explained(summary: Summary) -> bool:
    return summary.kind == "features" and not summary.by


def _say_variance_explained(share: float | None) -> list[str]:
    if share is None:
        return []
    said = [f"The SAE explains {share:.1%} of the states' variance."]
    if share < _POOR_FIT:
        said.append("That is little: was it trained on another model, site or layer, or on very different text?")
    return said


def _say_noise(table: pl.DataFrame, manifest: Manifest) -> list[str]:
    """Returns a sentence that counts the figures which rounding could explain, if there are any."""
    counts = []
    for column, name in (("within_noise", "effects"), ("kl_within_noise", "KLs")):
        if column in table.columns and table[column].any():
            counts.append(f"{table[column].sum()} of the {name}")
    if not counts:
        return []
    figures = " and ".join(counts)
    return [f"Rounding in {manifest.dtype} alone could give {figures}; --dtype float32 tells them from noise."]


def _ready_to_show(summary: Summary) -> pl.DataFrame:
    """Returns the summary without the columns that a sentence or a case's name already says."""
    table = summary.table
    if _has_a_measure(summary):
        table = table.drop("measure")
    if _has_one_variance_explained(summary):
        table = table.drop("variance_explained")
    if "within_noise" in table.columns:
        table = _with_noise_in_words(table)
    if "case" in table.columns and table["case"].is_null().all():
        table = table.drop("case")
    if "case" in table.columns:
        table = table.drop(_SAID_BY_A_CASES_NAME - set(summary.by), strict=False)
        table = table.with_columns(pl.col("case").fill_null("(baseline)"))
    return table


def _with_noise_in_words(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the table with one last column, `within_noise`, which names those of a row's figures: "effect, kl"."""
    names = [pl.when("within_noise").then(pl.lit("effect"))]
    if "kl_within_noise" in table.columns:
        names.append(pl.when("kl_within_noise").then(pl.lit("kl")))
    in_words = table.select(within_noise=pl.concat_str(names, separator=", ", ignore_nulls=True))
    return table.drop("within_noise", "kl_within_noise", strict=False).hstack(in_words)
