"""What `circuit` returns."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import polars as pl

from steerline_data.circuits import folder as stored
from steerline_data.circuits.faithfulness import check_runs, faithfulness_by_size
from steerline_data.circuits.folder import Description
from steerline_data.circuits.ranking import DRAWN_EDGES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Circuit:
    """A model's edges in order, and how much of the difference between prompts and sources the first of them carry.

    `edges` has `source`, `target`, `input` and `score`, with the largest absolute score first, or in the order that
    they were given. `runs` has a row for each pair and size, with the measure in three runs: `prompt`, `source` and
    `circuit`.
    """

    edges: pl.DataFrame
    runs: pl.DataFrame
    description: Description

    def __post_init__(self) -> None:
        check_runs(self.runs)

    @cached_property
    def faithfulness(self) -> pl.DataFrame:
        """For each number of `edges`, their `faithfulness` and its 95% interval from `low` to `high`."""
        return faithfulness_by_size(self.runs)

    @property
    def measure(self) -> str:
        return str(self.runs["measure"][0])

    @property
    def pairs(self) -> int:
        return self.runs["row"].n_unique()

    @property
    def is_scored_on_its_pairs(self) -> bool:
        """Whether the pairs that measured the faithfulness also chose the edges, which flatters it."""
        return self.description.method is not None

    def plot(self, path: str | os.PathLike[str] | None = None, *, edges: int = DRAWN_EDGES) -> "Figure":
        """Draws the first `edges` as a graph, beside the faithfulness. It saves a .png, .svg or .pdf at `path`."""
        from steerline_data.circuits.plot import plot_circuit  # matplotlib is slow to import

        return plot_circuit(self, edges, path)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads what `circuit` with `out` has written."""
        folder = Path(folder)
        record = stored.read_record(folder)
        edges = stored.read_table(folder, stored.EDGES, record)
        runs = stored.read_table(folder, stored.RUNS, record)
        return cls(edges, runs, record.run)

    def _repr_html_(self) -> str:
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.of_circuit import CircuitOverview
        from steerline_data.overviews.overview import NOTEBOOK_ROWS

        return displayed(self, lambda: CircuitOverview(self, NOTEBOOK_ROWS))

    def __repr__(self) -> str:
        return f"Circuit({self.description.model!r}, {len(self.edges):,} edges, {self.pairs:,} pairs)"


def write_circuit(circuit: Circuit, folder: Path) -> None:
    """Fills an empty folder."""
    tables = {stored.EDGES: circuit.edges, stored.RUNS: circuit.runs, stored.FAITHFULNESS: circuit.faithfulness}
    stored.write_tables(folder, tables, circuit.description)
    circuit.plot(folder / stored.PICTURE)
