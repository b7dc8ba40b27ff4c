"""Seeded prompts and vectors. Each seed gives new prompts, so that no contender can gain from a cache."""

import re
from typing import NamedTuple

import numpy as np

CHOICES = ["1", "2", "3", "4", "5"]
VECTORS = 8  # how many directions the workloads choose from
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


class UnitSteer(NamedTuple):
    """A steer as the peers take it. In a score it is relative; in a generation, `alpha` times `unit` is added."""

    unit: np.ndarray  # [hidden], of length 1
    layer: int
    alpha: float
    positions: str  # "last", "0:" or, in a generation, "all" or "answer"


def story_prompts(count: int, seed: int, sentences: int = 3) -> list[str]:
    """Returns prompts with no common start, of about 10 tokens for each sentence."""
    rng = np.random.default_rng(seed)
    return [_sentences(rng, sentences) for _ in range(count)]


def rating_prompts(count: int, seed: int) -> list[str]:
    """Returns prompts of about 85 tokens, of which about 50 are a common instruction.

    The seed's digits come first, the last one leading, so that the prompts of two seeds part ways at once.
    """
    digits = " ".join(reversed(str(seed)))
    return [f"{digits}. {_INSTRUCTION} {story}\nRating:\n" for story in story_prompts(count, seed)]


def directions(layers: int, hidden: int, count: int) -> dict[str, np.ndarray]:
    """Returns random vectors named v0, v1 and so on, each [layers, hidden]."""
    rng = np.random.default_rng(0)
    return {f"v{index}": rng.normal(size=(layers, hidden)).astype(np.float32) for index in range(count)}


def documents(count: int, seed: int) -> list[str]:
    """Returns unrelated texts whose lengths spread evenly, on a log scale, from about 16 to about 512 tokens."""
    rng = np.random.default_rng(seed)
    sentence_counts = rng.permutation(np.geomspace(2, 53, count))
    return [_sentences(rng, round(sentences)) for sentences in sentence_counts]


def vocabulary() -> list[str]:
    """Returns every word of every workload."""
    text = " ".join([_INSTRUCTION, "Rating: .", *"0123456789", *_WHO, *_DID, *_WHAT, *_WHEN])
    return sorted(set(re.findall(r"\w+|[^\w\s]+", text)))


def _sentences(rng: np.random.Generator, count: int) -> str:
    return " ".join(
        f"{rng.choice(_WHO)} {rng.choice(_DID)} the {rng.choice(_WHAT)} {rng.choice(_WHEN)}." for _ in range(count)
    )
