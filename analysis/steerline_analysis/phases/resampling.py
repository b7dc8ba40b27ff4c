"""How far eq. 4 would move if the directions came from another sample of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerline_analysis.phases.directions import unit_rows
from steerline_analysis.phases.purify import purifying_weights
from steerline_analysis.statistics.inference import Floats
from steerline_analysis.statistics.moments import correlation, fit

DRAWS = 100


@dataclass(frozen=True)
class ResampledFits:
    beta: Floats
    """[draws, layers, terms]"""
    r2: Floats
    """[draws, layers]"""
    r_truth: Floats
    """[draws, layers]"""


def fit_resampled_directions(states: Floats, truth: Floats, differences: Sequence[Floats], seed: int) -> ResampledFits:
    """Returns eq. 4's fits under a Bayesian bootstrap of the kept pairs.

    `states` are [vignettes, layers, hidden] and `truth` is [vignettes]. `differences` are [pairs, layers, hidden]: the
    target's first, then each term's.

    Leaving out families holds the directions fixed, and so would take their chance errors for a finding.
    """
    random = np.random.default_rng(seed)
    pair_weights = [random.exponential(size=(DRAWS, len(pairs))) for pairs in differences]
    vignettes, layers, _ = states.shape
    terms = len(differences) - 1
    truths = np.broadcast_to(truth, (DRAWS, 1, vignettes))

    beta = np.empty((DRAWS, layers, terms))
    r2 = np.empty((DRAWS, layers))
    r_truth = np.empty((DRAWS, layers))
    for layer in range(layers):
        sums = [weights @ pairs[:, layer] for weights, pairs in zip(pair_weights, differences, strict=True)]
        directions = unit_rows(np.stack(sums, axis=1))  # [draws, 1 + terms, hidden]
        layer_states = states[:, layer].astype(np.float64)
        projections = np.tensordot(directions, layer_states, axes=(2, 1))  # [draws, 1 + terms, vignettes]
        on_target, on_terms = projections[:, :1], projections[:, 1:]
        of_terms = directions[:, 1:]
        purified = purifying_weights(of_terms @ of_terms.swapaxes(1, 2)).weights @ on_terms

        variables = np.concatenate([on_target, purified, truths], axis=1)
        variables -= variables.mean(axis=-1, keepdims=True)
        covariance = variables @ variables.swapaxes(1, 2)  # the target is its first variable, and the truth its last
        fitted = fit(covariance[:, :-1, :-1])
        beta[:, layer] = fitted.beta
        r2[:, layer] = fitted.r2
        r_truth[:, layer] = correlation(covariance)[:, 0, -1]
    return ResampledFits(beta, r2, r_truth)
