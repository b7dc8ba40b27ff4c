"""A `Tuned` in words: what `print` shows, and the page of all its replies."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import polars as pl
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from steerline_data.display import visible
from steerline_data.layers import format_layers
from steerline_data.steer import Steer
from steerline_data.tuned.description import Outcome
from steerline_data.validation import given_fields

if TYPE_CHECKING:
    from steerline_data.tuned.record import Tuned

VERDICTS: Mapping[Outcome, str] = {
    "works": "the steer works",
    "no steer works": "no steer works",
    "cannot act": "the model cannot act it when told to",
    "judge cannot tell": "no verdict, since the judge cannot tell",
}
HELD_OUT_CAPTION = "On held-out questions, with 95% intervals"
ABOUT_THE_LEAD = "The lead counts the trait only in fluent replies."
_WIDTH = 100  # columns
_LONGEST_SHOWN = 240  # characters of a text, where it is printed
_QUARTILES = (0.75, 0.5, 0.25)


class Fact(NamedTuple):
    label: str
    text: str


class TypicalReplies(NamedTuple):
    caption: str
    exchanges: list[pl.DataFrame]  # each has the replies to one question


class _Reply(NamedTuple):
    case: str
    question: str | None
    text: str | None
    trait: float | None
    fluency: float | None


def tuned_text(tuned: "Tuned") -> str:
    """Returns the verdict and its reason, the steer, the held-out table, and a few typical replies."""
    paragraphs = _findings(tuned)
    typical = typical_replies(tuned.replies)
    if typical.exchanges:
        paragraphs.append(Text(f"{typical.caption}."))
        paragraphs += [_exchange(_replies(exchange), whole=False) for exchange in typical.exchanges]
    return _rendered(paragraphs)


def replies_page(tuned: "Tuned") -> str:
    """Returns Markdown with every reply, by question. All that a user or a model wrote is in code blocks."""
    parts = ["# Replies", _code_block(_findings(tuned))]
    for number, answers in enumerate(tuned.replies.partition_by("question"), start=1):
        by_case = answers.sort(pl.col("case") != "unsteered", maintain_order=True)  # before, and then after
        parts.append(f"## Question {number}")
        parts.append(_code_block([_exchange(_replies(by_case), whole=True)]))
    return "\n\n".join(parts) + "\n"


def _findings(tuned: "Tuned") -> list[RenderableType]:
    labelled = _labelled_texts()
    for fact in facts(tuned):
        labelled.add_row(fact.label, _plain(fact.text))
    findings: list[RenderableType] = [_plain(f"{verdict(tuned)}.\n{tuned.reason}"), labelled]
    if not tuned.held_out.is_empty():
        findings += [Text(f"{HELD_OUT_CAPTION}. {ABOUT_THE_LEAD}"), _held_out_table(tuned.held_out)]
    return findings


def verdict(tuned: "Tuned") -> str:
    return f'"{_on_one_line(tuned.trait.description)}": {VERDICTS[tuned.outcome]}'


def facts(tuned: "Tuned") -> list[Fact]:
    """Returns the model, the judge, how much was tried, and the steers."""
    judge = tuned.judge
    if tuned.judge_auroc is not None:
        judge += f", with an AUROC of {tuned.judge_auroc:.2f} between told and untold replies"
    found = [Fact("model", tuned.model), Fact("judge", judge)]
    if not tuned.trials.is_empty():
        generated = tuned.trials["trait"].count()  # one that was only screened has no trait
        found.append(Fact("trials", f"{len(tuned.trials)} screened, {generated} also tried by generating"))
    return found + [Fact("steer" if tuned.works else "best try", _described(steer)) for steer in tuned.steers]


def _described(steer: Steer) -> str:
    """Returns a steer's vector, layers and dose, and those of its other fields that are not the default."""
    shown = {"vector": steer.vector, "layers": steer.layers, "alpha": steer.alpha} | given_fields(steer)
    shown["alpha"] = f"{steer.alpha:g}"
    if isinstance(steer.layers, tuple):
        shown["layers"] = format_layers(steer.layers)
    return ", ".join(f"{name} {value}" for name, value in shown.items())


def held_out_in_words(held_out: pl.DataFrame) -> pl.DataFrame:
    """Returns the held-out table with each measure and its interval as one text."""
    rows = [
        {
            "case": row["case"],
            "replies": row["replies"],
            "trait": _estimate(row, "trait", ".2f"),
            "fluency": _estimate(row, "fluency", ".2f"),
            "KL": _estimate(row, "kl", ".2f"),
            "the steer leads by": _estimate(row, "lead", "+.2f"),
        }
        for row in held_out.iter_rows(named=True)
    ]
    return pl.DataFrame(rows)


def _held_out_table(held_out: pl.DataFrame) -> Table:
    in_words = held_out_in_words(held_out)
    columns = [Column(name, justify="right" if name == "replies" else "left") for name in in_words.columns]
    table = Table(*columns, box=None, pad_edge=False)
    for row in in_words.iter_rows():
        table.add_row(*(_plain("" if cell is None else str(cell)) for cell in row))
    return table


def _estimate(row: Mapping[str, float | None], measure: str, style: str) -> str | None:
    """Returns a measure with its interval, as far as the row has them: "0.82 [0.70, 0.91]"."""
    value = row[measure]
    low = row[f"{measure}_low"]
    high = row[f"{measure}_high"]
    if value is None:
        return None
    if low is None or high is None:
        return f"{value:{style}}"
    return f"{value:{style}} [{low:{style}}, {high:{style}}]"


def typical_replies(replies: pl.DataFrame) -> TypicalReplies:
    """Returns the steered replies at the quartiles of trait x fluency, each after an unsteered reply to its question.

    Where no steer was tried, the prompted replies stand for the steered.
    """
    replies = replies.select(_Reply._fields)
    case = "steered" if "steered" in replies["case"] else "prompted"
    ranked = replies.filter(case=case).sort(pl.col("trait") * pl.col("fluency"), maintain_order=True)
    caption = f"Typical replies: of the {len(ranked)} {case} ones, those at the quartiles of trait x fluency"
    if ranked.is_empty():
        return TypicalReplies(caption, [])
    unsteered = replies.filter(case="unsteered")
    ranks = {round(quartile * (len(ranked) - 1)) for quartile in _QUARTILES}
    exchanges = []
    for rank in sorted(ranks, reverse=True):
        after = ranked.slice(rank, 1)
        before = unsteered.filter(pl.col("question").eq_missing(after["question"].item())).head(1)
        exchanges.append(pl.concat([before, after]))
    return TypicalReplies(caption, exchanges)


def _exchange(replies: Sequence[_Reply], *, whole: bool) -> Table:
    """Lays out replies to one question. They keep their line breaks and their length only if `whole`."""
    shown = str if whole else _on_one_line
    exchange = _labelled_texts()
    exchange.add_column(justify="right", width=len("trait"))
    exchange.add_column(justify="right", width=len("fluency"))
    exchange.add_row("question", _plain(shown(replies[0].question or "(none)")), "trait", "fluency")
    for reply in replies:
        if whole:
            exchange.add_row()
        text = shown(reply.text or "(empty)")
        exchange.add_row(_plain(reply.case), _plain(text), _score(reply.trait), _score(reply.fluency))
    return exchange


def _replies(table: pl.DataFrame) -> list[_Reply]:
    return [_Reply(*row) for row in table.select(_Reply._fields).iter_rows()]


def _score(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _labelled_texts() -> Table:
    """Returns an empty table of two columns: short labels, and texts that wrap beside them."""
    labels = Column(width=len("unsteered"))
    texts = Column(overflow="fold", ratio=1)  # which takes the rest of the width
    return Table(labels, texts, box=None, show_header=False, pad_edge=False, expand=True)


def _on_one_line(text: str) -> str:
    line = text.replace("\n", r"\n").replace("\t", r"\t")
    return line if len(line) <= _LONGEST_SHOWN else f"{line[:_LONGEST_SHOWN]}..."


def _plain(text: str) -> Text:
    """Returns a text in which neither a terminal nor rich finds a command."""
    return Text(visible(text))


def _rendered(paragraphs: Sequence[RenderableType]) -> str:
    output = io.StringIO()
    console = Console(file=output, width=_WIDTH, color_system=None, force_terminal=False, force_jupyter=False)
    for paragraph in paragraphs:
        console.print(paragraph)
        console.line()
    lines = output.getvalue().rstrip().split("\n")
    return "\n".join(line.rstrip() for line in lines)


def _code_block(paragraphs: Sequence[RenderableType]) -> str:
    """Returns an indented block, which no text inside it can end, as three backticks would end a fenced one."""
    return textwrap.indent(_rendered(paragraphs), "    ")
