"""The loop over the layers, which carries out a plan's steps. Nothing in it waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from steerline_data.sites import COMPONENTS
from steerline_server.engines.base import Pause
from steerline_server.engines.planner.plan import Plan
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.kv_pool import KVPool
from steerline_server.engines.torch.shared.layer_rows import embedded_rows
from steerline_server.engines.torch.shared.steps import LayerStep

_INSIDE_A_BLOCK = COMPONENTS[1:-1]  # all sites but "resid_pre" and "resid_post"


class FinalStates(NamedTuple):
    states: torch.Tensor  # [the rows that leave the last step, hidden]
    # One boolean, on the device, for the last block that ran. A NaN in an earlier block reaches these keys and values
    # too, so this is how a prefill, which reads nothing, is checked.
    finite_kv: torch.Tensor


def run_layers(plan: Plan, steps: Sequence[LayerStep], decoder: Decoder, pool: KVPool, pause: Pause) -> FinalStates:
    decoder.extend_rotary_tables(int(plan.position.max(initial=0)) + 1)
    rows = embedded_rows(plan).rows
    # [the rows that are present, hidden], in float32
    states = decoder.embed(upload(plan.token[rows], decoder.device), upload(plan.position[rows], decoder.device))
    kv_buffer = states[:0]  # the keys and values of the latest block that ran; none so far

    for layer, (indices, hooks) in enumerate(steps):
        if "resid_pre" in hooks:
            hooks["resid_pre"](states)

        kv_only = states[:0]
        if indices.kv_only_places is not None:
            kv_only = states.index_select(0, indices.kv_only_places)
        if indices.attending_places is not None:
            states = states.index_select(0, indices.attending_places)
        if indices.layout is not None:
            inside = {component: hooks[component] for component in _INSIDE_A_BLOCK if component in hooks}
            states, kv_buffer = decoder.block(layer, states, kv_only, indices.layout, pool.layers[layer], pause, inside)
        if indices.kv_write is not None:
            pool.store_kv(layer, kv_buffer, indices.kv_write)

        if indices.forking is not None:
            if indices.forking.state_slots is not None:
                states = torch.cat([states, pool.load_states(layer, indices.forking.state_slots)])
            states = states.index_select(0, indices.forking.origins)
        if "resid_post" in hooks:
            hooks["resid_post"](states)
        if indices.state_write is not None:  # only of unsteered rows, which the hook has not changed
            pool.store_states(layer, states, indices.state_write)
    return FinalStates(states, kv_buffer.isfinite().all())
