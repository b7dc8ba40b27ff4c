"""What `train` minimises, as a function of each reply's mean logprob per token.

    a lone example:   -wanted
    a pair:           -wanted - log sigmoid(BETA * (gain of wanted - gain of unwanted))

A reply's *gain* is its logprob under the vectors, less that without them. The first term keeps the wanted reply likely,
which the second alone would not. The second favours what tells the two replies apart over what they share.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BETA = 2.0  # a margin of about 1 / BETA nats a token is what the preference asks for

Logprobs = NDArray[np.float64]
"""[examples, sides]: the wanted reply's and, for pairs, the unwanted reply's."""


class Objective(NamedTuple):
    losses: NDArray[np.float64]  # [examples]
    slopes: NDArray[np.float64]  # [examples, sides]: the derivative of each example's loss by each of its logprobs


def objective(steered: Logprobs, unsteered: Logprobs) -> Objective:
    nll = -steered[:, 0]
    if steered.shape[1] == 1:
        return Objective(nll, slopes=np.full_like(steered, -1))
    gains = steered - unsteered
    margin = BETA * (gains[:, 0] - gains[:, 1])
    preference = np.logaddexp(0, -margin)  # -log sigmoid(margin)
    pull = BETA * np.exp(-np.logaddexp(0, margin))  # BETA * sigmoid(-margin)
    return Objective(nll + preference, slopes=np.stack([-1 - pull, pull], axis=1))
