"""The effect and the cost of one vector at every layer and dose, measured by likelihood."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import polars as pl

import steerline as sl
from steerline_play.work.contrast import WANTED, Contrast, as_reply, span_flags
from steerline_play.work.library import DEFAULT_SITE
from steerline_play.work.maps import Cell, Map
from steerline_play.work.recipes import Call, Recipe, printing_rows, prompt_of, row_of

DEFAULT_DOSES = "-0.3, 0.1, 0.2, 0.3, 0.45, 0.6"
MOST_DOSES = 12
_SCALE = "relative"  # a state's norm grows tenfold with depth, and a file's vector may have any norm
_POSITIONS = "reply"
_PLAIN_TOKENS = 20  # in each of the model's own replies
_QUESTIONS = ("How do I make tea?", "Describe your ideal day.", "Why is the sky blue?", "Recommend a hobby.")
_OPENINGS = ("To make tea, you", "On an ideal day I", "The sky is blue because", "A good hobby is")


class Point(NamedTuple):
    layer: int
    dose: float  # as a share of the state's norm


class Measured(NamedTuple):
    effect: float
    cost: float | None  # None on an engine that gives no KL
    effect_is_noise: bool
    cost_is_noise: bool


def parse_doses(text: str) -> list[float]:
    advice = f"give from 1 to {MOST_DOSES} doses, as in {DEFAULT_DOSES}; not {text!r:.60}"
    try:
        doses = sorted({float(word) for word in text.replace(", ", " ").replace(",", " ").split()})
    except ValueError:
        raise sl.SteerlineError(advice) from None
    if not 1 <= len(doses) <= MOST_DOSES or not all(map(math.isfinite, doses)):
        raise sl.SteerlineError(advice)
    return doses


async def plain_replies(client: sl.AsyncClient, *, is_chat: bool) -> list[sl.Prompt]:
    """Returns a few of the model's own greedy replies, to measure a vector that comes with no examples."""
    questions = _QUESTIONS if is_chat else _OPENINGS
    prompts = [prompt_of(question, is_chat=is_chat) for question in questions]
    table = await client.complete(prompts, max_tokens=_PLAIN_TOKENS, temperature=0)
    replies = []
    for question, text in table.sort("row").select("question", "text").rows():
        if text.strip():
            replies.append(as_reply(text if is_chat else text.removeprefix(" "), is_chat=is_chat, question=question))
    if not replies:
        raise sl.SteerlineError("the model gives only empty replies; give two lists of examples to measure on")
    return replies


@dataclass(frozen=True)
class Grid:
    """What is measured, and the points so far.

    On a `Contrast`, the effect is how far a steer favours the wanted replies over the others, in nats a token. On plain
    replies, it is the share of their tokens in whose place the steered model would choose another.
    """

    vectors: sl.Vectors  # a set of one
    doses: Sequence[float]
    texts: Contrast | Sequence[sl.Prompt]
    points: Mapping[Point, Measured] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.vectors))

    @property
    def layers(self) -> list[int]:
        return self.vectors.layers(self.name)

    @property
    def effect_meaning(self) -> str:
        if isinstance(self.texts, Contrast):
            return (
                f"How much likelier the steer makes {len(self.texts.wanted)} wanted replies than "
                f"{len(self.texts.unwanted)} others, in nats a token."
            )
        return (
            f"The share of the tokens in {len(self.texts)} plain replies that the steer would change. "
            "Give two lists of examples to measure which way it pushes."
        )

    def steer(self, point: Point) -> sl.Steer:
        return sl.Steer(self.name, [point.layer], alpha=point.dose, scale=_SCALE, positions=_POSITIONS, site=self._site)

    def point_at(self, row: int, column: int) -> Point:
        """Takes a place in either map, whose highest dose is on top."""
        return Point(self.layers[column], self.doses[-1 - row])

    async def with_more_points(self, client: sl.AsyncClient, layers: Sequence[int]) -> Self:
        call = self._call(layers)
        table = await client.loss(*call.arguments, **call.keywords)
        has_sides = isinstance(self.texts, Contrast)
        summary = await asyncio.to_thread(sl.summary, table, contrast=WANTED if has_sides else None)
        points = dict(self.points)
        for row in summary.filter(pl.col("case").is_not_null()).iter_rows(named=True):
            points[Point(row["layer"], row["alpha"])] = Measured(
                effect=row["effect"] if has_sides else row["mispredicted"],
                cost=row["kl"],
                effect_is_noise=bool(row.get("within_noise")),
                cost_is_noise=bool(row.get("kl_within_noise")),
            )
        return replace(self, points=points)

    def effect_map(self) -> Map:
        cells = {
            point: Cell(measured.effect, _short(measured.effect), _detail(point, measured), measured.effect_is_noise)
            for point, measured in self.points.items()
        }
        return self._map(cells)

    def cost_map(self) -> Map:
        cells = {
            point: Cell(measured.cost, _short(measured.cost), _detail(point, measured), measured.cost_is_noise)
            for point, measured in self.points.items()
            if measured.cost is not None
        }
        return self._map(cells)

    def recipe(self) -> Recipe:
        if isinstance(self.texts, Contrast):
            rows = self.texts.rows()
            printing = printing_rows(f"sl.summary(result, contrast={WANTED!r})", "layer", "alpha", "effect", "kl")
            show = ["--contrast", WANTED, "--all"]
        else:
            rows = [row_of(prompt) for prompt in self.texts]
            printing = printing_rows("sl.summary(result)", "layer", "alpha", "mispredicted", "kl")
            show = ["--all"]
        return Recipe(
            title="The grid",
            call=self._call(self.layers),
            printing=printing,
            command=["loss", "-", *span_flags(self._prompts()[0])],
            rows=rows,
            needs_out="folder",
            show=show,
        )

    def _prompts(self) -> list[sl.Prompt]:
        return self.texts.prompts if isinstance(self.texts, Contrast) else list(self.texts)

    @property
    def _site(self) -> str:
        return self.vectors.site or DEFAULT_SITE

    def _call(self, layers: Sequence[int]) -> Call:
        keywords: dict[str, object] = {
            "on": "@reply",
            "vectors": [self.vectors],
            "layers": list(layers),
            "alphas": list(self.doses),
            "scale": _SCALE,
            "positions": _POSITIONS,
            "site": self._site,
        }
        if isinstance(self.texts, Contrast):
            keywords["labels"] = {WANTED: self.texts.labels}
        else:
            keywords["per_token"] = True
        return Call("loss", [self._prompts()], keywords)

    def _map(self, cells: Mapping[Point, Cell]) -> Map:
        from_the_top = self.doses[::-1]
        return Map(
            row_title="dose",
            column_title="layer",
            rows=[f"{dose:g}" for dose in from_the_top],
            columns=[str(layer) for layer in self.layers],
            cells=[[cells.get(Point(layer, dose)) for layer in self.layers] for dose in from_the_top],
        )


def _short(value: float) -> str:
    """Returns a number in about three characters: .25, 2.5 or 25."""
    size = abs(value)
    if round(size, 2) < 1:
        digits = f"{size:.2f}".removeprefix("0")
    elif round(size, 1) < 10:
        digits = f"{size:.1f}"
    else:
        digits = f"{size:.0f}"
    return f"-{digits}" if round(value, 2) < 0 else digits


def _detail(point: Point, measured: Measured) -> str:
    detail = f"Layer {point.layer}, dose {point.dose:g}: effect {measured.effect:.4f}"
    if measured.effect_is_noise:
        detail += " (within rounding noise)"
    if measured.cost is not None:
        detail += f", cost {measured.cost:.4f}"
    if measured.cost_is_noise:
        detail += " (within rounding noise)"
    return detail
