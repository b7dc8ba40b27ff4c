"""The hooks of one generation pass: they steer each sequence's tokens, and note what happened at its last."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from steerline_server.engines.base import Effect, Generation
from steerline_server.engines.operator import effect_tables, steer


class Watch:
    """For a batch in which each generation feeds the positions in its span. Can be used again for later tokens."""

    def __init__(
        self, generations: Sequence[Generation], spans: Sequence[range], hidden: int, device: torch.device
    ) -> None:
        self._generations = generations
        # (layer, turn) -> the batch row, the place in the span, the edit's index in its variant, and its effect
        turns: dict[tuple[int, int], list[tuple[int, int, int, Effect]]] = defaultdict(list)
        probes = defaultdict(list)
        for row, (generation, span) in enumerate(zip(generations, spans, strict=True)):
            length, taken = len(generation.context), defaultdict[int, int](int)
            for index, edit in enumerate(generation.variant):
                layer, inside = edit.effect.layer, set(edit.positions.resolve(length))
                covered = (at for at in span if at in inside or (at >= length and edit.positions.after_prompt))
                turns[layer, taken[layer]] += [(row, at - span.start, index, edit.effect) for at in covered]
                taken[layer] += 1
            for index, (layer, direction) in enumerate(generation.probes):
                probes[layer].append((row, index, direction))

        self._turns = defaultdict(list)
        self._edits: list[tuple[int, int] | None] = []  # for each steered token in order: its row and edit, if last
        for (layer, _), members in sorted(turns.items()):
            if members:
                places = torch.tensor([member[:2] for member in members], device=device).unbind(1)
                self._turns[layer].append((places, *effect_tables([member[3] for member in members], hidden, device)))
                self._edits += [(row, index) if at == len(spans[row]) - 1 else None for row, at, index, _ in members]
        self._probes = {}
        self._probed: list[tuple[int, int]] = []
        for layer, readers in sorted(probes.items()):
            rows, indices, directions = zip(*readers, strict=True)
            self._probes[layer] = torch.tensor(rows, device=device), torch.from_numpy(np.array(directions)).to(device)
            self._probed += zip(rows, indices, strict=True)
        self._opened: list[torch.Tensor] = []
        self._read: list[torch.Tensor] = []

    @contextmanager
    def on(self, layers: torch.nn.ModuleList) -> Iterator[None]:
        self._opened, self._read = [], []
        with ExitStack() as hooks:
            for layer in self._turns.keys() | self._probes.keys():
                hooks.enter_context(layers[layer].register_forward_hook(partial(self._after_layer, layer)))
            yield

    def results(self) -> tuple[list[list[float]], list[list[bool]]]:
        """For each generation, its readings and which of its edits acted."""
        readings = [[0.0] * len(generation.probes) for generation in self._generations]
        acted = [[False] * len(generation.variant) for generation in self._generations]
        for (row, index), reading in zip(self._probed, _joined(self._read), strict=True):
            readings[row][index] = reading
        for edit, opened in zip(self._edits, _joined(self._opened), strict=True):
            if edit:
                acted[edit[0]][edit[1]] = opened
        return readings, acted

    def _after_layer(self, layer: int, module: object, args: object, output: Any) -> None:
        h = output if isinstance(output, torch.Tensor) else output[0]
        for places, directions, terms in self._turns.get(layer, ()):
            moved, opened = steer(h[places], directions, terms)
            h[places] = moved.to(h.dtype)
            self._opened.append(opened)
        if layer in self._probes:
            rows, directions = self._probes[layer]
            self._read.append(torch.linalg.vecdot(h[:, -1].index_select(0, rows).float(), directions))


def _joined(parts: list[torch.Tensor]) -> list[Any]:
    return torch.cat(parts).tolist() if parts else []
