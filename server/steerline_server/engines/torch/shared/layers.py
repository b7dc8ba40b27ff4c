"""The loop over the layers, which carries out a plan's steps. Nothing in it waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from steerline_data.sites import COMPONENTS, Component
from steerline_server.engines.base import Pause
from steerline_server.engines.planner.plan import Plan
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.kv_pool import KVPool
from steerline_server.engines.torch.shared.layer_rows import embedded_rows
from steerline_server.engines.torch.shared.steps import LayerStep

_INSIDE_A_BLOCK: list[Component] = [
    component for component in COMPONENTS if component not in ("resid_pre", "resid_post")
]


class FinalStates(NamedTuple):
    states: torch.Tensor  # [the rows that leave the last step, hidden]
    # One boolean, on the device: whether the keys and values of the last block that ran are finite. This checks a
    # prefill, which reads nothing but runs that far. A NaN in any other item shows in its results.
    finite_kv: torch.Tensor


def run_layers(plan: Plan, steps: Sequence[LayerStep], decoder: Decoder, pool: KVPool, pause: Pause) -> FinalStates:
    decoder.extend_rotary_tables(int(plan.position.max(initial=0)) + 1)
    rows = embedded_rows(plan).rows  # the unsteered rows, and those that fork right after the embedding
    # [the rows that are present, hidden]. `embed` gives float32, and on this path the blocks keep it so.
    states = decoder.embed(upload(plan.token[rows], decoder.device), upload(plan.position[rows], decoder.device))
    kv_buffer = states.new_empty(0)  # the keys and values of the latest block that ran

    for layer, (indices, hooks, attention_reads) in enumerate(steps):
        if "resid_pre" in hooks:
            hooks["resid_pre"](states)

        kv_only = states  # a stand-in, which the block does not read
        if indices.kv_only_places is not None:  # some rows are KV-only here
            kv_only = states.index_select(0, indices.kv_only_places)
        if indices.attending_places is not None:  # not all rows go through the whole block
            states = states.index_select(0, indices.attending_places)
        if indices.layout is not None:  # some row runs, and this has attention's indices
            inside = {component: hooks[component] for component in _INSIDE_A_BLOCK if component in hooks}
            states, kv_buffer = decoder.block(
                layer, states, kv_only, indices.layout, pool.layers[layer], pause, inside, attention_reads
            )
            if indices.kv_write is not None:
                pool.store_kv(layer, kv_buffer, indices.kv_write)

        if indices.forking is not None:
            if indices.forking.state_slots is not None:  # some rows fork from cached states, which go at the end
                states = torch.cat([states, pool.load_states(layer, indices.forking.state_slots)])
            # The tensor is built anew. Each row copies its origin, which is its source if it forks, or else itself.
            states = states.index_select(0, indices.forking.origins)
        if "resid_post" in hooks:
            hooks["resid_post"](states)
        if indices.state_write is not None:  # only of unsteered rows, which the hook has not changed
            pool.store_states(layer, states, indices.state_write)
    return FinalStates(states, kv_buffer.isfinite().all())
