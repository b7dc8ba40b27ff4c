"""Runs of pairs on the plain path: the model's own forward pass on a padded batch of whole texts, with hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from steerline_server.engines.base import Pause
from steerline_server.engines.torch.attribution.runs import BlockGradients, Differentiated, PairRuns, Probes
from steerline_server.engines.torch.attribution.texts import CallbacksByLayer, Text, TextHooks
from steerline_server.engines.torch.gradients.footprint import Footprint, GraphSizes
from steerline_server.engines.torch.gradients.plain import recomputed
from steerline_server.engines.torch.gradients.rows import TextRows
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites, StatesCallback
from steerline_server.engines.torch.plain.padded import run_padded
from steerline_server.engines.torch.readouts.head import Head


class PlainRunMaker:
    def __init__(self, model: PreTrainedModel, sites: ModelSites, head: Head) -> None:
        self.head = head
        self._model = model
        self._sites = sites
        self._layers = len(decoder_blocks(model))
        self._sizes = GraphSizes.of(model.config)

    def footprint(self, texts: Sequence[Text]) -> Footprint:
        return self._sizes.on_plain_path([len(text.tokens) for text in texts], self._layers)

    def row_count(self, texts: Sequence[Text]) -> int:
        return len(texts) * max(len(text.tokens) for text in texts)

    def runs(self, prompts: Sequence[Text], sources: Sequence[Text], keeps_graphs: bool, pause: Pause) -> PairRuns:
        run_of = partial(_PlainRun, self._model, self._sites, keeps_graphs, pause)
        return PairRuns(run_of(prompts), run_of(sources))


class _PlainRun:
    """A `TextRun`."""

    def __init__(
        self, model: PreTrainedModel, sites: ModelSites, keeps_graphs: bool, pause: Pause, texts: Sequence[Text]
    ) -> None:
        self._model = model
        self._blocks = list(decoder_blocks(model))
        self._has_embeddings = "resid_pre" in sites.widths
        self._keeps_graphs = keeps_graphs
        self._pause = pause
        self._tokens = [text.tokens for text in texts]
        self.rows = TextRows([range(len(text.tokens)) for text in texts], model.device, padded=True)
        self._hooks = TextHooks(texts, self.rows, self._blocks, sites)
        self.embeddings = torch.empty(0)
        self.work = 0.0

    def forward(self, callbacks: CallbacksByLayer) -> torch.Tensor:
        def keep(embeddings: torch.Tensor) -> None:
            self.embeddings = embeddings.clone()

        with self._hooked(callbacks, keep if self._has_embeddings else None):
            return self._through_blocks()

    def differentiate(
        self, callbacks: CallbacksByLayer, probes: Probes, embeddings: torch.Tensor | None = None
    ) -> Differentiated:
        on_embeddings = None if embeddings is None else partial(_overwrite, embeddings)
        hooked = partial(self._hooked, lambda layer: probes.after(callbacks(layer), layer), on_embeddings)
        run_again = [] if self._keeps_graphs else self._blocks[probes.layers[0] :]
        with hooked(), torch.enable_grad(), recomputed(run_again):
            final = self._through_blocks()

        def backward(gradient: torch.Tensor) -> Iterator[tuple[int, BlockGradients]]:
            layers = probes.layers[::-1]
            leaves = [probe for layer in layers for probe in probes.zeros[layer].values()]
            with hooked():  # for the blocks that run again
                at_probes = iter(torch.autograd.grad(final, leaves, gradient))
            blocks_on_the_way_back = len(self._blocks) - probes.layers[0] + len(run_again)
            self.work += self.rows.count * blocks_on_the_way_back / len(self._blocks)
            for layer in layers:
                yield layer, {where: next(at_probes) for where in probes.zeros[layer]}

        return Differentiated(final.detach(), backward)

    @contextmanager
    def _hooked(self, callbacks: CallbacksByLayer, on_embeddings: StatesCallback | None) -> Iterator[None]:
        self._pause()  # while no hook is attached, or it would steer the other batch
        with ExitStack() as hooks:
            hooks.enter_context(self._hooks.attached(0, callbacks(0), on_embeddings))
            for layer in range(1, len(self._blocks)):
                hooks.enter_context(self._hooks.attached(layer, callbacks(layer)))
            yield

    def _through_blocks(self) -> torch.Tensor:
        self.work += self.rows.count
        return run_padded(self._model, self._tokens, self._blocks[-1]).flatten(0, 1).float()


def _overwrite(new_states: torch.Tensor, states: torch.Tensor) -> None:
    states.copy_(new_states)
