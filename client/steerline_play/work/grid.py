"""The effect and the cost of one vector at every layer and dose, measured by likelihood."""

import asyncio
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import steerline as sl
from steerline_play.work.contrast import span_flags
from steerline_play.work.library import DEFAULT_SITE
from steerline_play.work.recipes import Call, Recipe, printing_rows
from steerline_play.work.yardsticks import Yardstick

DEFAULT_DOSES = "-0.3, 0.1, 0.2, 0.3, 0.45, 0.6"
MOST_DOSES = 12
_SCALE = "relative"  # a state's norm grows tenfold with depth, and a file's vector may have any norm
_POSITIONS = "reply"


class Point(NamedTuple):
    layer: int
    dose: float  # as a share of the state's norm


class Measured(NamedTuple):
    effect: float
    cost: float | None  # None on an engine that gives no KL
    low: float | None  # the effect's 95% interval over the replies, where it has one
    high: float | None
    effect_is_noise: bool
    cost_is_noise: bool


def parse_doses(text: str) -> list[float]:
    """Reads numbers with commas or spaces between them. It refuses what may be a decimal comma, as in 0,1 0,3."""
    advice = f"give from 1 to {MOST_DOSES} doses with decimal points, as in {DEFAULT_DOSES}; not {text!r:.60}"
    if "." not in text and re.search(r"\d,\d", text):
        raise sl.SteerlineError(advice)
    try:
        doses = sorted({float(word) for word in text.replace(",", " ").split()})
    except ValueError:
        raise sl.SteerlineError(advice) from None
    if not 1 <= len(doses) <= MOST_DOSES or not all(map(math.isfinite, doses)):
        raise sl.SteerlineError(advice)
    return doses


@dataclass(frozen=True)
class Grid:
    """What is to be measured, and the points so far."""

    vectors: sl.Vectors  # a set of one
    doses: Sequence[float]
    yardstick: Yardstick
    points: Mapping[Point, Measured] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.vectors))

    @property
    def layers(self) -> list[int]:
        return self.vectors.layers(self.name)

    @property
    def site(self) -> str:
        return self.vectors.site or DEFAULT_SITE

    def steer(self, point: Point) -> sl.Steer:
        return sl.Steer(self.name, [point.layer], alpha=point.dose, scale=_SCALE, positions=_POSITIONS, site=self.site)

    async def with_more_points(self, client: sl.AsyncClient, layers: Sequence[int]) -> Self:
        call = self._call(layers)
        table = await client.loss(*call.arguments, **call.keywords)
        summary = await asyncio.to_thread(sl.summary, table, contrast=self.yardstick.contrast)
        points = dict(self.points)
        for row in summary.drop_nulls("case").iter_rows(named=True):
            points[Point(row["layer"], row["alpha"])] = self._measured(row)
        return replace(self, points=points)

    def recipe(self) -> Recipe:
        yardstick = self.yardstick
        summary = "sl.summary(result)"
        show = ["--all"]
        if yardstick.contrast:
            summary = f"sl.summary(result, contrast={yardstick.contrast!r})"
            show += ["--contrast", yardstick.contrast]
        return Recipe(
            title=f"The grid. Its effect is the column {yardstick.effect_column}, and its cost is kl",
            call=self._call(self.layers),
            printing=printing_rows(summary, "layer", "alpha", yardstick.effect_column, "kl"),
            command=["loss", "-", *span_flags(yardstick.prompts[0])],
            rows=yardstick.rows,
            needs_out="folder",
            show=show,
        )

    def _call(self, layers: Sequence[int]) -> Call:
        keywords = {
            "on": "@reply",
            "vectors": [self.vectors],
            "layers": list(layers),
            "alphas": list(self.doses),
            "scale": _SCALE,
            "positions": _POSITIONS,
            "site": self.site,
            **self.yardstick.keywords,
        }
        return Call("loss", [list(self.yardstick.prompts)], keywords)

    def _measured(self, row: Mapping[str, Any]) -> Measured:
        """Reads a row of the summary, which has its columns of noise only in half precision."""
        effect = row[self.yardstick.effect_column]
        cost_is_noise = bool(row.get("kl_within_noise"))
        if self.yardstick.contrast:
            return Measured(effect, row["kl"], row["low"], row["high"], bool(row.get("within_noise")), cost_is_noise)
        # The summary's interval and noise are of the nll. Tokens change by rounding where the KL does.
        return Measured(effect, row["kl"], None, None, effect_is_noise=cost_is_noise, cost_is_noise=cost_is_noise)
