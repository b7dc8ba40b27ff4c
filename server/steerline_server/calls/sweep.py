"""Sweep: every prompt's scores under every case, and under the baseline."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.cases import PromptedCase
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions
from steerline_data.specs import SweepSpec
from steerline_server import metrics
from steerline_server.calls.cases import CaseRun, in_messages
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.experiment import Experiment
from steerline_server.calls.noise import Noise, push_effects_column
from steerline_server.calls.prompted import Baseline, PromptedRun, check_prompted_size, prompted_runs, run_experiment
from steerline_server.calls.prompts import CheckedPrompt, check_prompts, key_columns
from steerline_server.calls.score import LOW_MASS, Scores, low_mass_warning, score_columns, score_row_bytes
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.scheduling.chunks import Usage

_COLLAPSE = 10  # where the baseline's mass is low already, a case is to blame if it has this many times less


async def sweep(backend: Backend, spec: SweepSpec, request: Request, usage: Usage) -> AsyncGenerator[NextRows]:
    await asyncio.to_thread(check_prompted_size, spec, request)
    experiment = await asyncio.to_thread(Experiment, backend, spec.cases, request)
    prompts = await asyncio.to_thread(check_prompts, backend, spec, request)
    items = await asyncio.to_thread(_items, backend, spec, experiment, prompts)
    baselines = [Baseline(place, item) for place, item in enumerate(items)]
    prompted = await asyncio.to_thread(prompted_runs, backend, spec, request, baselines, partial(_run, experiment))
    labels = experiment.labels
    label_bytes = experiment.label_bytes
    mass_watch = _MassWatch(backend, spec, labels)

    def case_bytes(index: int) -> int:
        return label_bytes + score_row_bytes(prompts[index])

    done = 0
    results = run_experiment(backend, items, prompted, experiment.pushes, usage)
    async with aclosing(in_messages(backend, results, case_bytes)) as stream:
        async for runs in stream:
            with metrics.stage("table"):
                run_prompts = [prompts[run.item] for run in runs]
                scores = [Scores.of(prompt, run.output) for prompt, run in zip(run_prompts, runs, strict=True)]
                table = _table(spec, labels, runs, run_prompts, scores)
                warnings = mass_watch.warnings(runs, run_prompts, scores)
            for warning in warnings:
                yield NextRows(None, done, warning)
            done += sum(run.cases.stop == len(labels) for run in runs)
            yield NextRows(table, done)


def _items(backend: Backend, spec: SweepSpec, experiment: Experiment, prompts: Sequence[CheckedPrompt]) -> list[Item]:
    reads_kl = spec.logprobs and "kl" in backend.model.readouts
    items = []
    for prompt in prompts:
        with error_context(str(prompt)):
            if len(prompt.choices) == 1 and not spec.logprobs:
                raise SteerlineError(
                    "one choice's probs is always 1, so it needs the logprobs; leave --no-logprobs out"
                )
            cases = experiment.cases_for(prompt, partial(_check_steer, prompt=prompt))
        choices = Choices(prompt.choices, logits_suffice=not spec.logprobs, kl=reads_kl)
        items.append(Item(prompt.context, cases, (choices,)))
    return items


def _run(experiment: Experiment, case: PromptedCase, prompt: CheckedPrompt, baseline: Item) -> PromptedRun:
    """Returns a prompt's run under a case that has a system prompt."""
    cases = experiment.prompted_case(case.place, prompt.spans, partial(_check_steer, prompt=prompt))
    return PromptedRun(case.place, Item(prompt.context, cases, (Choices(prompt.choices),)), aligned=True)


def _check_steer(positions: Positions, prompt: CheckedPrompt) -> None:
    has_long_choice = max(map(len, prompt.choices)) > 1
    positions.check(len(prompt.context), continued=has_long_choice)


def _table(
    spec: SweepSpec, labels: pa.Table, runs: list[CaseRun], prompts: list[CheckedPrompt], scores: list[Scores]
) -> pa.Table:
    """Returns a row for each case of each run. `prompts` and `scores` have an entry for each run."""
    cases = np.concatenate([np.arange(run.cases.start, run.cases.stop) for run in runs])  # [rows]
    hidden = None if spec.logprobs else cases > 0  # the baseline always has its logprobs
    case_labels = labels.take(cases)
    columns = {
        **key_columns(prompts, [len(run.cases) for run in runs]),
        **dict(zip(case_labels.column_names, case_labels.columns, strict=True)),
        **score_columns(scores, hidden),
        "kl": _kl_column([run.output.of(ChoiceLogprobs).kl for run in runs], len(cases)),
    }
    table = pa.table(columns, schemas.SWEEP)
    if noises := [run.noise for run in runs if run.noise is not None]:
        return _with_noise(table, prompts, scores, noises)
    return table


def _with_noise(table: pa.Table, prompts: list[CheckedPrompt], scores: list[Scores], noises: list[Noise]) -> pa.Table:
    """Adds the pushes' columns. Each list has one entry for each run of the table."""
    on_probability = []
    on_expected = []
    for prompt, unpushed, noise in zip(prompts, scores, noises, strict=True):
        after_pushes = unpushed.pushed(noise.logprobs, prompt.values)
        changes = [pushed.first_probability - unpushed.first_probability for pushed in after_pushes]
        on_probability.append(push_effects_column(np.stack(changes, axis=1)))
        if unpushed.expected is None:
            on_expected.append(pa.nulls(unpushed.case_count, schemas.PUSH_EXPECTED.type))
        else:
            changes = [pushed.expected - unpushed.expected for pushed in after_pushes if pushed.expected is not None]
            on_expected.append(push_effects_column(np.stack(changes, axis=1)))
    table = table.append_column(schemas.PUSH_EFFECTS, pa.concat_arrays(on_probability))
    table = table.append_column(schemas.PUSH_EXPECTED, pa.concat_arrays(on_expected))
    return table.append_column(schemas.PUSH_KL, _kl_column([noise.kl for noise in noises], len(table)))


def _kl_column(kls: list[NDArray[np.float64] | None], length: int) -> pa.Array:
    """Joins each run's [cases, 1]. Either all of them have a KL or none has."""
    known = [kl[:, 0] for kl in kls if kl is not None]
    return pa.array(np.concatenate(known)) if known else pa.nulls(length, pa.float64())


class _MassWatch:
    """Warns once of a baseline whose choices hold little of the probability, and once of a case that takes it away."""

    def __init__(self, backend: Backend, spec: SweepSpec, labels: pa.Table) -> None:
        self._backend = backend
        self._labels = labels
        self._cases_have_mass = spec.logprobs
        self._baseline_mass = 0.0  # of the prompt at hand
        self._warned_of_baseline = False
        self._warned_of_case = False

    def warnings(self, runs: list[CaseRun], prompts: list[CheckedPrompt], all_scores: list[Scores]) -> list[str]:
        """Takes the call's runs in order, with each one's prompt and scores, and returns any new warnings."""
        warnings = []
        for run, prompt, scores in zip(runs, prompts, all_scores, strict=True):
            if run.cases.start == 0:
                self._baseline_mass = scores.mass[0]
                if warning := self._of_baseline(run, prompt, scores):
                    warnings.append(warning)
            if warning := self._of_case(run, prompt, scores):
                warnings.append(warning)
        return warnings

    def _of_baseline(self, run: CaseRun, prompt: CheckedPrompt, scores: Scores) -> str:
        if self._warned_of_baseline:
            return ""
        warning = low_mass_warning(self._backend, prompt, run.output, scores)
        self._warned_of_baseline = bool(warning)
        return warning

    def _of_case(self, run: CaseRun, prompt: CheckedPrompt, scores: Scores) -> str:
        if self._warned_of_case or not self._cases_have_mass:
            return ""
        least_usual = LOW_MASS if self._baseline_mass >= LOW_MASS else self._baseline_mass / _COLLAPSE
        lowest = int(scores.mass.argmin())
        if scores.mass[lowest] >= least_usual:
            return ""
        self._warned_of_case = True
        name = self._labels["case"][run.cases[lowest]].as_py()
        return (
            f"{prompt}: under {name!r}, the choices hold only {scores.mass[lowest]:.2g} of the probability "
            f"({self._baseline_mass:.2g} unsteered), so their probs mean little; check the `mass` column, and "
            "lower alpha"
        )
