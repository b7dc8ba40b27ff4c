"""What an engine gives back for an item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from steerline_server.engines.readouts.base import CaseResult, Result

SomeResult = TypeVar("SomeResult", bound=Result)


@dataclass(frozen=True, slots=True)
class Output:
    results: tuple[Result, ...]  # for each of the item's readouts
    finite_kv: bool = True  # False for a prefill whose batch held a NaN, since it has no result to show that in

    def find(self, kind: type[SomeResult]) -> SomeResult | None:
        """Returns its result of this type, if it has one."""
        for result in self.results:
            if isinstance(result, kind):
                return result
        return None

    def of(self, kind: type[SomeResult]) -> SomeResult:
        """Returns its result of this type."""
        result = self.find(kind)
        if result is None:
            raise LookupError(f"the item had no readout that gives {kind.__name__}")
        return result

    def is_finite(self) -> bool:
        return self.finite_kv and all(result.is_finite() for result in self.results)

    def of_cases(self, run: slice) -> "Output":
        """Returns the output for a run of its cases."""
        return Output(tuple(result.of_cases(run) for result in self._case_results()))

    @classmethod
    def joined(cls, outputs: Sequence["Output"]) -> "Output":
        """Returns one output with the cases of all of these, in turn."""
        joined = []
        by_output = [output._case_results() for output in outputs]
        for readout_results in zip(*by_output, strict=True):
            result_type = type(readout_results[0])
            joined.append(result_type.joined(readout_results))
        return cls(tuple(joined))

    def _case_results(self) -> list[CaseResult]:
        results = [result for result in self.results if isinstance(result, CaseResult)]
        if len(results) < len(self.results):
            raise TypeError("a result that has no entry for each case cannot be cut or joined by cases")
        return results


class BatchOutput(NamedTuple):
    outputs: list[Output]  # for each item
    work: float  # in passes of one token through all layers
