"""Step 2: the directions that may steer, from the difference of means and by training."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline.tuning.pairs import Pair
from steerline.tuning.workbench import Workbench, with_reply
from steerline_data.errors import NotLearned
from steerline_data.layers import format_layers
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

_SCREENING_PAIRS = 4
_HELD_OUT = "held_out"  # in a trained vector's metadata: the numbers of the pairs that it was not trained on

# Places in the model, as shares of its depth.
_MEANS_LAYERS = (3 / 8, 1 / 2, 5 / 8, 3 / 4)
_MEANS_BANDS = ((5 / 16, 11 / 16), (1 / 2, 7 / 8))
_TRAINED_BAND = (1 / 4, 3 / 4)

# A dose of 1 is the difference of means itself, or the vector as it was trained.
DOSES = {
    "means": (0.7, 1.0, 1.4, 2.0, 2.8, 4.0),
    "train": (0.7, 0.85, 1.0, 1.2, 1.45, 1.75, 2.1, 2.5, 3.0),
}
_OPENING_SHARE = 0.6  # of `max_tokens`
_STEPS = 14
_BATCH_SIZE = 6
LEARNING_RATE = 0.012  # Larger steps leave noise in the vector, which makes replies loop at a high dose.


class Direction(NamedTuple):
    """A vector at one layer, or at a band of them."""

    method: str
    layers: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.method} {format_layers(self.layers)}"

    @property
    def doses(self) -> tuple[float, ...]:
        return DOSES[self.method]


class Trial(NamedTuple):
    direction: Direction
    alpha: float

    @property
    def name(self) -> str:
        return f"{self.direction.name} x {self.alpha}"

    def moved(self, steps: int) -> "Trial":
        """Returns the same direction so many doses higher, or at the end of its doses."""
        doses = self.direction.doses
        place = doses.index(self.alpha) + steps
        return Trial(self.direction, doses[min(max(place, 0), len(doses) - 1)])

    def steer(self, positions: str, vector: str | None = None) -> Steer:
        """Returns its steer, or the same along another vector."""
        return Steer(vector or self.direction.name, self.direction.layers, alpha=self.alpha, positions=positions)


class Candidates(NamedTuple):
    directions: list[Direction]
    vectors: Vectors  # under the directions' names
    screening_pairs: list[Pair]  # which no step of training has taken


async def make_candidates(bench: Workbench, pairs: Sequence[Pair], methods: Sequence[str], depth: int) -> Candidates:
    """Returns the directions of each method, for a model of `depth` layers.

    If training learns nothing, the search goes on with the means. Without those, it raises NotLearned.
    """
    directions = []
    rows = {}
    openings = _openings(bench, pairs)
    screening_pairs = openings[:_SCREENING_PAIRS]
    if "means" in methods:
        difference = await bench.stages.vectors("means", lambda: _difference_of_means(bench, pairs))
        for layers in _places_for_means(depth, bench.spec.lowest_layer):
            direction = Direction("means", layers)
            directions.append(direction)
            # What is added at one layer stays in the stream, so a band's layers share the dose.
            rows[direction.name] = {layer: difference["means"][layer] / len(layers) for layer in layers}
    if "train" in methods:
        direction = Direction("train", _band(*_TRAINED_BAND, depth, bench.spec.lowest_layer))
        try:
            trained = await bench.stages.vectors("trained", lambda: _trained(bench, openings, direction.layers))
        except NotLearned:
            if not directions:
                raise
        else:
            directions.append(direction)
            rows[direction.name] = {layer: trained["trained"][layer] for layer in direction.layers}
            held_out = json.loads(trained.metadata[_HELD_OUT])
            screening_pairs = [openings[number] for number in held_out[:_SCREENING_PAIRS]]
    return Candidates(directions, Vectors(rows), screening_pairs)


def _openings(bench: Workbench, pairs: Sequence[Pair]) -> list[Pair]:
    """Cuts generated replies short. Their start decides the trait, and the rest only follows it, at the same cost."""
    if bench.trait.examples:
        return list(pairs)
    tokens = math.ceil(_OPENING_SHARE * bench.spec.max_tokens)
    openings = []
    for pair in pairs:
        cut = Pair(_opening(pair.wanted, tokens), _opening(pair.unwanted, tokens))
        openings.append(pair if cut.wanted == cut.unwanted else cut)
    return openings


def _opening(prompt: Prompt, tokens: int) -> Prompt:
    start = prompt.locate("reply").extent.start
    return with_reply(prompt.token_ids[:start], prompt.token_ids[start : start + tokens])


def _places_for_means(depth: int, lowest_layer: int) -> list[tuple[int, ...]]:
    places: list[tuple[int, ...]] = [(max(int(share * depth), lowest_layer),) for share in _MEANS_LAYERS]
    places += [_band(start, stop, depth, lowest_layer) for start, stop in _MEANS_BANDS]
    return list(dict.fromkeys(places))  # in a shallow model, some are the same


def _band(start: float, stop: float, depth: int, lowest_layer: int) -> tuple[int, ...]:
    first = max(int(start * depth), lowest_layer)
    return tuple(range(first, max(int(stop * depth), first + 1)))


async def _difference_of_means(bench: Workbench, pairs: Sequence[Pair]) -> Vectors:
    """Returns, at every layer, the wanted replies' mean state less the unwanted ones'."""
    replies = [reply for pair in pairs for reply in pair]
    progress = bench.progress("reading the replies' states")
    captured = await bench.model.capture(replies, positions="@reply", pool="mean", progress=progress)
    states = captured.to_numpy().astype(np.float64)  # [replies, layers, hidden]
    difference = (states[0::2] - states[1::2]).mean(axis=0)  # [layers, hidden]
    return Vectors({"means": dict(enumerate(difference))})


async def _trained(bench: Workbench, pairs: Sequence[Pair], layers: Sequence[int]) -> Vectors:
    trained = await bench.model.train(
        pairs,
        layers=layers,
        name="trained",
        positions=bench.spec.positions,
        steps=_STEPS,
        batch_size=_BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        held_out=min(_SCREENING_PAIRS, len(pairs) // 3),
        seed=bench.spec.seed,
        progress=bench.progress("training"),
    )
    return Vectors(trained, trained.metadata | {_HELD_OUT: json.dumps(trained.held_out)})
