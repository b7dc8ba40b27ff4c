"""The served model's own logprobs of texts, on which the default judge and fluency both rest."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steerline.methods.common import Job, corpus_of
from steerline.runner.runner import Runner
from steerline_data.cases import Cases
from steerline_data.prompt import Prompt
from steerline_data.specs import LossSpec


async def logprobs(runner: Runner, prompts: Sequence[Prompt], on: str) -> list[NDArray[np.float64]]:
    """Returns the logprobs of each prompt's tokens at the positions `on`, as [tokens]."""
    if not prompts:
        return []
    corpus = await corpus_of(prompts, {}, scored=False)
    spec = LossSpec(Cases(), on=on, per_token=True)
    tokens = await Job(runner, spec, corpus, None, {}).to_frame("loss", None)
    by_prompt = tokens.sort("row", "position").partition_by("row")
    return [of_prompt["logprob"].to_numpy() for of_prompt in by_prompt]


def opening(text: str, characters: int) -> str:
    """Returns the start of a text that has no space around it, cut before a word unless that loses half of it."""
    if len(text) <= characters:
        return text
    last_space = text.rfind(" ", characters // 2, characters + 1)
    return text[: characters if last_space < 0 else last_space].rstrip()
