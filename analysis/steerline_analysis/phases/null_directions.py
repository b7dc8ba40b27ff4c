"""What eq. 4 gives with directions that have the pairs' spread but none of their signal."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from steerline_analysis.phases.directions import unit_rows
from steerline_analysis.phases.purify import purifying_weights
from steerline_analysis.statistics.inference import Floats, Integers
from steerline_analysis.statistics.moments import fit

DRAWS = 199


@dataclass(frozen=True)
class NullFits:
    beta: Floats
    """[draws, layers, terms]: a term's beta when its direction alone is replaced by a null one."""
    r2: Floats
    """[draws, layers]: R2 when every term's direction is replaced."""


def fit_null_directions(states: Floats, target: Floats, differences: Mapping[str, Floats], seed: int) -> NullFits:
    """Returns eq. 4's fits to the target's projections `target` [vignettes, layers], with null directions.

    `states` are [vignettes, layers, hidden], and `differences` has each term's kept pairs [pairs, layers, hidden].

    A null direction is the mean of the centred differences under random signs. Without the centring it would point
    along the true direction. A draw keeps its signs at every layer, so that means over layers have their null too.
    """
    random = np.random.default_rng(seed)
    pair_weights = {term: _pair_weights(len(pairs), random) for term, pairs in differences.items()}
    terms = len(differences)
    vignettes, layers = target.shape
    chosen = _directions_of_fits(terms)  # [fits, draws, terms]

    beta = np.empty((DRAWS, layers, terms))
    r2 = np.empty((DRAWS, layers))
    for layer in range(layers):
        sums = [pair_weights[term] @ pairs[:, layer] for term, pairs in differences.items()]
        directions = unit_rows(np.vstack(sums))  # [terms * (1 + draws), hidden]
        cosines = directions @ directions.T
        projections = directions @ states[:, layer].astype(np.float64).T  # [terms * (1 + draws), vignettes]

        grams = cosines[chosen[..., :, None], chosen[..., None, :]]  # [fits, draws, terms, terms]
        purified = purifying_weights(grams).weights @ projections[chosen]  # [fits, draws, terms, vignettes]
        response = np.broadcast_to(target[:, layer], (len(chosen), DRAWS, 1, vignettes))
        variables = np.concatenate([response, purified], axis=2)
        variables -= variables.mean(axis=-1, keepdims=True)
        fitted = fit(variables @ variables.swapaxes(-1, -2))

        for term in range(terms):
            beta[:, layer, term] = fitted.beta[term, :, term]
        r2[:, layer] = fitted.r2[-1]
    return NullFits(beta, r2)


def _pair_weights(pairs: int, random: np.random.Generator) -> Floats:
    """Returns weights [1 + draws, pairs] that sum a term's differences to its true direction, and to each null one."""
    signs = random.choice([-1.0, 1.0], size=(DRAWS, pairs))
    # Centring the signs equals centring the differences, and costs nothing.
    return np.vstack([np.ones(pairs), signs - signs.mean(axis=1, keepdims=True)])


def _directions_of_fits(terms: int) -> Integers:
    """Returns the direction that each fit takes for each term, as indices [terms + 1 fits, draws, terms].

    They index the stack of each term's true direction, followed by its null ones. Fit t replaces term t alone, and the
    last fit replaces all terms.
    """
    true_index = np.arange(terms) * (1 + DRAWS)  # [terms]
    null_index = true_index + np.arange(1, 1 + DRAWS)[:, None]  # [draws, terms]
    replaced = np.vstack([np.eye(terms, dtype=bool), np.ones(terms, dtype=bool)])  # [fits, terms]
    return np.where(replaced[:, None, :], null_index, true_index)
