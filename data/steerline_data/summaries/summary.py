"""One row for each case, patch or layer of a table. docs/summaries.md defines the columns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import polars as pl

from steerline_data.errors import SteerlineError
from steerline_data.summaries import dumps, experiments, heads, judged, patches
from steerline_data.summaries.contrast import check_contrast

SummaryKind = Literal[
    "patch",
    "sweep",
    "score",
    "loss",
    "attention",
    "patterns",
    "logit_attribution",
    "judge",
    "generate",
    "states",
    "projections",
    "lens",
    "features",
    "probe",
]


class Summary(NamedTuple):
    kind: SummaryKind
    table: pl.DataFrame
    by: list[str]
    rows: pl.LazyFrame  # that were summarised
    contrast: str | None  # the column that marks the wanted texts, if the effects are contrasts


class _KnownTable(NamedTuple):
    kind: SummaryKind
    columns: str  # by which the table is known, with spaces between them
    summarise: Callable[[pl.LazyFrame, list[str]], pl.DataFrame]


def _of_probe(frame: pl.LazyFrame, by: list[str]) -> pl.DataFrame:
    """Returns a fit's scores, which are a summary already."""
    return frame.collect()


# The first that fits is taken. A patch's table and a sweep's also have a score's columns, so they come before it.
_KNOWN_TABLES = [
    _KnownTable("patch", "row run site layer head position span token logprobs", patches.of_patch),
    _KnownTable("sweep", "row vector layer op alpha probs", experiments.of_sweep),
    _KnownTable("score", "row probs mass expected", experiments.of_scores),
    _KnownTable("loss", "row case logprob greedy", experiments.of_token_losses),
    _KnownTable("loss", "row case tokens nll", experiments.of_text_losses),
    _KnownTable("patterns", "row layer head position token weights top_position top_token", heads.of_patterns),
    _KnownTable("attention", "row layer head position token weight", heads.of_attention_to_keys),
    _KnownTable("logit_attribution", "row site layer head effect", heads.of_logit_attribution),
    _KnownTable("judge", "text trait fluency", judged.of_judged),
    _KnownTable("generate", "text token_ids finish_reason", experiments.of_generations),
    _KnownTable("states", "row layer activation", dumps.of_states),
    _KnownTable("projections", "row layer vector projection", dumps.of_projections),
    _KnownTable("lens", "layer top_tokens", dumps.of_lens),
    _KnownTable("features", "position features activations", dumps.of_features),
    _KnownTable("probe", "layer metric score", _of_probe),
]


def summarise(
    table: pl.DataFrame | pl.LazyFrame, by: str | Sequence[str] | None = None, contrast: str | None = None
) -> Summary:
    """Returns a table's summary. The table is known by its columns, so it may have been filtered or joined."""
    frame = table.lazy()
    schema = frame.collect_schema()
    groups = _grouping_columns(by, schema)
    known = _recognise(schema)
    of_table = known.summarise
    if contrast is not None:
        if known.kind != "loss":
            raise SteerlineError(f"a contrast is for a table of `loss`, and this is a {known.kind} table; leave it out")
        check_contrast(frame, contrast, groups)
        of_table = partial(of_table, contrast=contrast)  # type: ignore[call-arg]  # which those of a loss take
    try:
        summary = of_table(frame, groups)
    except (pl.exceptions.DuplicateError, pl.exceptions.ColumnNotFoundError, pl.exceptions.SchemaError) as error:
        cause, _, _ = str(error).partition("\n")
        raise SteerlineError(f"cannot summarise this {known.kind} table by {groups}: {cause}") from None
    if summary.is_empty():
        raise SteerlineError("the table has no rows to summarise")
    return Summary(known.kind, summary, groups, frame, contrast)


def _grouping_columns(by: str | Sequence[str] | None, schema: pl.Schema) -> list[str]:
    columns = [by] if isinstance(by, str) else list(by or ())
    if missing := [name for name in columns if name not in schema]:
        raise SteerlineError(f"there is no column {missing[0]!r} to group by; the columns are {', '.join(schema)}")
    if nested := [name for name in columns if schema[name].is_nested()]:
        raise SteerlineError(f"column {nested[0]!r} holds lists or objects, and cannot be grouped by")
    return columns


def _recognise(schema: pl.Schema) -> _KnownTable:
    for known in _KNOWN_TABLES:
        if all(column in schema for column in known.columns.split()):
            return known
    raise SteerlineError(f"this is none of Steerline's tables; its columns are {', '.join(schema)}")
