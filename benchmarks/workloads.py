"""Seeded prompts and vectors. Each seed gives new prompts, so that no contender can gain from a cache."""

import re
from typing import NamedTuple

import numpy as np

CHOICES = ["1", "2", "3", "4", "5"]
_INSTRUCTION = (
    "You will read a short account of something that happened at work. Judge how much the event will matter to the "
    "team a year from now, on a scale from 1 (not at all) to 5 (a great deal).\nAccount:"
)
_WHO = [
    "The manager",
    "A new clerk",
    "Our driver",
    "The night nurse",
    "An engineer",
    "The cook",
    "A student",
    "My aunt",
]
_DID = ["moved", "lost", "repaired", "sold", "painted", "counted", "ordered", "forgot", "cleaned", "borrowed"]
_WHAT = ["old ladder", "spare keys", "blue van", "monthly report", "coffee machine", "front door", "price list"]
_WHEN = ["before lunch", "last week", "after the storm", "at dawn", "during the audit", "in a hurry", "once again"]


class Cell(NamedTuple):
    """One relative steer of a sweep."""

    unit: np.ndarray
    layer: int
    alpha: float
    positions: str  # "last" or "all"


def story_prompts(count: int, seed: int) -> list[str]:
    """About 30 tokens each, with nothing in common."""
    rng = np.random.default_rng(seed)
    return [_sentences(rng, 3) for _ in range(count)]


def rating_prompts(count: int, seed: int) -> list[str]:
    """About 80 tokens each, of which about 45 are the common instruction."""
    return [f"{_INSTRUCTION} {story}\nRating: " for story in story_prompts(count, seed)]


def directions(layers: int, hidden: int, count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"v{index}": rng.normal(size=(layers, hidden)).astype(np.float32) for index in range(count)}


def documents(count: int, seed: int) -> list[str]:
    """Unrelated texts whose lengths spread evenly, on a log scale, from about 16 to about 512 tokens."""
    rng = np.random.default_rng(seed)
    return [_sentences(rng, round(length)) for length in rng.permutation(np.geomspace(2, 53, count))]


def vocabulary() -> list[str]:
    """Every word of every workload."""
    text = " ".join([_INSTRUCTION, "Rating: .", *CHOICES, *_WHO, *_DID, *_WHAT, *_WHEN])
    return sorted(set(re.findall(r"\w+|[^\w\s]+", text)))


def _sentences(rng: np.random.Generator, count: int) -> str:
    return " ".join(
        f"{rng.choice(_WHO)} {rng.choice(_DID)} the {rng.choice(_WHAT)} {rng.choice(_WHEN)}." for _ in range(count)
    )
