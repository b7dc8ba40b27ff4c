"""Train: vectors by gradient descent, under which the examples' wanted replies are likely.

The engine gives each text's logprob and its gradient. All else happens here, between the engine's batches.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import NotLearned
from steerline_data.training import TrainSpec
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.train_examples import Example, batches, check_examples, split_examples
from steerline_server.calls.train_objective import Logprobs, objective
from steerline_server.calls.train_optimiser import Adam
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.reply_likelihood import Likelihood, ReplyLikelihood
from steerline_server.errors import NotFinite
from steerline_server.scheduling.chunks import Usage

Rows = NDArray[np.float32]  # [the trained layers, hidden]

_PATIENCE = 3  # how many measurements in a row may fail to lower the held-out loss
# Between two measurements, so many examples are trained on for each that is held out. Two of them make four passes,
# forwards and backwards, to its one, so measuring adds about a quarter to the time.
_TRAINED_PER_HELD_OUT = 2
_FAR_WORSE = 1.5  # a held-out loss of so many times the first has diverged
_EXAMPLES_AT_ONCE = 32  # whose gradients are held before they are summed
_NO_EDITS = CaseList([()])
_DIVERGED = "the loss diverged"


class Step(NamedTuple):
    """The proto's TrainStep describes the fields."""

    step: int
    loss: float | None
    held_out_loss: float | None
    held_out: Sequence[int] = ()


class TrainedRow(NamedTuple):
    """The proto's TrainedRow describes the fields."""

    layer: int
    values: list[float]
    kept_step: int


class _Checkpoint(NamedTuple):
    step: int
    held_out_loss: float
    vectors: Rows


async def train(
    backend: Backend, spec: TrainSpec, wanted: Request, unwanted: Request, usage: Usage
) -> AsyncGenerator[Step | TrainedRow]:
    """Yields each step's losses, and then each layer's vector from the step whose held-out loss was lowest."""
    backend.model.require("gradients")
    layers = spec.trained_layers(backend.model.layers)
    examples = await asyncio.to_thread(check_examples, backend, spec, layers, wanted, unwanted)
    random = np.random.default_rng(spec.seed)
    split = split_examples(examples, spec, random)
    batch_size = min(spec.batch_size, len(split.training))
    steps_between_measurements = math.ceil(_TRAINED_PER_HELD_OUT * len(split.held_out) / batch_size)

    vectors = np.zeros((len(layers), backend.model.hidden), np.float32)
    losses = _Losses(backend, examples, vectors, usage)
    start = _Checkpoint(0, await losses.of(split.held_out, vectors), vectors)
    yield Step(0, None, start.held_out_loss, split.held_out)

    optimiser = None
    best = latest = start
    for step, batch in zip(range(1, spec.steps + 1), batches(split.training, batch_size, random), strict=False):
        loss, gradient = await losses.with_gradient(batch, vectors)
        if optimiser is None:
            optimiser = Adam(losses.typical_norms(batch), backend.model.hidden, spec.learning_rate)
        vectors = optimiser.step(gradient)
        if step % steps_between_measurements and step < spec.steps:
            yield Step(step, loss, None)
            continue
        latest = _Checkpoint(step, await losses.of(split.held_out, vectors), vectors)
        yield Step(step, loss, latest.held_out_loss)
        if latest.held_out_loss < best.held_out_loss:
            best = latest
        elif step - best.step >= _PATIENCE * steps_between_measurements:
            break

    if best is start:
        raise _not_learned(start, latest)
    for layer, row in zip(layers, best.vectors, strict=True):
        yield TrainedRow(layer, row.tolist(), best.step)


def _not_learned(start: _Checkpoint, latest: _Checkpoint) -> NotLearned:
    course = f"it went from {start.held_out_loss:.4g} to {latest.held_out_loss:.4g} in {latest.step} steps"
    if latest.held_out_loss > _FAR_WORSE * start.held_out_loss:
        return NotLearned(f"{_DIVERGED} on the held-out examples: {course}; lower learning_rate")
    return NotLearned(
        f"no step lowered the held-out loss: {course}; give more examples that have something in common, or lower "
        "learning_rate"
    )


class _Losses:
    """Runs examples, which it takes by their numbers, and gives their mean loss."""

    def __init__(self, backend: Backend, examples: Sequence[Example], zero: Rows, usage: Usage) -> None:
        self._scheduler = backend.scheduler
        self._examples = examples
        self._zero = zero
        self._usage = usage
        self._is_paired = len(examples[0]) == 2
        # For each example that has been run without vectors: [sides], and the wanted side's [layers].
        self._unsteered: dict[int, list[float]] = {}
        self._norms: dict[int, NDArray[np.float32]] = {}

    async def of(self, numbers: Sequence[int], vectors: Rows) -> float:
        steered = _logprobs(await self._run(numbers, vectors, with_gradient=False))
        return float(objective(steered, await self._baseline(numbers, steered)).losses.mean())

    async def with_gradient(self, numbers: Sequence[int], vectors: Rows) -> tuple[float, NDArray[np.float64]]:
        """Also returns the loss's gradient by the vectors."""
        loss = 0.0
        gradient = np.zeros(vectors.shape)
        for first in range(0, len(numbers), _EXAMPLES_AT_ONCE):
            some = numbers[first : first + _EXAMPLES_AT_ONCE]
            results = await self._run(some, vectors, with_gradient=True)
            steered = _logprobs(results)
            losses, slopes = objective(steered, await self._baseline(some, steered))
            by_side = np.array([[side.gradient for side in sides] for sides in results])  # [examples, sides, ...]
            loss += float(losses.sum())
            gradient += np.einsum("es,eslh->lh", slopes, by_side)
        return loss / len(numbers), gradient / len(numbers)

    def typical_norms(self, numbers: Sequence[int]) -> NDArray[np.float64]:
        """Returns each layer's norm at the steered positions, from examples that have been run without vectors."""
        norms: NDArray[np.float64] = np.median([self._norms[number] for number in numbers], axis=0).astype(np.float64)
        return norms

    async def _baseline(self, numbers: Sequence[int], steered: Logprobs) -> Logprobs:
        """Returns the logprobs without vectors. The loss of lone examples has no use for them, and gets zeros."""
        if not self._is_paired:
            return np.zeros_like(steered)
        if missing := [number for number in numbers if number not in self._unsteered]:
            await self._run(missing, self._zero, with_gradient=False)
        return np.array([self._unsteered[number] for number in numbers])

    async def _run(self, numbers: Sequence[int], vectors: Rows, with_gradient: bool) -> list[list[Likelihood]]:
        """Returns the result for each side of each example."""
        texts = [text for number in numbers for text in self._examples[number]]
        items = [Item(text.tokens, _NO_EDITS, (ReplyLikelihood(text, vectors, with_gradient),)) for text in texts]
        async with aclosing(self._scheduler.run(items, self._usage, bulk=True)) as stream:
            flat = [output.of(Likelihood) async for outputs in stream for output in outputs]
        if not all(result.is_finite() for result in flat):
            if vectors is self._zero:
                raise NotFinite("the model's own loss or gradient holds NaN or infinity; in float16, use another dtype")
            raise NotFinite(f"{_DIVERGED} to NaN or infinity; lower learning_rate or, in float16, use another dtype")

        sides = len(self._examples[0])
        results = [flat[first : first + sides] for first in range(0, len(flat), sides)]
        if vectors is self._zero:
            for number, of_example in zip(numbers, results, strict=True):
                self._unsteered[number] = [side.logprob for side in of_example]
                self._norms[number] = of_example[0].norms
        return results


def _logprobs(results: Sequence[Sequence[Likelihood]]) -> Logprobs:
    return np.array([[side.logprob for side in sides] for sides in results])
