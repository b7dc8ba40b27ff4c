"""Computes `LogitAttribution`. With the final norm's scale held, a logit is a sum over what was added to the stream."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.readouts.logit_attribution import DirectEffects, LogitAttribution
from steerline_server.engines.torch.attribution.open_block import OpenBlocks
from steerline_server.engines.torch.attribution.unembedding import Unembedding
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted


class DirectEffectsReader(Reader[LogitAttribution]):
    def __init__(
        self,
        wanted: Sequence[Wanted[LogitAttribution]],
        forward: ForwardPass,
        *,
        blocks: OpenBlocks,
        unembedding: Unembedding,
    ) -> None:
        self._blocks = blocks
        self._unembedding = unembedding
        self._layers = forward.model.layers
        self._choices = [asked.readout.choices for asked in wanted]
        self._sites = wanted[0].readout.sites_read(self._layers)
        self._states: dict[Site, torch.Tensor] = {}  # each [prompts, the site's width]
        rows = np.stack([asked.rows[0, :, 0] for asked in wanted], axis=1)  # [sites, prompts]
        for site, site_rows in zip(self._sites, rows, strict=True):
            forward.read(site, site_rows, partial(self._keep, site))

    def _keep(self, site: Site, states: torch.Tensor) -> None:
        self._states[site] = states

    def results(self, final_states: torch.Tensor) -> list[DirectEffects]:
        final = self._states[self._sites[-1]].float()
        direction, constant = self._unembedding.difference_at(final, self._choices)

        def effect(added: torch.Tensor) -> torch.Tensor:
            """Takes [..., prompts or 1, hidden], and returns [..., prompts]."""
            return (added.float() * direction).sum(-1)

        embedding = effect(self._states[Site(0, "resid_pre")])
        heads_by_layer = []
        mlps_by_layer = []
        biases = constant
        for layer in range(self._layers):
            written = self._blocks[layer].written(self._states[Site(layer, "heads")])
            heads_by_layer.append(effect(written.heads).T)
            mlps_by_layer.append(effect(self._states[Site(layer, "mlp_out")]))
            biases = biases + effect(written.bias)
        heads = torch.stack(heads_by_layer, 1)  # [prompts, layers, heads]
        mlps = torch.stack(mlps_by_layer, 1)  # [prompts, layers]
        whole = effect(final) + constant
        rest = whole - embedding - heads.sum((1, 2)) - mlps.sum(1) - biases

        # Each comes back from the device once, for all prompts.
        embedding = embedding.cpu()
        heads = heads.cpu()
        mlps = mlps.cpu()
        biases = biases.cpu()
        rest = rest.cpu()
        return [
            DirectEffects(
                embedding=embedding[prompt].item(),
                heads=heads[prompt].numpy(),
                mlps=mlps[prompt].numpy(),
                biases=biases[prompt].item(),
                rest=rest[prompt].item(),
            )
            for prompt in range(len(final))
        ]
