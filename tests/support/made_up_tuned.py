"""A `Tuned` with made-up numbers and replies, for the tests of all that surrounds the search."""

from dataclasses import replace

import numpy as np
import polars as pl

from steerline_data.steer import Steer
from steerline_data.trait import Trait
from steerline_data.tuned.record import HELD_OUT_SCHEMA, REPLIES_SCHEMA, TRIALS_SCHEMA, Tuned
from steerline_data.vectors import Vectors

TRIALS = [
    ("means", 16, "16", 0.5, "relative", 0.9, 0.9, 0.3, 1.9, False),
    ("means", 16, "16", 0.2, "relative", 0.4, 0.2, 0.95, 0.2, False),
    ("means", 16, "16", 0.35, "relative", 0.7, 0.6, 0.8, 0.7, False),
    ("means", 8, "8-23", 0.02, "relative", 0.5, 0.3, 0.9, 0.3, False),
    ("means", 8, "8-23", 0.04, "relative", 0.8, 0.7, 0.6, 0.9, False),
    ("train", 12, "12", 0.7, "absolute", 1.1, 0.55, 0.93, 0.4, False),
    ("train", 12, "12", 1.0, "absolute", 1.3, 0.85, 0.88, 0.8, True),
    ("train", 12, "12", 1.4, "absolute", 1.2, 0.95, 0.5, 1.6, False),
    ("means", 4, "4", 0.2, "relative", 0.1, None, None, None, False),
]
HELD_OUT = [
    ("steered", 9, 0.82, 0.7, 0.91, 0.86, 0.77, 0.94, 0.81, 0.65, 0.97, None, None, None),
    ("unsteered", 9, 0.02, 0.0, 0.05, 0.95, 0.9, 0.99, None, None, None, 0.8, 0.68, 0.9),
    ("prompted", 9, 0.61, 0.45, 0.76, 0.9, 0.82, 0.96, None, None, None, 0.21, -0.02, 0.4),
    ("random", 9, 0.04, 0.01, 0.08, 0.91, 0.84, 0.97, 0.12, 0.09, 0.15, 0.78, 0.66, 0.88),
]


def made_up_tuned(name="pirate", hidden=64, alpha=1.0, layer=1, **changes):
    """A steer that works. The steered reply to question N has a trait of N / 10, and the questions are shuffled."""
    replies = [
        (case, f"Question {number}?", f"The {case} reply {number}.", number / 10, 1.0, None)
        for case in ("steered", "unsteered", "prompted", "random")
        for number in (3, 8, 0, 5, 1, 7, 2, 6, 4)
    ]
    tuned = Tuned(
        trait=Trait("talks like a pirate", name=name),
        model="a/model",
        judge="a judge",
        judge_auroc=0.97,
        outcome="works",
        reason="It is ahead of the unsteered model and of a random direction, and stays fluent.",
        steers=[Steer(name, [layer], alpha=alpha, positions="reply")],
        vectors=Vectors({name: {layer: np.random.default_rng(layer).normal(size=hidden)}}),
        trials=pl.DataFrame(TRIALS, TRIALS_SCHEMA, orient="row"),
        held_out=pl.DataFrame(HELD_OUT, HELD_OUT_SCHEMA, orient="row"),
        replies=pl.DataFrame(replies, REPLIES_SCHEMA, orient="row"),
    )
    return replace(tuned, **changes)


def never_tried():
    """A search that ended before its first trial."""
    return Tuned(
        trait=Trait("answers in Klingon"),
        model="a/model",
        judge="a judge",
        outcome="cannot act",
        reason="Told to, the model showed it in 1 of 9 replies. Give examples.",
        replies=made_up_tuned().replies.filter(pl.col("case").is_in(["prompted", "unsteered"])),
    )
