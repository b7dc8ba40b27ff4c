"""Score: the probability of each choice."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_server.calls.common import Backend, Request, Row, key_columns, prepare
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.scheduling.chunks import Usage

LOW_MASS = 0.01


@dataclass(frozen=True)
class Scores:
    """One prompt's scores. The first axis is the case."""

    probs: NDArray[np.float64]
    logprobs: NDArray[np.float64]
    mass: NDArray[np.float64]
    expected: NDArray[np.float64] | None

    @classmethod
    def of(cls, row: Row, output: Output) -> "Scores":
        return cls.from_logprobs(row.checked(output).of(ChoiceLogprobs).logprobs, row.values)

    @classmethod
    def from_logprobs(cls, logprobs: NDArray[np.float64], values: Sequence[float] | None) -> "Scores":
        total = np.logaddexp.reduce(logprobs, axis=1)
        probs = np.exp(logprobs - total[:, None])
        expected = None if values is None else probs @ np.array(values)
        return cls(probs, logprobs, np.exp(np.minimum(total, 0)), expected)

    @property
    def first_probability(self) -> NDArray[np.float64]:
        """What the summary of a sweep without values compares. A lone choice's is among all tokens."""
        return self.mass if self.probs.shape[1] == 1 else self.probs[:, 0]

    @property
    def log_odds(self) -> NDArray[np.float64]:
        """What the summary of a patch compares: the first choice against the others or, if it is alone, its logprob."""
        first, others = self.logprobs[:, 0], self.logprobs[:, 1:]
        odds: NDArray[np.float64] = first - np.logaddexp.reduce(others, axis=1) if others.size else first
        return odds

    def pushed(self, changes: NDArray[np.float64], values: Sequence[float] | None) -> list["Scores"]:
        """These scores after each push, from the `changes` [cases, pushes, choices] that it made to the logprobs."""
        return [Scores.from_logprobs(self.logprobs + change, values) for change in changes.swapaxes(0, 1)]


def score_columns(parts: Sequence[Scores], hidden: NDArray[np.bool_] | None = None) -> dict[str, pa.Array]:
    """A row for each case of each part. The logprobs and mass of those that are `hidden` are null."""
    cases = [len(one.probs) for one in parts]
    choices = np.repeat([one.probs.shape[1] for one in parts], cases)
    hidden = np.zeros(len(choices), bool) if hidden is None else hidden
    probs, logprobs = (np.concatenate([getattr(one, name).ravel() for one in parts]) for name in ("probs", "logprobs"))
    ends, shown = (np.concatenate([[0], its.cumsum()]).astype(np.int32) for its in (choices, choices * ~hidden))
    expected = np.concatenate([one.mass if one.expected is None else one.expected for one in parts])
    return {
        "probs": pa.ListArray.from_arrays(ends, probs),
        "logprobs": pa.ListArray.from_arrays(shown, logprobs[np.repeat(~hidden, choices)], mask=pa.array(hidden)),
        "mass": pa.array(np.concatenate([one.mass for one in parts]), mask=hidden),
        "expected": pa.array(expected, mask=np.repeat([one.expected is None for one in parts], cases)),
    }


async def score(backend: Backend, request: Request, usage: Usage) -> tuple[list[Row], pa.Table, str]:
    """The prompts as checked, their score table, and a warning or ''."""
    rows = await asyncio.to_thread(list, prepare(backend, request, need_choices=True))
    items = (Item(row.context, CaseList([row.case]), (Choices(row.choices),)) for row in rows)
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        outputs = [output async for some in stream for output in some]
    return rows, *score_table(backend, rows, outputs)


def score_table(backend: Backend, rows: Sequence[Row], outputs: Sequence[Output]) -> tuple[pa.Table, str]:
    scores = [Scores.of(row, output) for row, output in zip(rows, outputs, strict=True)]
    columns = key_columns(rows, 1) | score_columns(scores)
    warnings = (low_mass_warning(backend, *each) for each in zip(rows, outputs, scores, strict=True))
    return pa.table(columns, schemas.SCORE), next(filter(None, warnings), "")


def low_mass_warning(backend: Backend, row: Row, output: Output, scores: Scores) -> str:
    top_token = output.of(ChoiceLogprobs).top_token
    if scores.mass[0] >= LOW_MASS or top_token is None:
        return ""
    return (
        f"{row}: the choices hold only {scores.mass[0]:.2g} of the probability, and the model would have said "
        f"{backend.tokenizer.text(top_token)!r}; check their spelling and leading space, and the `mass` column"
    )
