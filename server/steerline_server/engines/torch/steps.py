"""A plan, layer by layer, as index tensors. All are made before the model starts, so its loop never waits on us."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from steerline_server.engines.base import Effect
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.plan import NONE, Index, Plan


@dataclass(frozen=True)
class Step:
    """One layer."""

    keep: torch.Tensor | None  # its input, among the rows at hand
    slabs: list[Any]  # runs of its `rows`, each with its layout for attention
    finish: torch.Tensor | None  # the rows that go on after attention; the others only lent their keys and values
    fork: torch.Tensor | None  # its output, with a copy for each row that is born here
    edits: list[tuple[torch.Tensor, torch.Tensor]]  # in order: places among `rows`, and an effect for each
    rows: Index  # the plan's rows that are at hand afterwards


def make_steps(
    plan: Plan, make_slabs: Callable[[Index, Index], list[Any]], device: torch.device
) -> tuple[Index, list[Step], list[Effect]]:
    """The rows to embed, a step for each layer up to the deepest needed, and the effects that the steps index."""

    def on_device(index: Index) -> torch.Tensor:
        return upload(index, device)

    effects: dict[Effect, int] = {}
    # layer -> for its first, second, ... steer: the effect that each steering has there
    turns: dict[int, list[Index]] = defaultdict(list)
    for steering, members in enumerate(plan.steerings):
        taken: dict[int, int] = defaultdict(int)
        for effect in members:
            if taken[effect.layer] == len(turns[effect.layer]):
                turns[effect.layer].append(np.full(len(plan.steerings), NONE))
            turns[effect.layer][taken[effect.layer]][steering] = effects.setdefault(effect, len(effects))
            taken[effect.layer] += 1

    embedded = at_hand = np.flatnonzero((plan.born == NONE) & (plan.attended >= 0))
    steps: list[Step] = []
    for layer in range(plan.needed.max() + 1):
        running = at_hand[plan.attended[at_hand] >= layer]
        keep = on_device(at_hand.searchsorted(running)) if len(running) < len(at_hand) else None
        if steps and keep is None and steps[-1].finish is None and steps[-1].fork is None:
            slabs = steps[-1].slabs
        else:
            slabs = make_slabs(running.searchsorted(plan.end[running]), plan.position[running])
        finished = running[plan.needed[running] >= layer]
        finish = on_device(running.searchsorted(finished)) if len(finished) < len(running) else None
        at_hand = np.flatnonzero((plan.born <= layer) & (plan.needed >= layer))
        origins = np.where(plan.born[at_hand] == layer, plan.source[at_hand], at_hand)
        fork = on_device(finished.searchsorted(origins)) if len(at_hand) > len(finished) else None
        edits = []
        for turn in turns[layer]:
            chosen = turn[plan.steering[at_hand]]
            places = np.flatnonzero(chosen != NONE)
            edits.append((on_device(places), on_device(chosen[places])))
        steps.append(Step(keep, slabs, finish, fork, edits, at_hand))
    return embedded, steps, list(effects)
