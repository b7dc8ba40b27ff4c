"""Phase III: the target's projection as a weighted sum of the purified projections (eq. 4).

z(h . v_target) = b_0 + sum over the terms t of b_t * z(h . pure_t) + error
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl
from statsmodels.regression.linear_model import OLS
from statsmodels.tools import add_constant

from steerline_analysis.statistics.inference import (
    ALL_FAMILIES,
    Families,
    Flags,
    Floats,
    jackknife_beta,
    jackknife_r,
    jackknife_r2,
)
from steerline_analysis.statistics.moments import correlation, fit_by_family, leave_one_out, z_scores
from steerline_data.errors import SteerlineError


@dataclass(frozen=True)
class Regression:
    """In `beta`, `r2` and `r_truth`, row 0 is the fit on all families and row g the fit without family g."""

    terms: list[str]
    beta: Floats
    """[1 + families, 2, layers, terms]: z-scored once, and afresh for each fit."""
    r2: Floats
    """[1 + families, layers]"""
    r_truth: Floats
    """[1 + families, layers]"""
    estimable: Flags
    """[layers]: false where a projection is constant or the projections are collinear."""
    table: pl.DataFrame
    """`layer`, `term`, `beta`, the paper's plain `p`, `r2`, `r_truth`, and `p_family` and intervals by family."""


@dataclass(frozen=True)
class _OrdinaryFit:
    beta: Floats
    """[layers, terms]"""
    p: Floats
    """[layers, terms], as if the vignettes were independent."""
    r2: Floats
    """[layers]"""


def project(states: Floats, directions: Floats) -> Floats:
    """Returns projections [prompts, layers] of `states` [prompts, layers, hidden] on one direction a layer."""
    by_layer = [states[:, layer].astype(np.float64) @ direction for layer, direction in enumerate(directions)]
    return np.stack(by_layer, axis=1)


def regress_target(target: Floats, predictors: Mapping[str, Floats], truth: Floats, families: Families) -> Regression:
    """Returns phase III's fit at every layer.

    `target` and each predictor are projections [vignettes, layers]. `truth` and `families` are [vignettes].
    """
    terms = list(predictors)
    variables = _variables(target, predictors)
    fitted = fit_by_family(variables, families)
    estimable = np.isfinite(fitted.r2[ALL_FAMILIES])
    if not estimable.any():
        raise SteerlineError(_why_unfit(variables, terms))
    against_truth = _variables(target, {"truth": np.broadcast_to(truth[:, None], target.shape)})
    r_truth = correlation(leave_one_out(against_truth, families))[..., 0, 1]  # the entry off the diagonal

    ordinary = _fit_ordinary(variables, estimable)
    beta = jackknife_beta(fitted.beta)  # [layers, terms]
    r2 = jackknife_r2(fitted.r2)  # [layers]
    r = jackknife_r(r_truth)  # [layers]
    table = pl.concat(
        pl.DataFrame(
            {
                "layer": np.arange(len(estimable)),
                "term": term,
                "beta": ordinary.beta[:, i],
                "p": ordinary.p[:, i],
                "r2": ordinary.r2,
                "r_truth": r.value,
                "p_family": beta.p[:, i],
                "low": beta.low[:, i],
                "high": beta.high[:, i],
                "r2_low": r2.low,
                "r2_high": r2.high,
                "r_truth_low": r.low,
                "r_truth_high": r.high,
                "vif": fitted.inflation[ALL_FAMILIES, :, i],
                "degenerate": ~estimable,
            }
        )
        for i, term in enumerate(terms)
    )
    return Regression(terms, fitted.beta, fitted.r2, r_truth, estimable, table.fill_nan(None))


def interaction_weights(
    target: Floats, predictors: Mapping[str, Floats], factors: Sequence[str], families: Families
) -> dict[tuple[str, str], Floats]:
    """Adds the product of every two factors to eq. 4, and returns each product's beta [1 + families, 2, layers]."""
    couples = list(combinations(factors, 2))
    products = {f"{a} x {b}": z_scores(predictors[a]) * z_scores(predictors[b]) for a, b in couples}
    beta = fit_by_family(_variables(target, {**predictors, **products}), families).beta
    return {couple: beta[..., len(predictors) + i] for i, couple in enumerate(couples)}


def rating_weights(ratings: Floats, predictors: Mapping[str, Floats], families: Families) -> pl.DataFrame:
    """Returns eq. 4's table for `ratings` [vignettes], which unlike a projection are not read from the same states."""
    vignettes, layers = next(iter(predictors.values())).shape
    response = np.broadcast_to(ratings[:, None], (vignettes, layers))
    fitted = fit_by_family(_variables(response, predictors), families)
    beta = jackknife_beta(fitted.beta)
    return pl.concat(
        pl.DataFrame(
            {
                "layer": np.arange(layers),
                "term": term,
                "beta": beta.value[:, i],
                "low": beta.low[:, i],
                "high": beta.high[:, i],
                "p_family": beta.p[:, i],
                "r2": fitted.r2[ALL_FAMILIES],
            }
        )
        for i, term in enumerate(predictors)
    ).fill_nan(None)


def ratio_trend(trigger: Floats, amplifier: Floats, depth: Floats) -> Floats:
    """Returns the slope [...] over `depth` [layers] of the trigger's share of two betas [..., layers] (VI-A).

    The share rises and falls with the paper's ratio while the amplifier's weight is positive, and unlike the ratio
    it stays bounded when that weight passes through zero.
    """
    share = trigger / (np.abs(trigger) + np.abs(amplifier))
    centred = depth - depth.mean()
    if len(depth) < 2:
        return np.full(share.shape[:-1], np.nan)
    return np.asarray(share @ centred / (centred @ centred))


def _variables(response: Floats, predictors: Mapping[str, Floats]) -> Floats:
    """Returns the z-scored response and predictors, [vignettes, layers, 1 + predictors]."""
    return z_scores(np.stack([response, *predictors.values()], axis=-1).astype(np.float64))


def _fit_ordinary(variables: Floats, estimable: Flags) -> _OrdinaryFit:
    """Fits eq. 4 itself. The fits without each family, which are thousands, come from covariances."""
    response, predictors = variables[..., 0], variables[..., 1:]
    _, layers, terms = predictors.shape
    beta = np.full((layers, terms), np.nan)
    p = np.full((layers, terms), np.nan)
    r2 = np.full(layers, np.nan)
    for layer in np.flatnonzero(estimable):
        ols = OLS(response[:, layer], add_constant(predictors[:, layer])).fit()
        beta[layer] = ols.params[1:]  # the intercept comes first
        p[layer] = ols.pvalues[1:]
        r2[layer] = ols.rsquared
    return _OrdinaryFit(beta, p, r2)


def _why_unfit(variables: Floats, terms: list[str]) -> str:
    always_constant = np.asarray(np.isnan(variables).all(axis=(0, 1)))  # [1 + terms]
    names = [name for name, constant in zip(["the target", *terms], always_constant, strict=True) if constant]
    if names:
        return (
            f"The vignettes' projection on {' and '.join(names)} is constant at every layer, so no weights can be "
            "fitted. Check that the vignettes differ from one another, and the two sides of each pair too."
        )
    return (
        f"The vignettes' projections on {', '.join(terms)} are collinear at every layer, so their weights cannot be "
        "told apart. Check that each has its own slot sentences and its own pairs, or drop one of them."
    )
