"""Sweep: every prompt's scores under every case, and under the baseline."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions
from steerline_data.specs import SweepSpec
from steerline_server import metrics
from steerline_server.calls.cases import CaseRun, Experiment, in_messages, run_cases
from steerline_server.calls.common import Backend, Progress, Request, Row, key_columns, prepare
from steerline_server.calls.noise import Noise, push_effects_column
from steerline_server.calls.score import LOW_MASS, Scores, low_mass_warning, score_columns
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.scheduling.chunks import Usage

_ROW_BYTES = 128  # of the table, less its names and what it has for each choice


async def sweep(backend: Backend, request: Request, spec: SweepSpec, usage: Usage) -> AsyncGenerator[Progress]:
    experiment = await asyncio.to_thread(Experiment, backend, request, spec.cases)
    rows, items = await asyncio.to_thread(_items, backend, request.for_saes_of(spec.steers), experiment, spec)
    labels = experiment.labels
    label_bytes = labels.nbytes // len(labels)
    warn = _Warnings(backend, labels)

    def case_bytes(index: int) -> int:
        return int(_ROW_BYTES + label_bytes + len(rows[index].id) + 16 * len(rows[index].choices))

    done = 0
    results = run_cases(backend, items, [experiment.pushes] * len(items), usage)
    async with aclosing(in_messages(backend, results, case_bytes)) as stream:
        async for runs in stream:
            with metrics.stage("table"):
                table, warnings = _table(runs, rows, labels, spec, warn)
            for warning in warnings:
                yield Progress(None, done, warning)
            done += sum(run.cases.stop == len(labels) for run in runs)
            yield Progress(table, done)


def _table(
    runs: list[CaseRun], rows: list[Row], labels: pa.Table, spec: SweepSpec, warn: "_Warnings"
) -> tuple[pa.Table, list[str]]:
    scores = [Scores.of(rows[run.item], run.output) for run in runs]
    cases = [np.arange(run.cases.start, run.cases.stop) for run in runs]
    hidden = [(own > 0) & (not spec.logprobs) for own in cases]  # the rows that have no logprobs
    warnings: list[str] = []
    for run, its_scores, its_hidden in zip(runs, scores, hidden, strict=True):
        warnings += warn(rows[run.item], run.output, its_scores, run.cases.start, its_hidden)
    named = labels.take(np.concatenate(cases))
    columns = {
        **key_columns([rows[run.item] for run in runs], list(map(len, cases))),
        **dict(zip(named.column_names, named.columns, strict=True)),
        **score_columns(scores, np.concatenate(hidden)),
        "kl": _kl_column([run.output.of(ChoiceLogprobs).kl for run in runs], len(named)),
    }
    table = pa.table(columns, schemas.SWEEP)
    if noises := [run.noise for run in runs if run.noise is not None]:
        table = _with_noise(table, [rows[run.item] for run in runs], scores, noises)
    return table, warnings


def _with_noise(table: pa.Table, rows: list[Row], scores: list[Scores], noises: list[Noise]) -> pa.Table:
    """Adds the pushes' columns. Each list has one entry for each run of the table."""
    on_probability = []
    on_expected = []
    for row, own, noise in zip(rows, scores, noises, strict=True):
        pushed = own.pushed(noise.logprobs, row.values)
        changes = [one.first_probability - own.first_probability for one in pushed]
        on_probability.append(push_effects_column(np.stack(changes, axis=1)))
        if own.expected is None:
            on_expected.append(pa.nulls(len(own.probs), schemas.PUSH_EXPECTED.type))
        else:
            changes = [one.expected - own.expected for one in pushed if one.expected is not None]
            on_expected.append(push_effects_column(np.stack(changes, axis=1)))
    table = table.append_column(schemas.PUSH_EFFECTS, pa.concat_arrays(on_probability))
    table = table.append_column(schemas.PUSH_EXPECTED, pa.concat_arrays(on_expected))
    return table.append_column(schemas.PUSH_KL, _kl_column([noise.kl for noise in noises], len(table)))


def _kl_column(kls: list[NDArray[np.float64] | None], length: int) -> pa.Array:
    """From each run's [cases, 1]. Either all of them have a KL or none has."""
    known = [kl[:, 0] for kl in kls if kl is not None]
    return pa.array(np.concatenate(known)) if known else pa.nulls(length, pa.float64())


class _Warnings:
    """One for a baseline whose choices hold little of the probability, and one for a case that takes it from them."""

    def __init__(self, backend: Backend, labels: pa.Table) -> None:
        self._backend, self._labels = backend, labels
        self._baseline_mass = 0.0
        self._of_baseline = self._of_case = False

    def __call__(
        self, row: Row, output: Output, scores: Scores, start: int, hidden: NDArray[np.bool_]
    ) -> Iterator[str]:
        if start == 0:
            self._baseline_mass = scores.mass[0]
            if not self._of_baseline and (warning := low_mass_warning(self._backend, row, output, scores)):
                self._of_baseline = True
                yield warning
        # Where the baseline is low already, only a further collapse is the steer's doing.
        bar = LOW_MASS if self._baseline_mass >= LOW_MASS else self._baseline_mass / 10
        mass = np.where(hidden, np.inf, scores.mass)
        if not self._of_case and mass.min() < bar:
            self._of_case = True
            name = self._labels["case"][start + int(mass.argmin())].as_py()
            yield (
                f"{row}: under {name!r}, the choices hold only {mass.min():.2g} of the probability "
                f"({self._baseline_mass:.2g} unsteered), so their probs mean little; check the `mass` column, and "
                "lower alpha"
            )


def _items(backend: Backend, request: Request, experiment: Experiment, spec: SweepSpec) -> tuple[list[Row], list[Item]]:
    rows, items = list(prepare(backend, request, need_choices=True)), []
    kl = spec.logprobs and "kl" in backend.model.readouts
    for row in rows:
        with error_context(str(row)):
            if len(row.choices) == 1 and not spec.logprobs:
                raise SteerlineError(
                    "one choice's probs is always 1, so it needs the logprobs; leave --no-logprobs out"
                )
            check = partial(Positions.check, length=len(row.context), continued=max(map(len, row.choices)) > 1)
            choices = Choices(row.choices, logits_suffice=not spec.logprobs, kl=kl)
            items.append(Item(row.context, experiment.for_row(row, check), (choices,)))
    return rows, items
