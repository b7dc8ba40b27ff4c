"""Phase III by the design: the vignettes are a factorial experiment, with each family as a block.

    effect of t = mean over the families of (mean where t is 1 - mean where t is 0)

A term's `weight` is its standardised coefficient within families, which in a balanced design is its r there. It is on
the scale of eq. 4's betas, but its predictor is what the story says, and not another reading of the same state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import polars as pl

from steerline_analysis.statistics.inference import Families, Floats, Integers, family_means, jackknife_r, mean_of
from steerline_analysis.statistics.moments import within_correlation
from steerline_analysis.summary_fields import DesignTerm


@dataclass(frozen=True)
class DesignFit:
    terms: list[str]
    """Each factor and placebo, and then `a x b` for every two factors."""
    effects: Floats
    """[families, layers, terms], in the measure's units. An interaction is a difference of two differences."""
    weights: Floats
    """[1 + families, layers, terms]: on all families, and then without each."""

    def table(self) -> pl.DataFrame:
        """Returns each term's effect and weight at each layer."""
        effect = mean_of(self.effects)  # [layers, terms]
        weight = jackknife_r(self.weights)
        return pl.concat(
            pl.DataFrame(
                {
                    "layer": np.arange(len(effect.value)),
                    "term": term,
                    "effect": effect.value[:, i],
                    "low": effect.low[:, i],
                    "high": effect.high[:, i],
                    "weight": weight.value[:, i],
                    "weight_low": weight.low[:, i],
                    "weight_high": weight.high[:, i],
                }
            )
            for i, term in enumerate(self.terms)
        ).fill_nan(None)

    def mean_over(self, layers: Sequence[int]) -> dict[str, DesignTerm]:
        """Returns each term's effect and weight, averaged over `layers`."""
        effect = mean_of(self.effects[:, layers].mean(axis=1))  # [terms]
        weight = jackknife_r(self.weights[:, layers].mean(axis=1))
        return {
            term: DesignTerm(effect=effect[i].as_dict(), weight=weight[i].as_dict())
            for i, term in enumerate(self.terms)
        }


def fit_design(
    measure: Floats, levels: Mapping[str, Integers], factors: Sequence[str], families: Families
) -> DesignFit:
    """Returns the terms' effects on `measure` [vignettes, layers].

    `levels` has each term's 0 or 1 [vignettes]. They are fully crossed in every family.
    """
    signs = {name: 2.0 * level - 1 for name, level in levels.items()}
    # A level is half of a family, and a combination of two factors' levels a quarter: hence the 2 and the 4.
    contrasts = {name: 2 * sign for name, sign in signs.items()}
    for first, second in combinations(factors, 2):
        contrasts[f"{first} x {second}"] = 4 * signs[first] * signs[second]
    codes = np.column_stack(list(contrasts.values()))  # [vignettes, terms]
    effects = family_means(measure[:, :, None] * codes[:, None, :], families)
    return DesignFit(list(contrasts), effects, within_correlation(measure, codes, families))


def cell_means(measures: Mapping[str, Floats], levels: Mapping[str, Integers], families: Families) -> pl.DataFrame:
    """Returns the table `cells`: the mean of each measure [vignettes] at every combination of the factors' `levels`."""
    level_rows = np.column_stack(list(levels.values()))  # [vignettes, factors]
    rows = []
    for measure, values in measures.items():
        for combination in product((0, 1), repeat=len(levels)):
            inside = (level_rows == combination).all(axis=1)
            mean = mean_of(family_means(values[inside], families[inside])).as_dict()
            name = ", ".join(f"{factor}={level}" for factor, level in zip(levels, combination, strict=True))
            rows.append(
                {"measure": measure, "cell": name, "mean": mean["value"], "low": mean["low"], "high": mean["high"]}
            )
    return pl.DataFrame(rows).fill_nan(None)
