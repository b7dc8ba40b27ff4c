"""The edges that carry a behaviour, and how much of it they carry."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Union, Unpack

from steerline.methods.common import Folder, Methods, corpus_of
from steerline.methods.options import TextOptions, check_keywords
from steerline.runner.block import Prompts
from steerline.staged_progress import OnStage
from steerline_data.specs import EdgeScoresSpec

if TYPE_CHECKING:
    import polars as pl

    from steerline_data.circuits.circuit import Circuit


class CircuitMethods(Methods):
    async def circuit(
        self,
        prompts: Prompts,
        sources: Prompts,
        choices: Sequence[str] = (),
        *,
        values: Sequence[float] = (),
        method: str = "integrated",
        sizes: Sequence[int] | None = None,
        edges: Union["Circuit", "pl.DataFrame", Folder, None] = None,
        reverse: bool = False,
        out: Folder | None = None,
        skip_too_long: bool = False,
        progress: OnStage | None = None,
        **options: Unpack[TextOptions],
    ) -> "Circuit":
        """Scores every edge by how far it carries each prompt's answer to its source's, and runs the best ones.

        Each of `sizes` is a circuit of so many of the first edges, whose faithfulness is measured. With `edges`, which
        is a circuit, its folder or a frame of edges in order, nothing is scored: those are measured on these pairs.
        `reverse` swaps the two texts. `out` is a new folder for the result. `progress(stage, done, total)` is told of
        each stage.
        """
        from steerline.circuit_search import CircuitSearch  # it imports polars, which is slow to load

        check_keywords("circuit", options, TextOptions)
        search = CircuitSearch.of(
            EdgeScoresSpec(choices=choices, values=values, method=method, **options), sizes, edges, out
        )
        unpaired = await corpus_of(prompts, {})
        pairs = unpaired.first.with_sources(sources, reverse)
        return await search.run(self.runner, pairs, skip_too_long, progress)
