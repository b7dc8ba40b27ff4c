"""The table of replies that `judge` is given, in any of its forms."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from steerline.judging.asking import Reply
from steerline_data.errors import SteerlineError
from steerline_data.store.results import Results, load
from steerline_data.store.single_file import load_file
from steerline_data.validation import listed

if TYPE_CHECKING:
    import polars as pl

    Texts = Sequence[str] | pl.DataFrame | pl.LazyFrame | Results | str | os.PathLike[str]

MEASURES = ("trait", "fluency")


def table_of(texts: "Texts", questions: Sequence[str] | None) -> "pl.DataFrame":
    """Returns a frame that has `text`, and `question` if the questions are known."""
    import polars as pl

    table = _as_frame(texts)
    if table.schema.get("text") != pl.String:
        raise SteerlineError(
            f"judge takes the table of complete, or another whose column `text` holds strings; "
            f"the columns are {', '.join(table.columns):.200}"
        )
    if table.is_empty():
        raise SteerlineError("there are no replies to judge")
    if table["text"].has_nulls():
        raise SteerlineError(f"reply {table['text'].is_null().arg_max()} has no text; leave such rows out")
    for column in MEASURES:
        if column in table.columns:
            raise SteerlineError(
                f"the table has a column `{column}` already; judge the replies as they were, or drop or rename it"
            )
    if questions is not None:
        if "question" in table.columns:
            raise SteerlineError("the table has a column `question` already; leave out `questions`, or drop the column")
        column_of_questions = _strings(questions, "questions")
        if len(column_of_questions) != len(table):
            raise SteerlineError(f"there are {len(table)} replies and {len(column_of_questions)} questions")
        table = table.with_columns(question=column_of_questions)
    if table.schema.get("question", pl.Null) not in (pl.String, pl.Null):
        raise SteerlineError(f"the column `question` must hold strings, not {table.schema['question']}")
    return table


def replies_in(table: "pl.DataFrame") -> list[Reply]:
    questions = table["question"].to_list() if "question" in table.columns else [None] * len(table)
    return [Reply(question or "", text) for question, text in zip(questions, table["text"], strict=True)]


def _as_frame(texts: "Texts") -> "pl.DataFrame":
    import polars as pl

    if isinstance(texts, str | os.PathLike):
        texts = _stored(texts)
    if isinstance(texts, Results):
        texts = texts.scan()
    if isinstance(texts, pl.DataFrame | pl.LazyFrame):
        return texts.lazy().collect()
    column = _strings(texts, "texts")
    return pl.DataFrame({"row": pl.int_range(len(column), eager=True), "text": column})


def _stored(path: str | os.PathLike[str]) -> Results:
    try:
        is_folder = stat.S_ISDIR(Path(path).stat().st_mode)
    except (OSError, ValueError):  # a reply that was given in place of a list may be no path at all
        raise SteerlineError(
            f"there are no results at {os.fspath(path)!r:.80}; give their folder, or a list of replies"
        ) from None
    return load(path) if is_folder else load_file(Path(path))


def _strings(given: Sequence[str], name: str) -> "pl.Series":
    import polars as pl

    strings = listed(given, str, name, "strings")
    for number, string in enumerate(strings):
        try:
            string.encode()
        except UnicodeEncodeError:
            raise SteerlineError(f"{name}[{number}] holds half of a surrogate pair, which is no text") from None
    return pl.Series(strings, dtype=pl.String)
