"""From a spec's cases to the edits that each prompt runs under."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

import pyarrow as pa

from steerline_data import schemas
from steerline_data.cases import Cases, NamedCase
from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions, Spans
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.noise import from_the_start, pushes_for
from steerline_server.calls.prompts import CheckedPrompt, bound_case
from steerline_server.engines.edits.edit import Case, CaseList
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.limits import OverLimit

_MOST_BOUND_CASES = 1 << 20  # in all of a call's lists of cases, of which there is one for each way that spans lie


class _MadeCases:
    """The baseline and the cases as edits, each with the background. Nothing in it depends on a prompt."""

    def __init__(self, backend: Backend, cases: Cases, request: Request) -> None:
        resolver = request.resolver
        layers = backend.model.layers
        layers_of = cases.meaning_of_all(backend.model.by_layer, layers, resolver.layers)
        per_site = backend.limits.steers_per_layer
        counted = "steers in the grid" if cases.is_grid else "cases"
        backend.limits.check("sweep_grid", cases.count(layers, layers_of), counted, "split it")
        with error_context("background"):
            background = make_case(cases.background, resolver, per_site)

        # Each of the steers' distinct positions, with the first case that has it, which an error then names.
        self.named_in = {edit.positions: "background" for edit in background}
        made: list[Case] = []
        self.prompted: dict[int, Case] = {}  # the cases that have a system prompt, by their places
        labels = []
        for case in cases.expanded(layers, layers_of):
            request.check_cancelled()
            subject = f"case {case.name!r}"
            with error_context(subject):
                edits = make_case(case.steers, resolver, per_site, background)
            if case.system is None:
                made.append(edits)
                for steer in case.steers:
                    self.named_in.setdefault(steer.parsed_positions(), subject)
            else:  # it runs on other tokens, and the baseline keeps its place in the list
                self.prompted[len(made)] = edits
                made.append(background)
            labels.append({**case.columns(), **_sae_columns(case, resolver)})
        self.labels = pa.Table.from_pylist(labels, schemas.CASE)
        self.pushes = pushes_for(
            backend.model, [from_the_start(case) if place in self.prompted else case for place, case in enumerate(made)]
        )
        self.cases = CaseList(self.pushes.among(made) if self.pushes else made)


class _SharedCases:
    """Cases that the first call to need them makes, while any others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: _MadeCases | None = None

    def get(self, backend: Backend, cases: Cases, request: Request) -> _MadeCases:
        with self._lock:
            if self._made is None:
                self._made = _MadeCases(backend, cases, request)
            return self._made


# A job's calls all have the same cases, and overlap. So the cases are kept for as long as any call that has them.
# The key has the cases pickled, since equality overlooks their order and the sign of a zero, which the table shows.
_IN_USE: WeakValueDictionary[tuple[VectorResolver, bytes], _SharedCases] = WeakValueDictionary()


class Experiment:
    """One call's cases, and the columns that describe them."""

    def __init__(self, backend: Backend, cases: Cases, request: Request) -> None:
        key = (request.resolver, pickle.dumps(cases))
        self._shared = _IN_USE.setdefault(key, _SharedCases())  # which lives as long as this refers to it
        self._made = self._shared.get(backend, cases, request)
        self.labels = self._made.labels  # with a row for each case, the baseline first
        self.pushes = self._made.pushes
        # By what the steers' distinct positions become in a prompt. Those that name no span stay as they are.
        self._lists = {tuple(self._made.named_in): self._made.cases}

    @property
    def label_bytes(self) -> int:
        """The mean size of a row of `labels`."""
        return int(self.labels.nbytes // len(self.labels))

    def cases_for(self, prompt: CheckedPrompt, check: Callable[[Positions], None]) -> CaseList:
        """Returns the cases with the prompt's spans put in, once `check` has passed each steer's positions.

        Prompts whose spans lie alike get the same list, and so share their work.
        """
        if prompt.case:
            raise SteerlineError("prompts cannot have steers of their own here; give cases, or a background")
        bound = {}
        for positions, subject in self._made.named_in.items():
            with error_context(subject):
                bound[positions] = positions.bound(prompt.spans)
                check(bound[positions])
        key = tuple(bound.values())
        if key not in self._lists:
            if len(self._lists) * len(self._made.cases) > _MOST_BOUND_CASES:
                raise OverLimit("the prompts' spans lie in too many ways for so many cases; send fewer at a time")
            self._lists[key] = self._with_positions(bound)
        return self._lists[key]

    def prompted_case(self, place: int, spans: Spans, check: Callable[[Positions], None]) -> CaseList:
        """Returns a list of one case that has a system prompt, with the spans of its own tokens put in."""
        case = bound_case(self._made.prompted[place], spans)
        for edit in case:
            check(edit.positions)
        return CaseList([case])

    def _with_positions(self, bound: dict[Positions, Positions]) -> CaseList:
        # The background's edits are known by their identity, so each must stay one object in all cases.
        distinct = {id(edit): edit for case in self._made.cases for edit in case}
        # `bound` lacks only the "all" of the pushes that measure a prompted case's noise, which no steer need have.
        moved = {
            identity: replace(edit, positions=bound.get(edit.positions, edit.positions))
            for identity, edit in distinct.items()
        }
        return CaseList(tuple(moved[id(edit)] for edit in case) for case in self._made.cases)


def _sae_columns(case: NamedCase, resolver: VectorResolver) -> dict[str, str | int]:
    """Returns the site and the layer of a case that steers only features, all of SAEs that have those in common."""
    saes = [resolver.sae(steer.sae_name) for steer in case.steers if steer.sae_name]
    if len(saes) < len(case.steers) or len({(sae.site, sae.layer) for sae in saes}) != 1:
        return {}
    return {"site": saes[0].site, "layer": saes[0].layer}
