"""What one generation keeps between its steps in order to sample: its random numbers, and the tokens that it has."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_server.engines.generation import NO_PENALTIES, Generation
from steerline_server.engines.planner.indices import Counts, Tokens
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.kernels.truncation import Truncation

_SMALLEST_NOISE = 1e-30  # so that a weight can be divided by it


class SeenTokens(NamedTuple):
    """The distinct tokens of a prompt and of its answer so far."""

    tokens: Tokens
    times_generated: Counts  # which is 0 for one that only the prompt has


class _Noise(NamedTuple):
    position: int
    values: NDArray[np.float32]


class Sampler:
    """Each method takes all of the generation's tokens so far. A step that is run again gets the same answers."""

    def __init__(self, generation: Generation) -> None:
        settings = generation.sample
        self.settings = settings
        self.draws = settings.temperature > 0
        self.penalises = settings.penalties != NO_PENALTIES
        self.truncation = Truncation(settings.temperature, settings.min_p, settings.top_k, settings.top_p)
        self._latest_noise: _Noise | None = None
        self._times_generated = dict.fromkeys(generation.prompt if self.penalises else (), 0)
        self._counted = len(generation.prompt)  # how many of its tokens are in that table

    def noise(self, tokens: Ids, count: int) -> NDArray[np.float32]:
        """Returns exponential random numbers for drawing the next token, the same on any device.

        `count` must be the same at every step, since a step that is run again gets the numbers that it had.
        """
        position = len(tokens)
        if self._latest_noise is None or self._latest_noise.position != position:
            # Drawn in float32, one in ten million would be 0, and let a token of any weight win.
            values = self._random.standard_exponential(count, np.float64).clip(min=_SMALLEST_NOISE)
            self._latest_noise = _Noise(position, values.astype(np.float32))
        return self._latest_noise.values

    def seen(self, tokens: Ids) -> SeenTokens:
        """Returns what the penalties need. Only a sampler that `penalises` has it."""
        counts = self._times_generated
        for token in tokens[self._counted :]:
            counts[token] = counts.get(token, 0) + 1
        self._counted = len(tokens)
        return SeenTokens(np.fromiter(counts.keys(), np.int64), np.fromiter(counts.values(), np.int64))

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self.settings.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)  # NumPy takes no negative seed
