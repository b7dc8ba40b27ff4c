"""The fixed replies on which a grid is measured, and what counts as an effect on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import steerline as sl
from steerline_play.work.contrast import WANTED, Contrast
from steerline_play.work.recipes import Row, prompt_of, row_of

_PLAIN_TOKENS = 20  # in each of the model's own replies
_QUESTIONS = ("How do I make tea?", "Describe your ideal day.", "Why is the sky blue?", "Recommend a hobby.")
_OPENINGS = ("To make tea, you", "On an ideal day I", "The sky is blue because", "A good hobby is")


@dataclass(frozen=True)
class Yardstick:
    prompts: Sequence[sl.Prompt]
    rows: Sequence[Row]  # the same, for the command
    keywords: Mapping[str, object]  # of `loss`
    contrast: str | None  # of its summary
    effect_column: str  # in that summary
    meaning: str

    @classmethod
    def of_contrast(cls, contrast: Contrast) -> Self:
        meaning = (
            f"How much likelier the steer makes the wanted replies ({len(contrast.wanted)}) than the others "
            f"({len(contrast.unwanted)}), in nats a token."
        )
        return cls(
            prompts=contrast.prompts,
            rows=contrast.rows(),
            keywords={"labels": {WANTED: contrast.labels}},
            contrast=WANTED,
            effect_column="effect",
            meaning=meaning,
        )

    @classmethod
    async def of_plain_replies(cls, client: sl.AsyncClient, *, is_chat: bool) -> Self:
        """Takes the model's own greedy replies, as their very tokens, so that without a steer none is mispredicted."""
        questions = [prompt_of(text, is_chat=is_chat) for text in (_QUESTIONS if is_chat else _OPENINGS)]
        table = await client.complete(questions, max_tokens=_PLAIN_TOKENS, temperature=0)
        prompts = []
        for asked, replied in table.sort("row").select("prompt_ids", "token_ids").rows():
            whole = [*asked, *replied]
            prompts.append(sl.Prompt(token_ids=whole, spans={"reply": (len(asked), len(whole))}))
        meaning = (
            f"The share of the tokens in {len(prompts)} plain replies that the steer would change. "
            "Give two lists of examples to measure which way it pushes."
        )
        return cls(
            prompts=prompts,
            rows=[row_of(prompt) for prompt in prompts],
            keywords={"per_token": True},
            contrast=None,
            effect_column="mispredicted",
            meaning=meaning,
        )
