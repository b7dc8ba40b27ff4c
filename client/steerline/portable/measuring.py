"""How much of the live steer's effect another form of it keeps.

The *effect* is the change in each reply token's logprob. With sums over all the tokens,

    kept = 1 - sum |logprob under the other form - logprob under the live steer|
               / sum |logprob unsteered - logprob under the live steer|

So an exact copy keeps 1, and no steer at all keeps 0. For a small steer, half the dose keeps a half and twice the
dose nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline.client import Client
from steerline.methods.common import GridVectors
from steerline.portable.replies import Reply
from steerline.portable.request import Request
from steerline.runner.task import OnProgress
from steerline_data.errors import SteerlineError
from steerline_data.steer import Steer

_LEAST_EFFECT = 1e-3  # in nats a token: the tolerance of a logprob in float32
Logprobs = NDArray[np.float64]  # [tokens], of one reply after another


class Kept(NamedTuple):
    share: float
    low: float | None  # its 95% interval over the prompts, which takes two or more
    high: float | None


@dataclass(frozen=True)
class LiveEffect:
    """What the live steer does to the replies' logprobs."""

    replies: Sequence[Reply]
    unsteered: Logprobs
    steered: Logprobs

    @classmethod
    def measure(cls, client: Client, request: Request, replies: Sequence[Reply]) -> "LiveEffect":
        unsteered = reply_logprobs(client, replies, progress=request.progress("measuring the unsteered model"))
        progress = request.progress("measuring the live steer")
        steered = reply_logprobs(client, replies, request.steers, request.sets, progress)
        effect = cls(replies, unsteered, steered)
        if effect.size < _LEAST_EFFECT:
            raise SteerlineError(
                f"the steer moves these replies' logprobs by {effect.size:.1g} nats a token, which is too little to "
                "measure; raise its alpha, or give prompts on which it acts"
            )
        return effect

    @property
    def size(self) -> float:
        """Returns how far the steer moves a token's logprob, on average, in nats."""
        return float(np.abs(self.steered - self.unsteered).mean())

    def kept_by(self, other: Logprobs) -> Kept:
        import polars as pl  # which is slow to load

        from steerline_data.summaries.estimates import estimate

        whole = np.abs(self.unsteered - self.steered)
        missed = np.abs(other - self.steered)
        prompt_of_token = [reply.prompt for reply in self.replies for _ in reply.token_ids]
        tokens = pl.DataFrame({"prompt": prompt_of_token, "_amount": whole - missed, "_weight": whole})
        prompts = tokens.group_by("prompt", maintain_order=True).sum()
        kept = estimate(prompts, [], "share").with_columns(pl.col("high").clip(upper_bound=1))
        return Kept(**kept.select(Kept._fields).row(0, named=True))


def reply_logprobs(
    client: Client,
    replies: Sequence[Reply],
    steers: Sequence[Steer] = (),
    vectors: GridVectors = None,
    progress: OnProgress | None = None,
) -> Logprobs:
    """Returns the logprobs that the replies' tokens would have had, had they been generated under the steers."""
    logprobs = []
    done = 0
    # A call's texts share their steers, whose positions depend on the prompt.
    for own_steers, alike in groupby(replies, key=lambda reply: reply.as_generating(steers)):
        texts = [reply.as_prompt() for reply in alike]
        tokens = client.loss(texts, on="@reply", per_token=True, background=own_steers, vectors=vectors)
        logprobs += tokens.sort("row", "position")["logprob"].to_list()
        done += len(texts)
        if progress:
            progress(done, len(replies))
    return np.array(logprobs)
