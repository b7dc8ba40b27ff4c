"""Finding a circuit: one job scores the edges, and a second runs the first of them."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl
import pyarrow as pa

from steerline.portable.new_folder import check_new_folder, new_folder
from steerline.records import Info
from steerline.runner import sinks
from steerline.runner.block import PromptBlock
from steerline.runner.in_flight import Advance, run_pieces
from steerline.runner.runner import Runner
from steerline.runner.task import Task
from steerline.staged_progress import OnStage, begin_stage
from steerline_data.circuits import ranking
from steerline_data.circuits.circuit import Circuit, write_circuit
from steerline_data.circuits.folder import Description
from steerline_data.errors import SteerlineError
from steerline_data.files import in_thread
from steerline_data.prompt import Prompt
from steerline_data.specs import EdgeScoresSpec, FaithfulnessSpec, RunSpec
from steerline_data.store.results import to_frame


@dataclass(frozen=True)
class CircuitSearch:
    """All that `circuit` is given but its pairs, checked as far as it can be without a model."""

    spec: EdgeScoresSpec
    sizes: list[int] | None
    given_edges: pl.DataFrame | None
    given_from: Description | None  # where the given edges are those of an earlier circuit
    out: Path | None

    @classmethod
    def of(
        cls, spec: EdgeScoresSpec, sizes: Sequence[int] | None, edges: object, out: str | os.PathLike[str] | None
    ) -> Self:
        checked_sizes = None if sizes is None else ranking.checked_sizes(sizes)
        folder = None if out is None else Path(out)
        if folder:
            check_new_folder(folder)
        if isinstance(edges, str | os.PathLike):
            edges = Circuit.load(edges)
        if edges is None:
            return cls(spec, checked_sizes, given_edges=None, given_from=None, out=folder)
        if isinstance(edges, pl.DataFrame):
            return cls(spec, checked_sizes, ranking.checked_edges(edges), given_from=None, out=folder)
        if isinstance(edges, Circuit):
            its_sizes = edges.faithfulness["edges"].to_list()
            return cls(spec, checked_sizes or its_sizes, edges.edges, edges.description, folder)
        raise SteerlineError(f"edges must be a Circuit, its folder, or a polars frame of edges; not {edges!r:.60}")

    async def run(self, runner: Runner, pairs: PromptBlock, skip_too_long: bool, on_stage: OnStage | None) -> Circuit:
        task = await runner.checked_task(self.spec, pairs, None, None, skip_too_long)
        self._check_one_measure(pairs)
        self._check_model(task.info)

        if self.given_from and self.given_from.input_hash == task.input_hash:
            warnings.warn(
                "that circuit was run on these very pairs; if they chose its edges, their faithfulness flatters it",
                stacklevel=1,
            )

        edges = self.given_edges
        if edges is None:
            edges = await _ranked_edges(replace(task, progress=begin_stage(on_stage, "Scoring edges")))
        measuring = task.with_spec(self._faithfulness_spec(edges))
        tables = await sinks.to_memory(replace(measuring, progress=begin_stage(on_stage, "Running circuits")))

        circuit = Circuit(edges, to_frame(tables["faithfulness"]), self._description(task))
        if self.out:
            await in_thread(_save, circuit, self.out)
        return circuit

    def _check_one_measure(self, pairs: PromptBlock) -> None:
        first_rows: dict[str, int] = {}  # by the measure's name
        for row, prompt in pairs.prompts.items():
            first_rows.setdefault(self._measure_of(prompt), row)
        if len(first_rows) > 1:
            described = [f"{pairs.name(row)} has {measure}" for measure, row in first_rows.items()]
            raise SteerlineError(
                f"the pairs' measures cannot be averaged: {', and '.join(described)}; give values to all or to none, "
                "and several choices to all or to none"
            )

    def _measure_of(self, prompt: Prompt) -> str:
        if prompt.values or self.spec.values:
            return "an expected value"
        return "a lone choice's logprob" if len(prompt.choices or self.spec.choices) == 1 else "log-odds"

    def _check_model(self, info: Info) -> None:
        """Refuses the edges of another kind of model. A fine-tune has the same graph."""
        found = self.given_from
        if found and (found.architecture, found.layers, found.heads) != (info.architecture, info.layers, info.heads):
            raise SteerlineError(
                f"the edges were found on {found.model}, whose graph is not that of {info.model}; score them anew"
            )

    def _faithfulness_spec(self, edges: pl.DataFrame) -> FaithfulnessSpec:
        if self.sizes:
            sizes = ranking.sizes_within(self.sizes, len(edges))
        else:
            sizes = ranking.default_sizes(len(edges), of_whole_graph=self.given_edges is None)
        return FaithfulnessSpec(
            edges=ranking.first_edges(edges, max(sizes)),
            sizes=sizes,
            choices=self.spec.choices,
            values=self.spec.values,
            template_options=self.spec.template_options,
            bos=self.spec.bos,
        )

    def _description(self, task: Task[RunSpec]) -> Description:
        info = task.info
        return Description(
            model=info.model,
            revision=info.revision,
            architecture=info.architecture,
            dtype=info.dtype,
            layers=info.layers,
            heads=info.heads,
            kv_heads=info.kv_heads,
            method=self.spec.method if self.given_edges is None else None,
            choices=list(self.spec.choices),
            values=list(self.spec.values),
            template_options=dict(self.spec.template_options or {}),
            bos=self.spec.bos,
            input_hash=task.input_hash,
            skipped=task.skipped,
        )


async def _ranked_edges(task: Task[RunSpec]) -> pl.DataFrame:
    scores = ranking.MeanScores()

    async def add_a_call(rows: range, advance: Advance) -> None:
        # A call that loses its server is made again, so it counts only once it is whole.
        parts = [table async for _, table in task.tables(rows, advance)]
        scores.add(pa.concat_tables(parts))

    calls = [rows for rows, _ in task.batches(task.rows)]
    await run_pieces(task, calls, add_a_call, rows_done=len(task.skipped))
    return scores.ranked()


def _save(circuit: Circuit, out: Path) -> None:
    with new_folder(out) as unfinished:
        write_circuit(circuit, unfinished)
