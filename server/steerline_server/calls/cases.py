"""Running items that have many cases each, and giving their results in order."""

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from steerline_server.calls.common import Backend
from steerline_server.calls.noise import Noise, Pushes
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.logprobs import Logprobs
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.sweeps import case_runs, sweep_groups


class CaseRun(NamedTuple):
    """The results of some consecutive cases of one item."""

    item: int  # its place among the call's items
    cases: range
    output: Output
    noise: Noise | None = None  # in half precision

    def part(self, cases: range) -> "CaseRun":
        """Returns the results of some of its cases."""
        if cases == self.cases:
            return self
        within = slice(cases.start - self.cases.start, cases.stop - self.cases.start)
        noise = None if self.noise is None else self.noise.of_cases(within)
        return CaseRun(self.item, cases, self.output.of_cases(within), noise)


async def run_cases(
    backend: Backend, items: Sequence[Item], pushes: Sequence[Pushes | None], usage: Usage
) -> AsyncGenerator[list[CaseRun]]:
    """Yields the items' results in order. An item's `pushes` are among its cases, and come back as their noise."""
    taker = _PushTaker()
    async with aclosing(_in_order(backend, items, usage)) as stream:
        async for runs in stream:
            ready = []
            for run in runs:
                item_pushes = pushes[run.item]
                if item_pushes is None:
                    ready.append(run)
                elif without_pushes := taker.take(run, item_pushes):
                    ready.append(without_pushes)
            yield ready


class _PushTaker:
    """Takes the pushes out of runs that come in order.

    With three pushes, the cases [baseline, a, b] run as [baseline, p1, p2, p3, a, b]. Were those computed as the runs
    0:3 and 3:6, the first would be held back, and the second would become the cases 0:3, without the pushes.
    """

    def __init__(self) -> None:
        self._held: list[Output] = []  # the first runs of the item at hand, until all of its pushes are in
        self._leading = Output(())  # of its baseline and its pushes

    def take(self, run: CaseRun, pushes: Pushes) -> CaseRun | None:
        """Returns the run with its noise, or None if it is held back."""
        push_count = len(pushes.cases)
        after_pushes = 1 + push_count
        output = run.output
        if run.cases.start < after_pushes:
            self._held.append(output)
            if run.cases.stop < after_pushes:
                return None
            so_far = Output.joined(self._held)
            self._held = []
            self._leading = so_far.of_cases(slice(after_pushes))
            baseline = so_far.of_cases(slice(1))
            output = Output.joined([baseline, so_far.of_cases(slice(after_pushes, None))])
        cases = range(max(run.cases.start - push_count, 0), run.cases.stop - push_count)
        noise = pushes.noise(self._leading.of(Logprobs), slice(cases.start, cases.stop))
        return CaseRun(run.item, cases, output, noise)


class _Sent(NamedTuple):
    item: int
    cases: range


async def _in_order(backend: Backend, items: Sequence[Item], usage: Usage) -> AsyncGenerator[list[CaseRun]]:
    """Yields results item after item, though a group of items is computed some cases at a time."""
    sent: deque[_Sent] = deque()  # what each output that is still to come is for
    held: dict[int, list[CaseRun]] = defaultdict(list)  # by item, until the items before it are done
    items_done = 0
    async with aclosing(backend.scheduler.run(_parts(backend, items, sent), usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                index, cases = sent.popleft()
                if cases.start and items[index].compares_with_first_case:  # the first case then leads every run
                    output = output.of_cases(slice(1, None))
                held[index].append(CaseRun(index, cases, output))
            ready = []
            while items_done in held:
                run = _joined(held.pop(items_done))
                ready.append(run)
                if run.cases.stop == len(items[items_done].cases):
                    items_done += 1
            yield ready


def _parts(backend: Backend, items: Sequence[Item], sent: deque[_Sent]) -> Iterator[list[Item]]:
    """Yields a group of items under a run of their cases at a time, and notes each part in `sent`."""
    scheduler = backend.scheduler
    costs = scheduler.engine.costs
    most_bytes = scheduler.results.message_bytes()
    for group in sweep_groups(items, costs, scheduler.budget, most_bytes):
        for run in case_runs(items[group.start : group.stop], costs, scheduler.budget, most_bytes):
            sent.extend(_Sent(index, range(run.start, run.stop)) for index in group)
            yield [items[index].with_cases(run) for index in group]


def _joined(runs: Sequence[CaseRun]) -> CaseRun:
    """Joins consecutive runs of one item, since a table costs some work for each run."""
    if len(runs) == 1:
        return runs[0]
    cases = range(runs[0].cases.start, runs[-1].cases.stop)
    return CaseRun(runs[0].item, cases, Output.joined([run.output for run in runs]))


async def in_messages(
    backend: Backend, stream: AsyncGenerator[list[CaseRun]], case_bytes: Callable[[int], int]
) -> AsyncGenerator[list[CaseRun]]:
    """Cuts and joins the runs into lists whose table fits a message. A case of an item takes `case_bytes` there."""
    results = backend.scheduler.results
    async with aclosing(stream):
        async for runs in stream:
            held: list[CaseRun] = []
            held_bytes = 0
            for run in runs:
                bytes_per_case = case_bytes(run.item)
                rest = run.cases
                while rest:
                    fitting = max((results.message_bytes() - held_bytes) // bytes_per_case, 1)
                    part = run.part(rest[:fitting])
                    rest = rest[fitting:]
                    held.append(part)
                    held_bytes += bytes_per_case * len(part.cases)
                    if held_bytes + bytes_per_case > results.message_bytes():
                        yield held
                        held = []
                        held_bytes = 0
            if held:
                yield held
