"""Pairs for the indirect-object task (Wang et al. 2022). The sentences are model-written.

A source names two people and then one of them again, so its answer is the other. Its prompt repeats that other
instead, which swaps the answer and changes one token. Every name is one of GPT-2's tokens.
"""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np

_NAMES = [
    *("Alice", "Anna", "Claire", "Emily", "Grace", "Helen", "Kate", "Laura", "Rachel", "Sarah"),
    *("Adam", "Brian", "Daniel", "David", "George", "Henry", "Mark", "Paul", "Peter", "Tom"),
]
# These have 14 tokens each and their names in the same places, so that a position means the same in all of them.
ALIGNED_STORIES = [
    "When {} and {} got to the library, {} lent a book to",
    "After {} and {} walked into the kitchen, {} passed a plate to",
    "While {} and {} waited at the airport, {} handed a map to",
    "Once {} and {} arrived at the office, {} gave the keys to",
    "As {} and {} sat in the park, {} threw a ball to",
    "Before {} and {} left for the beach, {} offered a hat to",
]
STORIES = [
    *ALIGNED_STORIES,
    "Then {} and {} went shopping, and {} gave a bag to",
    "Yesterday {} and {} had lunch together. {} passed the salt to",
    "The friends {} and {} found a coin in the street. {} gave it to",
    "On Monday, {} and {} had a long meeting, and afterwards {} sent a note to",
    "At the party, {} and {} were talking when {} handed a glass to",
    "Because {} and {} were working late at the hospital, {} brought some coffee to",
]


class Pair(NamedTuple):
    prompt: str
    source: str
    choices: list[str]  # the source's answer, and then the prompt's


# No workload's pairs start as this one does.
WARM_UP_PAIRS = [Pair("Tom met Anna. Anna waved to", "Tom met Anna. Tom waved to", [" Anna", " Tom"])]


def pairs(count: int, seed: int, stories: list[str] = STORIES) -> list[Pair]:
    """Returns pairs that share no sentence. The source's answer is named first in every other one."""
    settings = list(product(stories, permutations(_NAMES, 2)))
    chosen = np.random.default_rng(seed).choice(len(settings), count, replace=False)
    made = []
    for number, index in enumerate(chosen):
        story, (first, second) = settings[index]
        answer, subject = (first, second) if number % 2 == 0 else (second, first)
        prompt = story.format(first, second, answer)
        source = story.format(first, second, subject)
        made.append(Pair(prompt, source, [f" {answer}", f" {subject}"]))
    return made
