"""Numbers and lists as they are written in sentences."""

import math
from collections.abc import Iterable

from steerline_analysis.statistics.inference import Interval

NO_VALUE = "(no value)"
INTERVENTIONS = {
    "amplify": "added",
    "suppress": "subtracted",
    "knockout": "knocked out to zero",
    "mean_knockout": "knocked out to the mean",
}
READOUTS = {
    "target": "under the target's question",
    "asked": "under its own question",
    "story": "on the story's tokens",
}


def number(value: float, digits: int = 2) -> str:
    if math.isnan(value):
        return NO_VALUE
    if 0 < abs(value) < 0.1:
        digits += 1  # so that a small effect, or an interval's end near zero, does not read as none
    return f"{value:.{digits}f}"


def interval(estimate: Interval) -> str:
    if math.isnan(estimate["value"]):
        return NO_VALUE
    if math.isnan(estimate["low"]):
        return f"{number(estimate['value'])} [no interval]"
    return f"{number(estimate['value'])} [{number(estimate['low'])}, {number(estimate['high'])}]"


def listing(words: Iterable[str]) -> str:
    """Returns `a, b and c`, or '' for no words."""
    words = list(words)
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def claims_in_words(numbers: list[int]) -> str:
    """Takes rising numbers, and returns words such as "claim 1", "claims 3 to 6" or "claims 7, 9 and 10"."""
    first = numbers[0]
    last = numbers[-1]
    if len(numbers) == 1:
        return f"claim {first}"
    are_adjacent = numbers == list(range(first, last + 1))
    if are_adjacent and len(numbers) > 2:
        return f"claims {first} to {last}"
    return f"claims {listing(map(str, numbers))}"
