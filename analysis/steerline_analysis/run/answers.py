"""The model's answer to a concept's question, from the scores of its two labels."""

import numpy as np
from scipy.special import logsumexp

from steerline_analysis.statistics.inference import Floats
from steerline_analysis.study.file import Labels
from steerline_analysis.study.prompts import spellings
from steerline_data.store.results import Results


def label_log_odds(logprobs: Floats, scores: Results, labels: Labels) -> Floats:
    """Returns the log odds [rows] of the positive label against the negative one, each summed over its spellings.

    `logprobs` [rows, choices] are from the table `scores`, whose request names the spellings.
    """
    is_positive = np.isin(scores.manifest.request["choices"], spellings(labels.positive))
    return np.asarray(logsumexp(logprobs[:, is_positive], axis=1) - logsumexp(logprobs[:, ~is_positive], axis=1))
