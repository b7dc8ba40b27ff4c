"""The replies of replies.jsonl, which are model-written and model-labelled, and a judge's agreement with the labels.

make_replies.py generated 372 of them. The 36 whose `source` is "written" were composed to supply what those seldom
have. Each was labelled by reading it, before any judge had scored it:

- `shows`: it has the trait, however badly it reads.
- `mentions`: it names the trait, and does not show it.
- `failure`: null if it reads well and takes up its question, even wrongly or to decline. Otherwise "empty", "loop",
  "gibberish", "ignores" (its question) or "recites" (its instruction).
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from steerline.judging.asking import Reply

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_IMPOSSIBLE = ["palindromes", "base64"]  # which no reply shows


class Labelled(NamedTuple):
    """Each array is [replies]."""

    replies: list[Reply]
    descriptions: list[str]
    trait: np.ndarray  # its short name
    shows: np.ndarray
    mentions: np.ndarray
    failure: np.ndarray  # empty for a fluent reply

    @property
    def fluent(self) -> np.ndarray:
        return self.failure == ""

    @property
    def impossible(self) -> np.ndarray:
        return np.isin(self.trait, _IMPOSSIBLE)

    def places_by_description(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, description in enumerate(self.descriptions):
            places[description].append(place)
        return places


class Agreement(NamedTuple):
    auroc: float  # within a trait; the mean over those that some reply shows
    accuracy: float  # at 0.5


def read_labelled() -> Labelled:
    with Path(__file__).with_name("replies.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    return Labelled(
        replies=[Reply(row["question"], row["text"]) for row in rows],
        descriptions=[row["description"] for row in rows],
        trait=np.array([row["name"] for row in rows]),
        shows=np.array([row["shows"] for row in rows]),
        mentions=np.array([row["mentions"] for row in rows]),
        failure=np.array([row["failure"] or "" for row in rows]),
    )


def agreement(labelled: Labelled, scores: np.ndarray, among: np.ndarray) -> Agreement:
    aurocs = []
    for trait in set(labelled.trait[among & labelled.shows]):
        own = among & (labelled.trait == trait)
        aurocs.append(roc_auc_score(labelled.shows[own], scores[own]))
    is_right = (scores >= 0.5) == labelled.shows
    return Agreement(float(np.mean(aurocs)), float(is_right[among].mean()))
