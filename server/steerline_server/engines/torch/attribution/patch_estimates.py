"""Computes `EstimatePatches`, which is known as attribution patching."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from steerline_data.sites import SiteWidths
from steerline_server.engines.readouts.attribution import INTEGRATION_STEPS, EstimatePatches, PatchEstimates
from steerline_server.engines.torch.attribution.pair_pass import KeptStates, PairPass
from steerline_server.engines.torch.attribution.runs import Differentiated, Probes
from steerline_server.engines.torch.attribution.texts import no_callbacks


class _PatchedTokens(NamedTuple):
    """Each is [the patched tokens of every text of the prompts]."""

    prompt_rows: torch.Tensor
    source_rows: torch.Tensor  # whose states would go there
    pairs: torch.Tensor  # the place of each one's pair in the pass
    entries: torch.Tensor  # which estimate each counts towards: one of its pair's matches, or its pair


def estimate_patches(readouts: Sequence[EstimatePatches], pairs: PairPass, widths: SiteWidths) -> list[PatchEstimates]:
    """The readouts have one grid."""
    grid = readouts[0].grid
    prompts = pairs.prompts
    patched = _patched_tokens(readouts, pairs)
    device = patched.entries.device
    of_sources = KeptStates(grid.layers, [grid.component], patched.source_rows)
    of_prompts = KeptStates(grid.layers, [grid.component], patched.prompt_rows)
    probes = Probes(
        {layer: {grid.component: widths.at(layer, grid.component)} for layer in grid.layers}, prompts.run.rows
    )
    position_counts = [readout.position_count for readout in readouts]
    changes = torch.zeros(len(grid.layers), sum(position_counts), grid.part_count, device=device)

    def add_estimates(run: Differentiated, weight: float) -> None:
        seed = prompts.measure.with_gradient(run.final)
        factors = weight * seed.units[patched.pairs, None]
        for layer, gradients in run.backward(seed.by_final):
            difference = of_sources.at[layer][grid.component] - of_prompts.at[layer][grid.component]
            products = difference * gradients[grid.component][patched.prompt_rows]  # [patched tokens, width]
            by_part = products.unflatten(1, (grid.part_count, products.shape[1] // grid.part_count)).sum(2)
            changes[grid.layers.index(layer)].index_add_(0, patched.entries, by_part * factors)

    source_final = pairs.sources.run.forward(of_sources)
    if grid.integrated:
        prompt_final = prompts.run.forward(of_prompts)
        for embeddings in pairs.embeddings_on_the_way():
            add_estimates(prompts.run.differentiate(no_callbacks, probes, embeddings), weight=1 / INTEGRATION_STEPS)
    else:
        own_run = prompts.run.differentiate(of_prompts, probes)
        prompt_final = own_run.final
        add_estimates(own_run, weight=1)

    of_patched_parts = changes[:, :, list(grid.parts)]
    if not grid.by_part:
        of_patched_parts = of_patched_parts.sum(2, keepdim=True)
    by_pair = of_patched_parts.mT.cpu().split(position_counts, 2)  # each [layers, parts, matches]
    prompt_scores = prompts.measure.choice_logprobs(prompt_final)
    source_scores = pairs.sources.measure.choice_logprobs(source_final)
    return [
        PatchEstimates(prompt=prompt_scores[pair], source=source_scores[pair], changes=of_pair.numpy())
        for pair, of_pair in enumerate(by_pair)
    ]


def _patched_tokens(readouts: Sequence[EstimatePatches], pairs: PairPass) -> _PatchedTokens:
    """A prompt's token is in each of its texts, and its gradient is the sum of those that it has there."""
    prompt_rows = []
    source_rows = []
    pair_numbers = []
    entries = []
    first_entry = 0
    for pair, readout in enumerate(readouts):
        source_text = pairs.sources.texts[pair][0]
        for text in pairs.prompts.texts[pair]:
            for place, match in enumerate(readout.matches):
                prompt_rows.append(pairs.prompts.run.rows.row(text, match.position))
                source_rows.append(pairs.sources.run.rows.row(source_text, match.source))
                pair_numbers.append(pair)
                entries.append(first_entry + place if readout.grid.by_position else first_entry)
        first_entry += readout.position_count
    indices = partial(torch.tensor, dtype=torch.long, device=pairs.prompts.run.rows.device)
    return _PatchedTokens(indices(prompt_rows), indices(source_rows), indices(pair_numbers), indices(entries))
