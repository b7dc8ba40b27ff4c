"""Choosing the contexts that show a feature: its strongest peaks, and a few middling ones.

A *peak* is a token on which the feature is stronger than on any other within `REACH` tokens; of equals, the first. So
the contexts of two peaks never overlap. Peaks that end the same `_PHRASE_TOKENS` tokens are repeats of one phrase, as
in boilerplate, and only one of them is kept. Ties go to the peak that comes first in the dump.
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.features.stretches import Active, Stretch

_BEFORE = 15  # tokens of a context before its peak
_AFTER = 5
REACH = _BEFORE + _AFTER
_PHRASE_TOKENS = 8
_MIDDLING = 3  # contexts of each feature
_MIDDLING_SPREAD = 0.25  # of the feature's highest activation: how far a middling peak may be from half of that

Phrase = tuple[int, ...]  # token ids


@dataclass(frozen=True)
class Peak:
    """A peak and the tokens around it, as far as the dump holds them without a gap."""

    row: int
    id: str
    position: int
    start: int  # the position of the first of `token_ids`
    token_ids: list[int]
    activations: list[float]  # the feature's, on each of those tokens

    @property
    def activation(self) -> float:
        return self.activations[self.position - self.start]


class _Track(NamedTuple):
    """One feature's activations along a stretch."""

    stretch: Stretch
    activations: NDArray[np.float32]  # [tokens]

    def phrase(self, token: int) -> Phrase:
        first = max(self._context(token).start, token - _PHRASE_TOKENS + 1)
        return tuple(self.stretch.token_ids[first : token + 1].tolist())

    def peak(self, token: int) -> Peak:
        context = self._context(token)
        return Peak(
            row=self.stretch.table["row"][token].as_py(),
            id=self.stretch.table["id"][token].as_py(),
            position=int(self.stretch.positions[token]),
            start=int(self.stretch.positions[context.start]),
            token_ids=self.stretch.token_ids[context].tolist(),
            activations=self.activations[context].tolist(),
        )

    def _context(self, token: int) -> slice:
        places = self.stretch.places
        near = np.arange(max(token - _BEFORE, 0), min(token + _AFTER + 1, len(places)))
        # A token is as far away in the text as in the stretch, unless a gap or a text's end lies between.
        joined = near[places[near] - places[token] == near - token]
        return slice(int(joined[0]), int(joined[-1]) + 1)


class _Ranked(NamedTuple):
    cost: float  # the lower the better
    phrase: Phrase
    peak: Peak


class _Shortlist:
    """The peaks of the lowest cost so far, each of another phrase."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.ranked: list[_Ranked] = []  # the best first

    def offer(self, track: _Track, tokens: NDArray[np.int64], costs: NDArray[np.float64]) -> None:
        """Takes a stretch's peaks, as their tokens and their costs: both [peaks]."""
        for index in np.argsort(costs, kind="stable"):
            token = int(tokens[index])
            cost = float(costs[index])
            if len(self.ranked) == self._size and cost >= self.ranked[-1].cost:
                return
            phrase = track.phrase(token)
            if any(held.phrase == phrase and held.cost <= cost for held in self.ranked):
                continue
            others = [held for held in self.ranked if held.phrase != phrase]
            bisect.insort(others, _Ranked(cost, phrase, track.peak(token)), key=lambda held: held.cost)
            self.ranked = others[: self._size]


class PeakSearch:
    """Finds the peaks of some features in a dump's stretches, which must have a margin of `REACH`."""

    def __init__(self, maxima: Mapping[int, float], examples: int) -> None:
        """`maxima` has each feature's highest activation in the whole dump."""
        self._maxima = maxima
        self._strongest = {feature: _Shortlist(examples) for feature in maxima}
        # These have room to spare, since any of them may turn out to be among the strongest.
        self._middling = {feature: _Shortlist(examples + _MIDDLING) for feature in maxima}

    def add(self, stretch: Stretch) -> None:
        active = stretch.active()
        wanted = active.take(np.isin(active.features, list(self._maxima)))
        for feature in np.unique(wanted.features).tolist():
            self._add_feature(feature, stretch, wanted.take(wanted.features == feature))

    def strongest(self, feature: int) -> list[Peak]:
        return [held.peak for held in self._strongest[feature].ranked]

    def middling(self, feature: int) -> list[Peak]:
        """Returns the other peaks that are nearest to half the feature's highest activation, the strongest first."""
        shown = {held.phrase for held in self._strongest[feature].ranked}
        others = [held.peak for held in self._middling[feature].ranked if held.phrase not in shown]
        return sorted(others[:_MIDDLING], key=lambda peak: -peak.activation)

    def _add_feature(self, feature: int, stretch: Stretch, active: Active) -> None:
        is_peak = _are_peaks(stretch.places[active.tokens], active.activations)
        peaks = active.take(is_peak & stretch.owned[active.tokens])
        track = _Track(stretch, np.zeros(len(stretch.places), np.float32))
        track.activations[active.tokens] = active.activations

        heights = peaks.activations.astype(np.float64)  # [peaks]
        self._strongest[feature].offer(track, peaks.tokens, -heights)
        highest = self._maxima[feature]
        from_half = np.abs(heights - highest / 2)
        is_middling = from_half <= _MIDDLING_SPREAD * highest
        self._middling[feature].offer(track, peaks.tokens[is_middling], from_half[is_middling])


def _are_peaks(places: NDArray[np.int64], activations: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Takes the tokens on which one feature is active, and tells which are peaks. All three are [active tokens].

    Each round compares every one of them with the `step`th after it, and the weaker of a pair within reach loses.
    """
    is_peak = np.ones(len(places), np.bool_)
    for step in range(1, REACH + 1):
        within_reach = places[step:] - places[:-step] <= REACH  # [pairs]
        if not within_reach.any():
            break
        later_is_stronger = activations[step:] > activations[:-step]
        is_peak[:-step] &= ~(within_reach & later_is_stronger)
        is_peak[step:] &= ~(within_reach & ~later_is_stronger)
    return is_peak
