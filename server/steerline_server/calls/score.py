"""Score: the probability of each choice."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.specs import ScoreSpec
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts, key_columns
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.scheduling.chunks import Usage

LOW_MASS = 0.01
_ROW_BYTES = 128  # of a table of scores, less its names and what it has for each choice
_CHOICE_BYTES = 16  # a probability and a logprob


@dataclass(frozen=True)
class Scores:
    """One prompt's scores."""

    probs: NDArray[np.float64]  # [cases, choices]: normalised over the choices
    logprobs: NDArray[np.float64]  # [cases, choices]: over the whole vocabulary
    mass: NDArray[np.float64]  # [cases]
    expected: NDArray[np.float64] | None  # [cases]; None without values

    @classmethod
    def of(cls, prompt: CheckedPrompt, output: Output) -> "Scores":
        return cls.from_logprobs(prompt.checked(output).of(ChoiceLogprobs).logprobs, prompt.values)

    @classmethod
    def from_logprobs(cls, logprobs: NDArray[np.float64], values: Sequence[float] | None) -> "Scores":
        log_mass = np.logaddexp.reduce(logprobs, axis=1)
        probs = np.exp(logprobs - log_mass[:, None])
        expected = None if values is None else probs @ np.array(values)
        return cls(probs, logprobs, np.exp(np.minimum(log_mass, 0)), expected)

    @property
    def case_count(self) -> int:
        return len(self.probs)

    @property
    def choice_count(self) -> int:
        return int(self.probs.shape[1])

    @property
    def first_probability(self) -> NDArray[np.float64]:
        """What the summary of a sweep without values compares. A lone choice's is among all tokens."""
        return self.mass if self.choice_count == 1 else self.probs[:, 0]

    @property
    def log_odds(self) -> NDArray[np.float64]:
        """What the summary of a patch compares: the first choice against the others or, if it is alone, its logprob."""
        odds: NDArray[np.float64] = self.logprobs[:, 0]
        if self.choice_count > 1:
            odds = odds - np.logaddexp.reduce(self.logprobs[:, 1:], axis=1)
        return odds

    def pushed(self, changes: NDArray[np.float64], values: Sequence[float] | None) -> list["Scores"]:
        """Returns these scores after each push, from the `changes` [cases, pushes, choices] in the logprobs."""
        return [Scores.from_logprobs(self.logprobs + change, values) for change in changes.swapaxes(0, 1)]


class ScoreResults(NamedTuple):
    prompts: Sequence[CheckedPrompt]
    table: pa.Table  # with a row for each prompt
    warning: str  # or ''


async def score(backend: Backend, spec: ScoreSpec, request: Request, usage: Usage) -> ScoreResults:
    prompts = await asyncio.to_thread(check_prompts, backend, spec, request)
    items = (Item(prompt.context, CaseList([prompt.case]), (Choices(prompt.choices),)) for prompt in prompts)
    outputs = []
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for ready in stream:
            outputs += ready
    return score_results(backend, prompts, outputs)


def score_results(backend: Backend, prompts: Sequence[CheckedPrompt], outputs: Sequence[Output]) -> ScoreResults:
    """Takes an output of one case for each prompt."""
    all_scores = []
    warning = ""
    for prompt, output in zip(prompts, outputs, strict=True):
        scores = Scores.of(prompt, output)
        all_scores.append(scores)
        warning = warning or low_mass_warning(backend, prompt, output, scores)
    table = pa.table(key_columns(prompts, 1) | score_columns(all_scores), schemas.SCORE)
    return ScoreResults(prompts, table, warning)


def score_columns(parts: Sequence[Scores], hidden: NDArray[np.bool_] | None = None) -> dict[str, pa.Array]:
    """Returns columns with a row for each case of each part. Where `hidden` [rows], logprobs and mass are null."""
    case_counts = [part.case_count for part in parts]
    choice_counts = np.repeat([part.choice_count for part in parts], case_counts)  # [rows]
    if hidden is None:
        hidden = np.zeros(len(choice_counts), bool)
    probs = np.concatenate([part.probs.ravel() for part in parts])  # [every row's choices]
    logprobs = np.concatenate([part.logprobs.ravel() for part in parts])
    shown_logprobs = logprobs[np.repeat(~hidden, choice_counts)]
    shown_counts = np.where(hidden, 0, choice_counts)
    expected = [np.zeros(part.case_count) if part.expected is None else part.expected for part in parts]
    without_values = np.repeat([part.expected is None for part in parts], case_counts)
    return {
        "probs": pa.ListArray.from_arrays(_offsets(choice_counts), probs),
        "logprobs": pa.ListArray.from_arrays(_offsets(shown_counts), shown_logprobs, mask=pa.array(hidden)),
        "mass": pa.array(np.concatenate([part.mass for part in parts]), mask=hidden),
        "expected": pa.array(np.concatenate(expected), mask=without_values),
    }


def score_row_bytes(prompt: CheckedPrompt) -> int:
    """Estimates one row of the prompt's scores in a table, less any names of its case."""
    return _ROW_BYTES + len(prompt.id) + _CHOICE_BYTES * len(prompt.choices)


def low_mass_warning(backend: Backend, prompt: CheckedPrompt, output: Output, scores: Scores) -> str:
    """Returns a warning if the choices hold little of the probability in the first case, or else ''."""
    top_token = output.of(ChoiceLogprobs).top_token
    if scores.mass[0] >= LOW_MASS or top_token is None:
        return ""
    return (
        f"{prompt}: the choices hold only {scores.mass[0]:.2g} of the probability, and the model would have said "
        f"{backend.tokenizer.text(top_token)!r}; check their spelling and leading space, and the `mass` column"
    )


def _offsets(lengths: NDArray[np.int64]) -> NDArray[np.int32]:
    """Returns where each list of an Arrow column starts, and where the last one stops."""
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
