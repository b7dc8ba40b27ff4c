"""What every step of a search works with: the model, the judge, and the ways to have replies made and measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from steerline.judging.asking import Judge
from steerline.judging.running import Judging
from steerline.methods.options import TextOptions
from steerline.runner.task import OnProgress
from steerline.tuning.stages import Stages
from steerline_data.cases import NamedCases
from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer
from steerline_data.trait import Trait
from steerline_data.tuning import TuneSpec
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    from steerline.async_client import AsyncClient

OnStage = Callable[[str, int, int | None], None]  # is told a stage's name, how much of it is done, and of how much
TEMPERATURE = 0.7
TOP_P = 0.9
THRESHOLD = 0.5  # from which a reply counts as showing the trait, or as fluent
SHOWS_TRAIT = pl.col("trait") >= THRESHOLD
IS_FLUENT = pl.col("fluency") >= THRESHOLD


def chat(question: str, system: str | None = None, prefill: str = "") -> Prompt:
    messages = [{"role": "user", "content": question}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    return Prompt(messages=messages, prefill=prefill)


@dataclass(frozen=True)
class Workbench:
    model: "AsyncClient"
    judge: Judge
    trait: Trait
    spec: TuneSpec
    stages: Stages
    on_stage: OnStage | None

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(template_options=self.spec.template_options, bos=self.spec.bos)

    def progress(self, stage: str) -> OnProgress | None:
        """Announces a stage, and returns the function that reports how far it is."""
        if self.on_stage is None:
            return None
        self.on_stage(stage, 0, None)
        return partial(self.on_stage, stage)

    async def replies(
        self,
        stage: str,
        prompts: Sequence[Prompt],
        vectors: Vectors | None = None,
        cases: NamedCases | None = None,
        draw: int = 0,
    ) -> pl.DataFrame:
        """Returns the table of `complete`, in the order of the prompts. Another `draw` gives other samples."""
        replies = await self.model.complete(
            prompts,
            vectors=vectors,
            cases=cases,
            max_tokens=self.spec.max_tokens,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            seed=self.spec.seed + draw,
            progress=self.progress(stage),
            **self.text_options,
        )
        return replies.sort("row", maintain_order=True).select("case", "question", "text", "prompt_ids", "token_ids")

    async def judged(self, stage: str, replies: pl.DataFrame) -> pl.DataFrame:
        """Returns the replies with their `trait` and `fluency`."""
        judging = Judging(self.model.runner, self.judge, self.trait.description, replies, self.progress(stage))
        judged = await judging.to_memory()
        if unread := judged["trait"].null_count():
            raise SteerlineError(
                f"{unread} of {len(judged)} answers of the judge {self.judge.name} could not be read; choose another"
            )
        return judged

    async def kl(self, replies: pl.DataFrame, steer: Steer, vectors: Vectors) -> list[float | None]:
        """Returns the steer's cost as it generated each reply: the mean KL over its tokens. An empty one has None."""
        costs: list[float | None] = [None] * len(replies)
        rows = replies.with_row_index("place").filter(pl.col("token_ids").list.len() > 0)
        if not rows.is_empty():
            texts = [with_reply(*ids) for ids in rows.select("prompt_ids", "token_ids").rows()]
            losses = await self.model.loss(texts, on="@reply", steers=[steer], vectors=vectors)
            for place, cost in zip(rows["place"], losses.drop_nulls("case").sort("row")["kl"], strict=True):
                costs[place] = cost
        return costs


def with_reply(prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> Prompt:
    """Returns the prompt with exactly these tokens as its reply."""
    token_ids = [*prompt_ids, *reply_ids]
    return Prompt(token_ids=token_ids, spans={"reply": (len(prompt_ids), len(token_ids))})
