"""The cases that have a system prompt. Their tokens are not the baseline's, so each runs as an item of its own.

An engine gives a KL only between the cases of one item. So such a case's last states, from which the head predicts,
are read and then patched into the baseline's item. That item's KL is exactly the case's.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.cases import MOST_PROMPTED_RUNS, PromptedCase
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import positions_at
from steerline_data.prompt import Prompt
from steerline_data.prompted_size import MOST_PROMPTED_BYTES, PromptedSize
from steerline_data.specs import CasesSpec
from steerline_server.calls.cases import CaseRun, run_cases
from steerline_server.calls.common import Backend, Request, prompt_name
from steerline_server.calls.noise import Pushes
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.from_steers import in_order
from steerline_server.engines.edits.operators import Patch
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.base import last_output
from steerline_server.engines.readouts.logprobs import Logprobs
from steerline_server.engines.readouts.states import Activations, States, StateValues
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage


@dataclass(frozen=True)
class PromptedRun:
    """One prompt under one case that has a system prompt."""

    case: int  # its place among the experiment's cases
    item: Item  # of its own tokens, with one case and one readout, which has no KL
    aligned: bool  # whether it predicts the very tokens that the baseline does, so that the two can be compared


class _WholeOutput(NamedTuple):
    logprobs: Logprobs
    states: NDArray[np.float32] | None  # [predictions, hidden], if they were read


class Baseline(NamedTuple):
    """The item that runs a prompt as it was given."""

    prompt: int  # its place in the request
    item: Item


def prompted_runs(
    backend: Backend,
    spec: CasesSpec,
    request: Request,
    baselines: Sequence[Baseline],
    make_run: Callable[[PromptedCase, CheckedPrompt, Item], PromptedRun],
) -> list[list[PromptedRun]]:
    """Returns each baseline's runs under the cases that have a system prompt.

    `make_run` is given the case, the prompt under its system prompt, and the baseline's item.
    """
    by_system = _prompts_by_system(backend, spec, request)
    cases = spec.cases.prompted
    all_runs = []
    for baseline in baselines:
        runs = []
        for case in cases:
            prompt = by_system[case.system][baseline.prompt]
            with error_context(f"{prompt}: case {case.name!r}"):
                runs.append(make_run(case, prompt, baseline.item))
        _check_states_fit(backend, baseline.item, runs)
        all_runs.append(runs)
    return all_runs


def _prompts_by_system(backend: Backend, spec: CasesSpec, request: Request) -> dict[str, list[CheckedPrompt]]:
    """Returns the request's prompts as each system prompt of the spec's cases makes them."""
    checked: dict[str, list[CheckedPrompt]] = {}
    for case in spec.cases.prompted:
        if case.system in checked:
            continue
        chats = []
        with error_context(f"case {case.name!r}"):
            for row, prompt in zip(request.rows, request.prompts, strict=True):
                with error_context(prompt_name(row, prompt.id)):
                    if not isinstance(prompt, Prompt):
                        raise SteerlineError("an encoding cannot take a system prompt; send the chat's messages")
                    chats.append(prompt.with_system(case.system))
            checked[case.system] = check_prompts(backend, spec, replace(request, prompts=chats))
    return checked


def check_prompted_size(spec: CasesSpec, request: Request) -> None:
    """Refuses a call whose runs under system prompts are too many or too long. It tokenises nothing."""
    runs = len(request.prompts) * len(spec.cases.prompted)
    if runs > MOST_PROMPTED_RUNS:
        raise OverLimit(
            f"{runs} runs under system prompts are over the limit of {MOST_PROMPTED_RUNS}; send fewer prompts at a time"
        )
    size = PromptedSize(spec)
    total = sum(size.of(prompt) for prompt in request.prompts if isinstance(prompt, Prompt))
    if total > MOST_PROMPTED_BYTES:
        raise OverLimit(
            f"{total} bytes of chats under system prompts are over the limit of {MOST_PROMPTED_BYTES}; send fewer "
            "prompts at a time, or give fewer system prompts"
        )


async def run_experiment(
    backend: Backend,
    items: Sequence[Item],
    prompted: Sequence[Sequence[PromptedRun]],
    pushes: Pushes | None,
    usage: Usage,
) -> AsyncGenerator[list[CaseRun]]:
    """Yields what `run_cases` does. Each of an item's `prompted` runs takes the place of its case, as a run of one."""
    for group in _groups(backend, items, prompted):
        group_items = items[group.start : group.stop]
        outputs = await _run_prompted(backend, group_items, prompted[group.start : group.stop], usage)
        async with aclosing(run_cases(backend, group_items, [pushes] * len(group), usage)) as stream:
            async for runs in stream:
                ready: list[CaseRun] = []
                for run in runs:
                    in_the_call = run._replace(item=group[run.item])
                    ready += _with_prompted(in_the_call, prompted[in_the_call.item], outputs[run.item])
                yield ready


def _groups(backend: Backend, items: Sequence[Item], prompted: Sequence[Sequence[PromptedRun]]) -> Iterator[range]:
    """Yields runs of items whose prompted cases' states and results fit a chunk. Without such cases, that is all."""
    room = backend.scheduler.results.chunk_bytes()
    start = 0
    held_bytes = 0
    for index, runs in enumerate(prompted):
        size = sum(_with_states(backend, items[index], run).case_bytes for run in runs)
        if held_bytes and held_bytes + size > room:
            yield range(start, index)
            start = index
            held_bytes = 0
        held_bytes += size
    yield range(start, len(items))


def _check_states_fit(backend: Backend, baseline: Item, runs: Sequence[PromptedRun]) -> None:
    """Refuses a prompt whose prompted cases need more states for their KL than a patch may hold."""
    size = sum(_with_states(backend, baseline, run).case_bytes for run in runs)
    backend.limits.check("patch_bytes", size, "bytes of states", "give fewer system prompts, or count fewer tokens")


def _with_states(backend: Backend, baseline: Item, run: PromptedRun) -> Item:
    """Returns the run's item, which also reads its last states if they are needed for a KL."""
    if not run.aligned or not baseline.compares_with_first_case:
        return run.item
    site = last_output(backend.model.layers)
    states = States((site,), _predicting(run.item), Activations(backend.model.width(site)))
    return replace(run.item, readouts=(states, *run.item.readouts))


def _predicting(item: Item) -> Sequence[int]:
    """Returns the positions whose predictions have a KL: those that a loss reads, or else the prompt's last."""
    [readout] = item.readouts
    return readout.positions_read or [len(item.tokens) - 1]


async def _run_prompted(
    backend: Backend, items: Sequence[Item], prompted: Sequence[Sequence[PromptedRun]], usage: Usage
) -> list[dict[int, Output]]:
    """Returns, for each item, the output of each of its prompted cases, by the case's place."""
    runs = [run for item_runs in prompted for run in item_runs]
    baselines = [item for item, item_runs in zip(items, prompted, strict=True) for _ in item_runs]  # one for each run
    own_items = [_with_states(backend, baseline, run) for baseline, run in zip(baselines, runs, strict=True)]
    own_outputs = await _whole_outputs(backend, own_items, usage)

    patched_items = {}  # by the run's place
    for place, own in enumerate(own_outputs):
        if own.states is not None and own.logprobs.is_finite():
            patched_items[place] = _patched(backend, baselines[place], own.states)
    patched_outputs = await _whole_outputs(backend, list(patched_items.values()), usage)

    results = [own.logprobs for own in own_outputs]
    for place, patched in zip(patched_items, patched_outputs, strict=True):
        results[place] = replace(results[place], kl=patched.logprobs.kl_of_cases(slice(1, 2)))
    in_turn = iter(results)
    return [{run.case: Output((next(in_turn),)) for run in item_runs} for item_runs in prompted]


async def _whole_outputs(backend: Backend, items: Sequence[Item], usage: Usage) -> list[_WholeOutput]:
    if not items:
        return []
    results = []
    parts = []  # of the states of the item at hand, whose logprobs come with the last part
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                if states := output.find(StateValues):
                    parts.append(states.values[:, 0])
                if logprobs := output.find(Logprobs):
                    results.append(_WholeOutput(logprobs, np.concatenate(parts) if parts else None))
                    parts = []
    return results


def _patched(backend: Backend, item: Item, states: NDArray[np.float32]) -> Item:
    """Returns the item under two cases: its baseline, and that with these last states, [predictions, hidden]."""
    positions = _predicting(item)
    state_of_position = np.zeros(len(item.tokens), np.int64)
    state_of_position[positions] = np.arange(len(positions))
    patch = Edit(last_output(backend.model.layers), positions_at(positions), Patch(states, state_of_position))
    baseline = item.cases[0]
    return replace(item, cases=CaseList([baseline, in_order([*baseline, patch])]))


def _with_prompted(run: CaseRun, prompted: Sequence[PromptedRun], outputs: Mapping[int, Output]) -> Iterator[CaseRun]:
    """Cuts a run around its prompted cases, and gives each of those its own output."""
    start = run.cases.start
    for own in prompted:
        if own.case not in run.cases:
            continue
        if start < own.case:
            yield run.part(range(start, own.case))
        stand_in = run.part(range(own.case, own.case + 1))
        yield stand_in._replace(output=outputs[own.case], noise=stand_in.noise if own.aligned else None)
        start = own.case + 1
    if start < run.cases.stop:
        yield run.part(range(start, run.cases.stop))
