"""What the calls with many cases share: making the cases, and running each prompt under all of them, in order."""

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from steerline_data import schemas
from steerline_data.cases import Cases
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions
from steerline_server.calls.common import Backend, Request, Row
from steerline_server.calls.noise import Noise, Pushes, pushes_for
from steerline_server.engines.edits.edit import Case, CaseList
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.logprobs import Logprobs
from steerline_server.limits import OverLimit
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.sweeps import case_runs, sweep_groups

_MOST_BOUND_CASES = 1 << 20


class CaseRun(NamedTuple):
    """The results of some consecutive cases of one item."""

    item: int
    cases: slice
    output: Output
    noise: Noise | None = None  # in half precision

    def part(self, start: int, stop: int) -> "CaseRun":
        own = slice(start - self.cases.start, stop - self.cases.start)
        noise = None if self.noise is None else self.noise.of_cases(own)
        return CaseRun(self.item, slice(start, stop), self.output.of_cases(own), noise)


class Experiment:
    """The baseline and the cases, each with the background, and the columns that describe them."""

    def __init__(self, backend: Backend, request: Request, spec: Cases) -> None:
        resolver, layers, per_site = request.resolver, backend.model.layers, backend.limits.steers_per_layer
        what = "steers in the grid" if spec.is_grid else "cases"
        backend.limits.check("sweep_grid", spec.count(layers, resolver.layers), what, "split it")
        with error_context("background"):
            background = make_case(spec.background, resolver, per_site)
        self._cases: list[Case] = []
        self._users = {edit.positions: "background" for edit in background}  # the first to have each, for errors
        labels = []
        for case in spec.expanded(layers, resolver.layers):
            request.check_cancelled()
            with error_context(user := f"case {case.name!r}"):
                self._cases.append(make_case(case.steers, resolver, per_site, background))
            for steer in case.steers:
                self._users.setdefault(steer.parsed_positions(), user)
            labels.append(case.columns())
            if saes := [resolver.sae(steer.sae_name) for steer in case.steers if steer.sae_name]:
                alone = len(saes) == len(case.steers) and len({(sae.site, sae.layer) for sae in saes}) == 1
                labels[-1] |= {"site": saes[0].site, "layer": saes[0].layer} if alone else {}
        self.labels = pa.Table.from_pylist(labels, schemas.CASE)
        self.pushes = pushes_for(backend.model, self._cases)
        if self.pushes:
            self._cases = self.pushes.among(self._cases)
        self._bound: dict[tuple[Positions, ...], CaseList] = {tuple(self._users): CaseList(self._cases)}

    def for_row(self, row: Row, check: Callable[[Positions], None]) -> CaseList:
        """With the row's spans put in. Rows whose spans lie alike get the same list, and so share their work."""
        if row.case:
            raise SteerlineError("prompts cannot have steers of their own here; give cases, or a background")
        bound: dict[Positions, Positions] = {}
        for positions, user in self._users.items():
            with error_context(user):
                check(bound.setdefault(positions, row.bound(positions)))
        if (key := tuple(bound.values())) not in self._bound:
            if len(self._bound) * len(self._cases) > _MOST_BOUND_CASES:
                raise OverLimit("the prompts' spans lie in too many ways for so many cases; send fewer at a time")
            edits = {id(edit): edit for case in self._cases for edit in case}
            edits = {key: replace(edit, positions=bound[edit.positions]) for key, edit in edits.items()}
            self._bound[key] = CaseList(tuple(edits[id(edit)] for edit in case) for case in self._cases)
        return self._bound[key]


async def run_cases(
    backend: Backend, items: Sequence[Item], pushes: Sequence[Pushes | None], usage: Usage
) -> AsyncGenerator[list[CaseRun]]:
    """Yields the items' results in order. An item's `pushes` are among its cases, and come back as their noise.

    With three pushes, the cases [baseline, a, b] run as [baseline, p1, p2, p3, a, b]. Were those computed as the runs
    0:3 and 3:6, the first would be held back, and the second would yield the cases 0:3, without the pushes.
    """
    arrived: list[Output] = []  # the first runs of the item at hand, until all of its pushes are in
    leading = Output(())  # of its baseline and its pushes
    async with aclosing(_in_order(backend, items, usage)) as stream:
        async for runs in stream:
            ready = []
            for run in runs:
                own = pushes[run.item]
                if own is None:
                    ready.append(run)
                    continue
                count = len(own.cases)
                cases = slice(max(run.cases.start - count, 0), run.cases.stop - count)
                output = run.output
                if run.cases.start <= count:
                    arrived.append(output)
                    if run.cases.stop <= count:
                        continue
                    so_far = Output.joined(arrived)
                    arrived = []
                    leading = so_far.of_cases(slice(count + 1))
                    output = Output.joined([so_far.of_cases(slice(1)), so_far.of_cases(slice(count + 1, None))])
                ready.append(CaseRun(run.item, cases, output, own.noise(leading.of(Logprobs), cases)))
            yield ready


async def _in_order(backend: Backend, whole: Sequence[Item], usage: Usage) -> AsyncGenerator[list[CaseRun]]:
    """Prompt after prompt, though a group of prompts is computed some cases at a time."""
    scheduler = backend.scheduler
    sent: deque[tuple[int, slice]] = deque()

    def items() -> Iterator[list[Item]]:
        limits = scheduler.engine.costs, scheduler.budget, scheduler.results.message_bytes()
        for group in sweep_groups(whole, *limits):
            for run in case_runs(whole[group.start : group.stop], *limits):
                sent.extend((index, run) for index in group)
                yield [whole[index].with_cases(run) for index in group]

    held: dict[int, list[CaseRun]] = defaultdict(list)  # until the prompts before theirs are done
    done = 0
    async with aclosing(scheduler.run(items(), usage)) as stream:
        async for outputs in stream:
            for output in outputs:
                index, run = sent.popleft()
                held[index].append(CaseRun(index, run, output.of_cases(slice(run.start - run.stop, None))))
            ready = held.pop(done, [])
            while ready and ready[-1].item == done and ready[-1].cases.stop == len(whole[done].cases):
                done += 1
                ready += held.pop(done, [])
            yield ready


async def in_messages(
    backend: Backend, stream: AsyncGenerator[list[CaseRun]], case_bytes: Callable[[int], int]
) -> AsyncGenerator[list[CaseRun]]:
    """Cuts and joins the runs into lists whose table fits a message. A case of an item takes `case_bytes` there."""
    results = backend.scheduler.results
    async with aclosing(stream):
        async for runs in stream:
            held: list[CaseRun] = []
            size = 0
            for run in runs:
                each = case_bytes(run.item)
                start = run.cases.start
                while start < run.cases.stop:
                    fitting = max((results.message_bytes() - size) // each, 1)
                    stop = min(start + fitting, run.cases.stop)
                    held.append(run.part(start, stop))
                    size += each * (stop - start)
                    start = stop
                    if size + each > results.message_bytes():
                        yield held
                        held = []
                        size = 0
            if held:
                yield held
