"""The pairs that a steer is made from: a reply with the trait, and one to the same question without it."""

from typing import NamedTuple

import polars as pl

from steerline.tuning.workbench import with_reply
from steerline_data.prompt import Prompt
from steerline_data.summaries.judged import IS_FLUENT, SHOWS_TRAIT

ENOUGH_PAIRS = 20
_MOST_PAIRS = 32
_LEAST_DIFFERENCE = 0.3  # in the judge's score


class Pair(NamedTuple):
    wanted: Prompt
    unwanted: Prompt


def pairs_that_differ(attempts: pl.DataFrame) -> list[Pair]:
    """Returns the clearest pairs of fluent replies, in which the told one shows the trait and the other does not."""
    wanted = attempts.filter("told", SHOWS_TRAIT, IS_FLUENT)
    unwanted = attempts.filter(~pl.col("told"), ~SHOWS_TRAIT, IS_FLUENT)
    joined = wanted.join(unwanted, on="question", suffix="_unwanted", maintain_order="left_right")
    difference = pl.col("trait") - pl.col("trait_unwanted")
    differing = joined.filter(difference >= _LEAST_DIFFERENCE, pl.col("token_ids") != pl.col("token_ids_unwanted"))
    ranked = differing.sort(difference * pl.col("fluency"), descending=True, maintain_order=True)
    clearest = ranked.unique(["question", "text"], keep="first", maintain_order=True).head(_MOST_PAIRS)
    rows = clearest.select("prompt_ids", "token_ids", "token_ids_unwanted").rows()
    return [Pair(with_reply(asked, with_trait), with_reply(asked, without)) for asked, with_trait, without in rows]


def given_pairs(examples: pl.DataFrame) -> list[Pair]:
    """Returns all of a trait's own examples. In their table, each wanted reply is followed by its unwanted one."""
    replies = [with_reply(*ids) for ids in examples.select("prompt_ids", "token_ids").rows()]
    return [Pair(wanted, unwanted) for wanted, unwanted in zip(replies[0::2], replies[1::2], strict=True)]
