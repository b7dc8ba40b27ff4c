"""Some pairs that go through the model together: their prompts as one run, and their sources as another."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch

from steerline_server.engines.base import Pause
from steerline_server.engines.readouts.attribution import INTEGRATION_STEPS, Pair, ScoredPrompt
from steerline_server.engines.torch.attribution.measure import Measure
from steerline_server.engines.torch.attribution.runs import RunMaker, TextRun
from steerline_server.engines.torch.attribution.texts import Callbacks, Hookable, Text, texts_of


class Side:
    """The prompts of a pass, or their sources. Each has a text for each of its continuations."""

    def __init__(self, prompts: Sequence[ScoredPrompt], pairs: Sequence[Pair], run: TextRun, maker: RunMaker) -> None:
        self.run = run
        self.measure = Measure(prompts, [pair.values for pair in pairs], run.rows, maker.head)
        first_texts = accumulate((len(prompt.continuations) for prompt in prompts), initial=0)
        self.texts = [range(first, stop) for first, stop in pairwise(first_texts)]  # each pair's numbers in the run

    def rows_of(self, pair: int) -> slice:
        """Returns the rows of all of a pair's texts."""
        rows = self.run.rows
        first = self.texts[pair][0]
        last = self.texts[pair][-1]
        return slice(rows.row(first, rows.runs[first].start), rows.row(last, rows.runs[last].stop))


class PairPass:
    def __init__(self, pairs: Sequence[Pair], maker: RunMaker, keeps_graphs: bool, pause: Pause) -> None:
        self.pause = pause
        runs = maker.runs(prompt_texts(pairs), source_texts(pairs), keeps_graphs, pause)
        self.prompts = Side([pair.prompt for pair in pairs], pairs, runs.prompts, maker)
        self.sources = Side([pair.source for pair in pairs], pairs, runs.sources, maker)

    def embeddings_on_the_way(self) -> Iterator[torch.Tensor]:
        """Yields the middle of each step from the prompts' embeddings to the sources'. Both must have run."""
        for step in range(INTEGRATION_STEPS):
            share = (step + 0.5) / INTEGRATION_STEPS
            yield torch.lerp(self.prompts.run.embeddings, self.sources.run.embeddings, share)


def prompt_texts(pairs: Sequence[Pair]) -> list[Text]:
    return [text for pair in pairs for text in texts_of(pair.prompt, pair.start)]


def source_texts(pairs: Sequence[Pair]) -> list[Text]:
    return [text for pair in pairs for text in texts_of(pair.source, pair.start)]


class KeptStates:
    """A `CallbacksByLayer` that keeps float32 copies of some layers' states: of all rows, or of the chosen ones."""

    def __init__(self, layers: Sequence[int], places: Sequence[Hookable], rows: torch.Tensor | None = None) -> None:
        self._places = places
        self._rows = rows
        self.at: dict[int, dict[Hookable, torch.Tensor]] = {layer: {} for layer in layers}

    def __call__(self, layer: int) -> Callbacks:
        if layer not in self.at:
            return {}
        return {where: partial(self._keep, layer, where) for where in self._places}

    def _keep(self, layer: int, where: Hookable, states: torch.Tensor) -> None:
        chosen = states.detach() if self._rows is None else states.detach()[self._rows]
        self.at[layer][where] = chosen.to(torch.float32, copy=True)
