"""What every step of a search works with: the model, the judge, and the ways to have replies made and measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from steerline.judging.asking import Judge
from steerline.judging.chats import chat
from steerline.judging.running import Judging
from steerline.methods.options import TextOptions
from steerline.runner.task import OnProgress
from steerline.staged_progress import OnStage, begin_stage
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

TEMPERATURE = 0.7
TOP_P = 0.9
_MOST_UNREAD = 0.1  # the share of a judge's answers that may be unreadable


@dataclass(frozen=True)
class Workbench:
    model: "AsyncClient"
    judge: Judge
    trait: Trait
    spec: TuneSpec
    stages: Stages
    takes_system_prompts: bool
    on_stage: OnStage | None

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(template_options=self.spec.template_options, bos=self.spec.bos)

    def asked(self, question: str, system: str | None) -> Prompt:
        """Returns the question under a system prompt. Where the template has no place for one, the user says it."""
        if system is None or self.takes_system_prompts:
            return chat(question, system)
        return chat(f"{system}\n\n{question}")

    def progress(self, stage: str) -> OnProgress | None:
        return begin_stage(self.on_stage, stage)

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
        """Returns the replies with their `trait` and `fluency`. A few may have a null, where the judge was unclear."""
        judging = Judging(self.model.runner, self.judge, self.trait.description, replies, self.progress(stage))
        judged = await judging.to_memory()
        unread = judged["trait"].null_count()
        if unread > _MOST_UNREAD * len(judged):
            raise SteerlineError(
                f"{unread} of {len(judged)} answers of the judge {self.judge.name} could not be read; choose another"
            )
        return judged

    async def kl(self, replies: pl.DataFrame, steer: Steer, vectors: Vectors) -> pl.Series:
        """Returns the steer's cost as it generated each reply: the mean KL over its tokens, or null on vLLM."""
        texts = [with_reply(*ids) for ids in replies.select("prompt_ids", "token_ids").rows()]
        losses = await self.model.loss(texts, on="@reply", steers=[steer], vectors=vectors)
        return losses.drop_nulls("case").sort("row")["kl"]


def with_reply(prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> Prompt:
    """Returns the prompt with exactly these tokens as its reply."""
    token_ids = [*prompt_ids, *reply_ids]
    return Prompt(token_ids=token_ids, spans={"reply": (len(prompt_ids), len(token_ids))})
