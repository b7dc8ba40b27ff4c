"""`predict` and `evaluate`, which a probe of states and a probe of an SAE's features have in common."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline.chance import chance_warning
from steerline.probing import examples, matching
from steerline.probing.examples import Column, Examples, Target
from steerline.probing.record import HeldOut, ProbeRecord, Source, scores_table
from steerline_data.errors import ChanceWarning, SteerlineError, error_context
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

ROWS_AT_ONCE = 1024  # of a dump, while a probe reads it
NO_THRESHOLD = (
    "the set has no threshold, which is kept only in a .safetensors file of today's `fit` or `extract`, and only "
    "with its rows as they were fitted"
)


class Place(NamedTuple):
    """Where a probe reads, and how it did there on held-out examples, if that is known."""

    layer: int
    head: int | None
    held_out: HeldOut | None


class Outputs(NamedTuple):
    """What a probe gives for a dump's examples: a margin that is above 0 for the positive side, or a number."""

    places: list[Place]
    values: NDArray[np.float64]  # [examples, places]


class Probe(ABC):
    """Linear probes, one for each layer or head, with their held-out `scores`."""

    metadata: dict[str, str]
    record: ProbeRecord | None

    @abstractmethod
    def _check_reads(self, results: Results) -> None:
        """Refuses a dump of another space than the probe's."""

    @abstractmethod
    def _outputs(self, results: Results) -> Outputs:
        """Applies the probe to each example of a checked dump."""

    @cached_property
    def scores(self) -> "pl.DataFrame":
        """The held-out scores: a row for each layer, or for each head of each."""
        return scores_table(self.record)

    @cached_property
    def doubt(self) -> str:
        """Says so where the held-out scores cannot be told from chance, and is '' otherwise."""
        return chance_warning(self.scores, self.record.examples) if self.record else ""

    def warn_of_chance(self) -> None:
        if self.doubt:
            warnings.warn(self.doubt, ChanceWarning, stacklevel=1)

    def summary(self) -> "pl.DataFrame":
        return self.scores

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        from steerline_data.summaries.plot import plot_summary
        from steerline_data.summaries.summary import summarise

        return plot_summary(summarise(self.scores), path)

    def predict(self, results: Results) -> "pl.DataFrame":
        """Returns a row for each state of a dump and each layer or head, with the dump's kept columns.

        `predicted` says whether the `margin` is above 0, which is the positive side. For `ridge` it is the number, and
        there is no margin. A state at position 0 has neither.
        """
        import polars as pl

        if self.record is None:
            raise SteerlineError(f"{NO_THRESHOLD}; fit it again, or take its AUROC from `evaluate`")
        self._check(results, "predict")
        index = examples.read_index(results)
        usable = examples.clear_of_the_sink(index)
        places, values = self._outputs(results)
        values[~usable] = np.nan

        example_of_row = np.arange(len(index)).repeat(len(places))
        place_of_row = np.tile(np.arange(len(places)), len(index))
        of_examples = index.drop("layer", "site", strict=False)[example_of_row]
        output = pl.Series(values.ravel()).fill_nan(None)
        of_probe = _table_of_places(places)[place_of_row]
        if self.record.metric == "r2":
            of_probe = of_probe.with_columns(predicted=output)
        else:
            of_probe = of_probe.with_columns(margin=output, predicted=output > 0)

        keys = ["row", "id", "position", "token_id"]
        kept = of_examples.drop(keys)
        kept = kept.rename({name: f"{name}_kept" for name in kept.columns if name in of_probe.columns})
        return pl.DataFrame([*of_examples.select(keys), *of_probe, *kept])

    def evaluate(
        self,
        results: Results | Mapping[str, Results],
        target: Column,
        *,
        positive: object = None,
        groups: Column | None = None,
    ) -> "pl.DataFrame":
        """Returns the probe's scores on a dump, or on several by their names, under its own threshold.

        There is a row for each set and layer or head, which `sl.plot` draws. `target` and `groups` are kept columns
        or, for one dump, a value for each prompt. docs/probes.md has the columns.
        """
        import polars as pl

        if not isinstance(results, Mapping):
            self._check_for_scores(results)
            table = self._evaluated("new", results, target, positive, groups)
        elif not results:
            raise SteerlineError("evaluate needs one or more dumps")
        elif len(results) > 1 and not (isinstance(target, str) and isinstance(groups, str | None)):
            raise SteerlineError("for several dumps, target and groups must name columns; capture with labels=")
        else:
            for name, dump in results.items():  # so that no long dump is read before one of another model is refused
                with _about(name):
                    self._check_for_scores(dump)
            tables = []
            for name, dump in results.items():
                with _about(name):
                    tables.append(self._evaluated(str(name), dump, target, positive, groups))
            table = pl.concat(tables)
        if self.record is None:
            warnings.warn(
                f"{NO_THRESHOLD}. So only its AUROC is given, and neither the dump's pooling nor its positive label "
                "could be checked",
                stacklevel=1,
            )
        return table

    def _check(self, results: Results, call: str) -> None:
        examples.check_is_dump(results, call)
        matching.check_same_model(self.metadata, results.manifest)
        self._check_reads(results)
        if self.record:
            dumped = Source.of(results.manifest)
            matching.check_same_pooling(self.record.source, dumped)
            matching.warn_of_differences(self.record.source, dumped)

    def _check_for_scores(self, results: Results) -> None:
        self._check(results, "evaluate")
        input_hash = results.manifest.input_hash
        if self.record and input_hash and input_hash == self.record.source.input_hash:
            warnings.warn(
                "these are the prompts that the probe was fitted to, so its scores are too high", stacklevel=1
            )

    def _evaluated(
        self, name: str, results: Results, target: Column, positive: object, groups: Column | None
    ) -> "pl.DataFrame":
        """Returns the rows of one checked dump."""
        import polars as pl

        tested = Examples.of(results)
        numeric = self.record is not None and self.record.metric == "r2"
        fitted_sides = self.record.sides if self.record else None
        labels = examples.target_as_fitted(tested.column(target), positive, numeric, fitted_sides)
        group_of_example = (tested.groups(groups).rank("dense") - 1).to_numpy().astype(np.int64)

        places, values = self._outputs(results)
        scores = [
            _scores(labels, outputs[tested.usable], group_of_example, place.held_out)
            for place, outputs in zip(places, values.T, strict=True)
        ]
        return _table_of_places(places).select(
            pl.lit(name).alias("set"),
            pl.all(),
            pl.lit(len(tested.table), pl.Int64).alias("states"),
            pl.lit(labels.sides.positive if labels.sides else None, pl.String).alias("positive"),
            *pl.DataFrame(scores, schema=dict.fromkeys(scores[0], pl.Float64)),
        )


def _scores(
    target: Target, outputs: NDArray[np.float64], groups: NDArray[np.int64], held_out: HeldOut | None
) -> dict[str, float | None]:
    """Returns one place's columns of scores. Without `held_out` there is no record, and so no threshold either."""
    from steerline.probing import metrics

    def columns(name: str, estimate: metrics.Estimate, when_held_out: float | None) -> dict[str, float | None]:
        return {
            name: estimate.value,
            f"{name}_low": estimate.low,
            f"{name}_high": estimate.high,
            f"held_out_{name}": when_held_out,
        }

    is_a_number = target.values.dtype != bool  # as it is for `ridge` alone
    if held_out is not None and is_a_number:
        return columns("r2", metrics.r_squared(target.values.astype(np.float64), outputs, groups), held_out.score)
    positive = target.values.astype(bool)
    auroc = metrics.auroc(positive, outputs, groups)
    if held_out is None:
        return columns("auroc", auroc, None)
    accuracy = metrics.balanced_accuracy(positive, outputs, groups)
    return {
        **columns("auroc", auroc, held_out.auroc),
        **columns("balanced_accuracy", accuracy, held_out.balanced_accuracy),
        "predicted_positive": float((outputs > 0).mean()),
    }


def _table_of_places(places: list[Place]) -> "pl.DataFrame":
    """Returns the column `layer` and, for probes of single heads, `head`."""
    import polars as pl

    table = pl.DataFrame({"layer": [place.layer for place in places], "head": [place.head for place in places]})
    return table.drop("head") if places[0].head is None else table


@contextmanager
def _about(name: object) -> Iterator[None]:
    """Puts a set's name in front of any error or warning."""
    subject = f"set {str(name)!r}"
    with error_context(subject), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        warnings.warn(f"{subject}: {warning.message}", warning.category, stacklevel=1)
