"""Manipulation checks: within families, does a measure follow what it should, and that more than anything else?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from steerline_analysis.statistics.inference import Families, Flags, Floats, Integers, jackknife, jackknife_r
from steerline_analysis.statistics.moments import within_correlation
from steerline_analysis.summary_fields import Correlations

TRUTH = "truth"


@dataclass(frozen=True)
class FactorCorrelations:
    """How a measure correlates, within families, with the truth or with the terms' levels."""

    factors: list[str]
    """What the measure should follow comes first."""
    r: Floats
    """[1 + families, layers, factors]: on all families, and then without each."""
    bound: float
    """The r with the first factor must be above this."""
    others_are_rivals: bool
    """Whether it should follow the first more than each of the others. If not, it should rise with those too."""

    def passes(self) -> Flags:
        """Returns which checks [layers, factors] pass, each by its whole interval.

        A rival's check is that the measure follows it less, and the first factor passes only if all of those do.
        """
        low = jackknife_r(self.r).low  # [layers, factors]
        follows_first = low[:, 0] > self.bound
        if not self.others_are_rivals:
            return np.column_stack([follows_first, low[:, 1:] > 0])
        with_first, with_rivals = self.r[..., :1], self.r[..., 1:]
        # To follow a rival backwards is to follow it, so the first must lead both r and -r.
        leads = (jackknife(with_first - with_rivals).low > 0) & (jackknife(with_first + with_rivals).low > 0)
        return np.column_stack([follows_first & leads.all(axis=1), leads])

    def table(self) -> pl.DataFrame:
        """Returns a row for each layer and factor."""
        r = jackknife_r(self.r)
        layers, factors = r.value.shape
        return pl.DataFrame(
            {
                "layer": np.repeat(np.arange(layers), factors),
                "factor": self.factors * layers,
                "r": r.value.ravel(),
                "low": r.low.ravel(),
                "high": r.high.ravel(),
                "passes": self.passes().ravel(),
            }
        ).fill_nan(None)

    def mean_over(self, layers: Sequence[int]) -> Correlations:
        """Returns each factor's mean r over `layers`, with its interval and whether that passes."""
        as_one_layer = replace(self, r=self.r[:, layers].mean(axis=1, keepdims=True))
        r = jackknife_r(as_one_layer.r)[0]  # [factors]
        [passes] = as_one_layer.passes()
        return {name: {**r[i].as_dict(), "passes": bool(passes[i])} for i, name in enumerate(self.factors)}


def follows_own_factor(
    projection: Floats, term: str, levels: Mapping[str, Integers], families: Families, bound: float
) -> FactorCorrelations:
    """Checks that a term's purified `projection` [vignettes, layers] follows it, more than the others in `levels`."""
    factors = [term, *(name for name in levels if name != term)]
    codes = np.column_stack([levels[name] for name in factors]).astype(np.float64)
    return FactorCorrelations(factors, within_correlation(projection, codes, families), bound, others_are_rivals=True)


def follows_truth(
    measure: Floats, truth: Floats, levels: Mapping[str, Integers], families: Families, bound: float
) -> FactorCorrelations:
    """Checks that `measure` [vignettes, layers] follows `truth` [vignettes], and rises with each factor in `levels`."""
    codes = np.column_stack([truth, *levels.values()]).astype(np.float64)
    truth_name = f"the {TRUTH}" if TRUTH in levels else TRUTH  # a factor may have that name
    r = within_correlation(measure, codes, families)
    return FactorCorrelations([truth_name, *levels], r, bound, others_are_rivals=False)
