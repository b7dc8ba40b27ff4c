"""Intervals and p-values keep their stated level."""

from itertools import product

import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.stats.proportion import proportion_confint

from steerline_analysis.statistics.inference import (
    central_band,
    clustered_mean,
    exceeding_p,
    jackknife_beta,
    jackknife_r,
    jackknife_r2,
    share_of,
    sign_flip,
)
from steerline_analysis.statistics.moments import correlation, fit_by_family, leave_one_out, z_scores

WORLDS = 2000
CEILING = 0.05 + 3 * np.sqrt(0.05 * 0.95 / WORLDS)
"""The level, plus three standard errors of a rate over that many worlds."""


def first_beta(columns, family):
    fitted = fit_by_family(z_scores(columns), family.astype(str))
    return jackknife_beta(fitted.beta)[:, 0]


@pytest.mark.parametrize("families", [8, 20])
def test_betas_by_family_reject_true_nulls_at_their_level(families):
    rng = np.random.default_rng(families)
    family = np.repeat(np.arange(families), 8)
    # Each "layer" is a world in which response and predictors are unrelated, and all vary mostly by family.
    columns = 2 * rng.normal(size=(families, WORLDS, 3))[family] + rng.normal(size=(len(family), WORLDS, 3))
    beta = first_beta(columns, family)
    ignoring_families = first_beta(columns[:, :300], np.arange(len(family)))
    assert 0.01 < (beta.p < 0.05).mean() < CEILING
    assert np.array_equal(beta.p < 0.05, (beta.low > 0) | (beta.high < 0))
    assert (ignoring_families.p < 0.05).mean() > 0.3


def test_intervals_of_a_real_fit_miss_the_truth_no_more_often_than_their_level():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(10), 8)
    columns = (2 * rng.normal(size=(10, WORLDS, 4))[family] + rng.normal(size=(80, WORLDS, 4))) / np.sqrt(5)
    # Of the response's variance, 0.3 is its own, 0.25 the first predictor's and 0.45 the second's.
    columns[..., 0] = columns @ np.sqrt([0.3, 0.25, 0.45, 0])
    fitted = fit_by_family(z_scores(columns), family.astype(str))
    r = correlation(leave_one_out(columns, family.astype(str)))[..., 0, 1]
    for estimate, truth in (
        (jackknife_beta(fitted.beta)[:, 0], 0.5),
        (jackknife_r(r), 0.5),
        (jackknife_r2(fitted.r2), 0.7),
    ):
        assert 0.01 < ((estimate.low > truth) | (estimate.high < truth)).mean() < CEILING


@pytest.mark.parametrize("families", [10, 20])
def test_sign_flips_cover_the_true_shift_with_families_of_unequal_size(families):
    rng = np.random.default_rng(families)
    family = np.repeat(np.arange(families), rng.integers(1, 7, families))
    values = 0.3 + rng.normal(size=(families, WORLDS))[family] + 0.3 * rng.normal(size=(len(family), WORLDS))
    shift = sign_flip(values, family.astype(str), seed=0)
    assert 0.03 < ((shift.low > 0.3) | (shift.high < 0.3)).mean() < CEILING
    assert np.array_equal(shift.p <= 0.05, (shift.low > 0) | (shift.high < 0))


def test_the_sign_flip_p_is_that_of_trying_every_flip():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(7), [1, 3, 2, 2, 5, 1, 4])
    values = 0.5 + rng.normal(size=len(family))
    totals = np.array([(np.array(signs)[family] * values).sum() for signs in product((1, -1), repeat=7)])
    as_extreme = abs(totals) >= abs(values.sum()) - 1e-12
    assert sign_flip(values, family.astype(str), seed=0).p == pytest.approx(as_extreme.mean())


def test_a_clustered_mean_is_an_intercept_with_cluster_robust_errors():
    family = np.repeat(np.arange(5), [1, 3, 2, 5, 4])
    values = np.random.default_rng(0).normal(size=len(family)) + family
    fitted = sm.OLS(values, np.ones(len(values))).fit(cov_type="cluster", cov_kwds={"groups": family}, use_t=True)
    estimate = clustered_mean(values, family.astype(str))
    [intercept] = fitted.params
    [(low, high)] = fitted.conf_int()
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((intercept, low, high))


def test_five_families_give_no_interval():
    assert np.isnan(sign_flip(np.arange(1.0, 6), np.array(list("abcde")), 0).low)


def test_a_share_has_wilsons_interval():
    share = share_of(np.array([1.0] * 37 + [0.0] * 3))
    assert (share.low, share.high) == pytest.approx(proportion_confint(37, 40, method="wilson"))


def test_among_39_draws_only_beating_all_is_significant():
    null = np.arange(39.0)
    band = central_band(null)
    assert (band.low, band.high) == (0, 38)
    assert exceeding_p(np.array(38.5), null) == 0.025
    assert exceeding_p(np.array(38.0), null) == 0.05
