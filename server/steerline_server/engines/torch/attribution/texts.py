"""The texts of one run over some pairs, and the hooks that steer and read them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal, NamedTuple

import torch

from steerline_data.sites import Component, Site
from steerline_server.engines.edits.coverage import cover
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.readouts.attribution import ScoredPrompt
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.batched_edits import BatchedEdits, edits_of_sequence
from steerline_server.engines.torch.gradients.rows import TextRows
from steerline_server.engines.torch.models.sites import ModelSites, StatesCallback

Hookable = Component | Literal["mlp_in"]  # a site, or the MLP's input after its norm
Callbacks = Mapping[Hookable, StatesCallback]  # in one block
CallbacksByLayer = Callable[[int], Callbacks]


def no_callbacks(layer: int) -> Callbacks:
    """The `CallbacksByLayer` of a run that only steers."""
    return {}


class Text(NamedTuple):
    """A prompt, and one of its continuations."""

    tokens: Ids
    prompt_length: int
    case: Case
    start: int  # as its pair has it

    @property
    def varying(self) -> range:
        return range(self.start, len(self.tokens))

    @property
    def beginning(self) -> Hashable:
        """All that decides the states before its start: those tokens, and what the edits do to each."""
        steered_runs = cover(self.case, self.prompt_length).runs(0, self.start)
        effects = [(run, tuple(self.case[place].effect for place in covering)) for run, covering in steered_runs]
        return self.tokens[: self.start], tuple(effects)


def texts_of(prompt: ScoredPrompt, start: int) -> list[Text]:
    return [Text(prompt.tokens + ending, len(prompt.tokens), prompt.case, start) for ending in prompt.continuations]


class TextHooks:
    """Applies the texts' steers to their rows, and then lets callbacks read or change them."""

    def __init__(
        self, texts: Sequence[Text], rows: TextRows, blocks: Sequence[torch.nn.Module], sites: ModelSites
    ) -> None:
        self._blocks = blocks
        self._sites = sites
        self._edits: dict[Site, list[BatchedEdits]] = defaultdict(list)
        for number, (text, run) in enumerate(zip(texts, rows.runs, strict=True)):
            first_row = rows.row(number, run.start)
            for edit in edits_of_sequence(text.case, text.prompt_length, run, first_row, sites, rows.device):
                site = text.case[edit.place].site
                self._edits[site.whole].append(edit.applied)

    @contextmanager
    def attached(self, layer: int, callbacks: Callbacks, before_steers: StatesCallback | None = None) -> Iterator[None]:
        """Hooks one block. `before_steers` is called with the block's input, before anything else is."""
        steps: dict[Component, list[StatesCallback]] = defaultdict(list)
        if before_steers is not None:
            steps["resid_pre"].append(before_steers)
        for site, edits in self._edits.items():
            if site.layer == layer:
                steps[site.component] += [partial(edit.apply, start=0) for edit in edits]
        block = self._blocks[layer]
        with ExitStack() as hooks:
            for where, callback in callbacks.items():
                if where == "mlp_in":
                    mlp = block.get_submodule(self._sites.block.mlp_in)
                    hooks.enter_context(mlp.register_forward_pre_hook(partial(_on_a_copy, callback)))
                else:
                    steps[where].append(callback)
            in_turn = {component: partial(_in_turn, at_site) for component, at_site in steps.items()}
            hooks.enter_context(self._sites.hooks(block, in_turn))
            yield


def _in_turn(callbacks: Sequence[StatesCallback], states: torch.Tensor) -> None:
    for callback in callbacks:
        callback(states)


def _on_a_copy(callback: StatesCallback, module: object, args: tuple[torch.Tensor]) -> torch.Tensor:
    """The MLP's input may be the stream itself, or attention's input too. Neither may change."""
    [given] = args
    rows = given.reshape(-1, given.shape[-1]).clone()
    callback(rows)
    return rows.view(given.shape)
