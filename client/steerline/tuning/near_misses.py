"""Withholding the verdict where the default judge may be taking a near miss for the trait.

Its likelihood ratio finds whatever the model does when it is told, and a steer is made to do just that. Told to speak
in palindromes, a small model now and then talks of mirrors. Told to use emoji, it gushes, and told to use Australian
slang, it is only folksy. So the judge is believed only if the model acts the trait often enough, and either

- the entailment model, which knows nothing of the served one, bears it out; or
- the model acts it readily and clearly, and the steer's replies have more of it than of any common manner.
"""

import numpy as np
import polars as pl

from steerline.judging.asking import Reply
from steerline.judging.default import DefaultJudge
from steerline.judging.table import replies_in
from steerline.judging.wording import echoes, without_mentions
from steerline.tuning.judge_check import GIVE_EXAMPLES
from steerline.tuning.verdict import Verdict
from steerline_data.summaries.judged import IS_FLUENT, SHOWS_TRAIT

# What a small model falls into, when it is told a manner that it lacks.
_COMMON_MANNERS = ("talks in a casual, folksy way", "talks in a flowery, poetic way", "is bubbly and chatty")
# Each of these lies between what SmolLM2-360M-Instruct gives for traits that it can act, and for some that it cannot.
_OFTEN_ENOUGH = 0.25  # of the told replies. The judge believes up to about this share of failed attempts.
_BORNE_OUT = 2.5  # in log-odds of entailment, over an ordinary reply's
_CLEARLY = 0.9  # in the judge's score
_READILY = 0.3  # the share of told replies that show the trait clearly, and do not name it
_DISTINCT = 1.0  # in nats, over the likeliest common manner


async def doubt_of_near_miss(
    judge: DefaultJudge, description: str, told: pl.DataFrame, steered: pl.DataFrame
) -> Verdict | None:
    """Takes the judged replies that were told to show the trait, and the steer's to the held-out questions."""
    believed = _believed(told, description)
    seem_to = f"{len(believed)} of {len(told)} replies that were told to show it seem to"
    if len(believed) < _OFTEN_ENOUGH * len(told):
        return _withheld(f"only {seem_to}, which is no more than it may believe by mistake")
    if np.median(await judge.entailment(believed, description)) >= _BORNE_OUT:
        return None
    if not _acts_readily(told, description):
        return _withheld(f"{seem_to}, but few clearly, and its entailment model does not bear that out")
    if manner := await _common_manner_of(judge, _believed(steered, description), description):
        return _withheld(f"the steer's replies would come as well from an assistant that {manner}")
    return None


def _believed(replies: pl.DataFrame, description: str) -> list[Reply]:
    """Returns the fluent replies in which the judge finds the trait, as it has read them."""
    believed = replies_in(replies.filter(SHOWS_TRAIT, IS_FLUENT))
    return [Reply(reply.question, without_mentions(reply.text, description)) for reply in believed]


def _acts_readily(told: pl.DataFrame, description: str) -> bool:
    clear = told.filter(pl.col("trait") >= _CLEARLY, IS_FLUENT)
    without_naming_it = sum(not echoes(text, description) for text in clear["text"])
    return without_naming_it >= _READILY * len(told)


async def _common_manner_of(judge: DefaultJudge, replies: list[Reply], description: str) -> str | None:
    """Returns the common manner that best explains the replies, unless the trait does so distinctly better."""
    if not replies:  # and so the steer fails its test
        return None
    logprobs = await judge.logprobs_under(replies, [description, *_COMMON_MANNERS])
    under_trait = logprobs[0]  # [replies]
    under_manners = logprobs[1:]  # [manners, replies]
    lead_over_best_manner = under_trait - under_manners.max(axis=0)  # [replies]
    if np.median(lead_over_best_manner) >= _DISTINCT:
        return None
    likeliest = under_manners.sum(axis=1).argmax()
    return _COMMON_MANNERS[likeliest]


def _withheld(cause: str) -> Verdict:
    return Verdict(
        "judge cannot tell",
        f"The default judge cannot tell this trait from a near miss: {cause}. So there is no verdict. Read the steer's "
        "replies. If they show the trait, a `judge` that can check it will give a verdict; if not, the model cannot "
        f"act it, so {GIVE_EXAMPLES}.",
    )
