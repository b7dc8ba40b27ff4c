"""Standardised least squares from covariance matrices, so that leaving a family out costs one subtraction.

A matrix is over k variables, of which the first is the response and the others are the predictors.
"""

from dataclasses import dataclass, replace

import numpy as np

from steerline_analysis.statistics.inference import Families, Floats, family_means, family_sums

MIN_EIGENVALUE = 1e-8
"""Predictors whose correlation matrix has a smaller one are collinear to within float32 rounding."""
MIN_SPREAD = 1e-6
"""A column whose standard deviation is a smaller share of its largest value is constant but for float32 rounding."""


@dataclass(frozen=True)
class StandardisedFit:
    """Each array is NaN wherever a variable is constant or the predictors are collinear."""

    beta: Floats
    """[..., predictors]"""
    r2: Floats
    """[...]"""
    inflation: Floats
    """[..., predictors]: variance inflation factors."""


def leave_one_out(columns: Floats, families: Families) -> Floats:
    """Returns covariances [1 + families, layers, k, k] of `columns` [observations, layers, k].

    Row 0 is over all families, and row g leaves family g out. Each is mean(x x') - mean(x) mean(x)'.
    """
    centred = columns - columns.mean(axis=0)
    nothing = centred[:0]
    left_out = [nothing, *(centred[families == name] for name in np.unique(families))]
    counts = np.array([len(family) for family in left_out])  # [1 + families]
    sums = np.stack([family.sum(axis=0) for family in left_out])  # [1 + families, layers, k]
    products = np.stack([np.einsum("nli,nlj->lij", family, family) for family in left_out])  # [..., k, k]

    remaining = counts.sum() - counts
    means = (sums.sum(axis=0) - sums) / remaining[:, None, None]
    mean_products = (products.sum(axis=0) - products) / remaining[:, None, None, None]
    return np.asarray(mean_products - means[..., :, None] * means[..., None, :])


def correlation(covariance: Floats) -> Floats:
    """Returns correlations [..., k, k] from covariances of the same shape."""
    spread = _standard_deviations(covariance)
    return np.asarray(covariance / (spread[..., :, None] * spread[..., None, :]))


def fit(covariance: Floats) -> StandardisedFit:
    """Regresses the response on the predictors, all z-scored, for every matrix of `covariance` [..., k, k].

    With R the predictors' correlations among themselves, and r theirs with the response:

        beta = inverse(R) r        R2 = beta . r        inflation = diagonal of inverse(R)
    """
    correlations = correlation(covariance)
    # LAPACK fails on a whole batch for one bad matrix, so the identity stands in for each, and NaN for its results.
    finite = np.asarray(np.isfinite(correlations).all(axis=(-2, -1)))
    correlations = np.where(finite[..., None, None], correlations, np.eye(correlations.shape[-1]))
    among_predictors = correlations[..., 1:, 1:]
    with_response = correlations[..., 1:, 0]
    smallest_eigenvalue = np.linalg.eigvalsh(among_predictors).min(axis=-1)
    invertible = (finite & (smallest_eigenvalue > MIN_EIGENVALUE))[..., None, None]
    inverse = np.linalg.inv(np.where(invertible, among_predictors, np.eye(among_predictors.shape[-1])))
    inverse = np.where(invertible, inverse, np.nan)

    beta = np.einsum("...ij,...j->...i", inverse, with_response)
    r2 = (beta * with_response).sum(axis=-1)
    return StandardisedFit(beta, r2, inflation=np.diagonal(inverse, axis1=-2, axis2=-1))


def fit_by_family(columns: Floats, families: Families) -> StandardisedFit:
    """Returns the `fit` of z-scored `columns` [observations, layers, k], on all families and then without each.

    `beta` is [1 + families, 2, layers, predictors]: in the units of all the observations, and z-scored afresh.
    """
    covariance = leave_one_out(columns, families)
    scaled_afresh = fit(covariance)
    spread = _standard_deviations(covariance)
    scaled_once = scaled_afresh.beta * spread[..., :1] / spread[..., 1:]  # beta * sd(response) / sd(predictor)
    return replace(scaled_afresh, beta=np.stack([scaled_once, scaled_afresh.beta], axis=1))


def within_families(values: Floats, families: Families) -> Floats:
    """Returns `values` [observations, ...] less their family's mean. A column that is then constant becomes NaN."""
    family_of_observation = np.unique_inverse(families).inverse_indices
    centred = values - family_means(values, families)[family_of_observation]
    varies = centred.std(axis=0) > MIN_SPREAD * np.abs(values).max(axis=0)
    return np.where(varies, centred, np.nan)


def within_correlation(measure: Floats, codes: Floats, families: Families) -> Floats:
    """Returns r within families of `measure` [observations, layers] with each of `codes` [observations, codes].

        r = sum(x y) / sqrt(sum(x x) * sum(y y)), where x and y have their family's mean taken off

    The result is [1 + families, layers, codes]: on all families, and then without each.
    """
    x = within_families(measure, families)[:, :, None]
    y = within_families(codes, families)[:, None, :]
    xy = _sums_without_each(x * y, families)
    xx = _sums_without_each(x * x, families)
    yy = _sums_without_each(y * y, families)
    return np.asarray(xy / np.sqrt(np.where(xx * yy > 0, xx * yy, np.nan)))


def z_scores(columns: Floats) -> Floats:
    """Returns `columns` [observations, ...] with mean 0 and standard deviation 1. A constant column becomes NaN."""
    spread = columns.std(axis=0)
    varies = spread > MIN_SPREAD * np.abs(columns).max(axis=0)
    return np.asarray((columns - columns.mean(axis=0)) / np.where(varies, spread, np.nan))


def _sums_without_each(values: Floats, families: Families) -> Floats:
    """Returns the sums [1 + families, ...] of `values` [observations, ...]: of all families, and then without each."""
    by_family = family_sums(values, families)
    total = by_family.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - by_family])


def _standard_deviations(covariance: Floats) -> Floats:
    """Returns [..., k] from [..., k, k], with NaN for a variable that is constant."""
    variance = np.diagonal(covariance, axis1=-2, axis2=-1)
    return np.sqrt(np.where(variance > 0, variance, np.nan))
