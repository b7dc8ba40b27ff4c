"""Each phase against its equation, computed the obvious way."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm

from steerline_analysis import extract_directions, measure_shifts, purify_directions, regress_target
from steerline_analysis.phases.design import fit_design
from steerline_analysis.phases.directions import filter_pairs, unit_rows
from steerline_analysis.phases.manipulation import follows_own_factor, follows_truth
from steerline_analysis.phases.null_directions import fit_null_directions
from steerline_analysis.phases.regression import project
from steerline_data.errors import SteerlineError

FAMILIES = np.repeat(np.arange(12), 8).astype(str)
LEVELS = {"a": np.arange(96) % 2, "b": np.arange(96) // 2 % 2, "c": np.arange(96) // 4 % 2}
"""Three terms, fully crossed in each family of eight."""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_direction_is_the_unit_mean_difference_and_is_tested_on_pairs_that_it_never_saw(rng):
    differences = rng.normal(0.1, size=(30, 3, 16)).astype(np.float32)
    kept = rng.random(30) < 0.7
    folds = np.arange(30) % 5
    extraction = extract_directions(differences, kept, folds)
    mean = differences[kept].mean(axis=0)
    assert np.allclose(extraction.directions, mean / np.linalg.norm(mean, axis=1, keepdims=True), atol=1e-6)
    hits = np.array([differences[kept & (folds != folds[i])].mean(axis=0) @ differences[i].T > 0 for i in range(30)])
    assert np.array_equal(extraction.hits, hits)
    assert extraction.accuracy["accuracy"].to_list() == [hits[:, layer, layer].mean() for layer in range(3)]
    assert extraction.accuracy["accuracy_kept"].to_list() == [hits[kept, layer, layer].mean() for layer in range(3)]


def test_the_filter_inflates_only_the_papers_accuracy_in_noise(rng):
    states = rng.normal(size=(2000, 2, 1, 16))  # [pairs, sides, layers, hidden]
    kept = filter_pairs(states[:, :, 0, 0], "ranked")  # the model reads its answer off the first dimension
    accuracy = extract_directions(states[:, 0] - states[:, 1], kept, np.arange(2000) % 5).accuracy
    assert accuracy["accuracy"].item() == pytest.approx(0.5, abs=0.04)
    assert accuracy["accuracy_kept"].item() > 0.9


def test_the_ranked_filter_forgives_a_lean_and_the_strict_one_does_not():
    log_odds = np.array([[1, -1], [3, 2], [-2, -3], [-1, 1], [1, 1]])
    assert filter_pairs(log_odds, "ranked").tolist() == [True, True, True, False, False]
    assert filter_pairs(log_odds, "strict").tolist() == [True, False, False, False, False]
    assert filter_pairs(log_odds, "none").all()


def test_purifying_takes_the_residual_on_the_other_directions(rng):
    raw = {name: rng.normal(1, size=(2, 10)) for name in "abc"}
    pure = purify_directions(raw)
    for name in raw:
        for layer in range(2):
            direction = unit_rows(raw[name][layer])
            others = np.array([raw[other][layer] for other in raw if other != name]).T
            coefficients, *_ = np.linalg.lstsq(others, direction)
            residual = direction - others @ coefficients
            assert np.allclose(pure.directions[name][layer], unit_rows(residual))
            kept = pure.table.filter(concept=name, layer=layer)["norm_kept"].item()
            assert kept == pytest.approx(np.linalg.norm(residual))


def test_a_degenerate_layer_is_flagged_and_has_no_vector(rng):
    raw = {name: rng.normal(size=(2, 10)) for name in "abc"}
    raw["b"][0] = 3 * raw["a"][0]
    pure = purify_directions(raw)
    assert pure.table.filter("degenerate")["concept", "layer"].rows() == [("a", 0), ("b", 0)]
    assert not pure.directions["a"][0].any()
    assert pure.directions["c"][0] @ raw["a"][0] == pytest.approx(0, abs=1e-9)
    assert np.linalg.norm(pure.directions["c"][0]) == pytest.approx(1)


def test_directions_that_are_collinear_at_every_layer_are_named(rng):
    a, c = rng.normal(size=(2, 3, 10))
    with pytest.raises(SteerlineError, match=r"nothing of a, b at any layer.*collinear"):
        purify_directions({"a": a, "b": -2 * a, "c": c})


def test_the_regression_equals_ols_on_z_scores_with_and_without_a_family(rng):
    a, b, noise = rng.normal(size=(3, 96, 2))
    b += 0.5 * a
    target = 1e4 + 5 * a - 2 * b + 3 * noise
    truth = a[:, 0] + rng.normal(size=96)
    regression = regress_target(target, {"a": 100 * a, "b": b + 7}, truth, FAMILIES)

    def ols(rows):
        """Fits layer 1."""
        response, *predictors = [(x[rows, 1] - x[rows, 1].mean()) / x[rows, 1].std() for x in (target, a, b)]
        return sm.OLS(response, sm.add_constant(np.column_stack(predictors))).fit()

    whole = ols(slice(None))
    table = regression.table.filter(layer=1)
    assert np.allclose(table["beta"], whole.params[1:])
    assert np.allclose(table["p"], whole.pvalues[1:], rtol=1e-6, atol=0)
    assert np.allclose(table["r2"], whole.rsquared)
    assert np.allclose(table["r_truth"], np.corrcoef(target[:, 1], truth)[0, 1])
    assert np.allclose(table["vif"], 1 / (1 - np.corrcoef(a[:, 1], b[:, 1])[0, 1] ** 2))
    _, scaled_afresh = regression.beta[1]  # without the first family
    assert np.allclose(scaled_afresh[1], ols(FAMILIES != "0").params[1:])


def test_a_constant_or_collinear_projection_is_flagged_at_one_layer_and_named_at_all(rng):
    target, a, b = rng.normal(size=(3, 96, 2))
    truth = rng.normal(size=96)
    constant = np.full((96, 2), 0.1)
    constant_at_layer_0 = np.where([True, False], constant, b)
    partly = regress_target(target, {"a": a, "b": constant_at_layer_0}, truth, FAMILIES).table
    assert partly.filter(term="a")["degenerate"].to_list() == [True, False]
    assert partly.filter(layer=0)["beta"].to_list() == [None, None]
    with pytest.raises(SteerlineError, match="projection on b is constant"):
        regress_target(target, {"a": a, "b": constant}, truth, FAMILIES)
    with pytest.raises(SteerlineError, match="a, b are collinear"):
        regress_target(target, {"a": a, "b": 2 * a + 1}, truth, FAMILIES)


def test_null_directions_carry_none_of_the_pairs_signal(rng):
    axis = unit_rows(rng.normal(size=(1, 200)))
    differences = 50 * axis + rng.normal(size=(40, 1, 200))
    states = 3 * rng.normal(size=(96, 1, 1)) * axis + rng.normal(size=(96, 1, 200))
    null = fit_null_directions(states, project(states, axis), {"a": differences}, seed=0)
    assert null.r2.mean() < 0.1
    assert abs(null.beta.mean()) < 0.05


def test_the_designs_effects_and_weights_are_those_of_ols_with_an_intercept_for_each_family(rng):
    a, b, c = (level - 0.5 for level in LEVELS.values())
    measure = 2 * a + b + 3 * a * b + 10 * FAMILIES.astype(int) + rng.normal(size=96)
    table = fit_design(measure[:, None], LEVELS, ["a", "b"], FAMILIES).table()
    blocks = FAMILIES[:, None] == np.unique(FAMILIES)
    effects = sm.OLS(measure, np.column_stack([a, b, c, a * b, blocks])).fit().params[:4]
    assert table["term"].to_list() == ["a", "b", "c", "a x b"]
    assert np.allclose(table["effect"], effects)
    within = sm.OLS(measure, blocks.astype(float)).fit().resid
    assert np.allclose(table["weight"], effects * [0.5, 0.5, 0.5, 0.25] / within.std())


@pytest.mark.parametrize(("on_b", "on_a", "passes"), [(3, 1, True), (3, 4, False), (3, -4, False), (-3, 0, False)])
def test_a_projection_passes_only_if_it_follows_its_own_factor_most_within_families(rng, on_b, on_a, passes):
    projection = on_b * LEVELS["b"] + on_a * LEVELS["a"] + 50 * FAMILIES.astype(int) + rng.normal(size=96) / 2
    table = follows_own_factor(projection[:, None], "b", LEVELS, FAMILIES, 0.3).table()
    within = projection - projection.reshape(12, 8).mean(axis=1).repeat(8)
    assert np.allclose(table["r"], [np.corrcoef(within, LEVELS[name])[0, 1] for name in "bac"])
    assert table["passes"][0] is passes


def test_a_rating_that_varies_between_families_alone_has_no_r_and_does_not_pass():
    rating = 0.1 * FAMILIES.astype(int)[:, None]
    table = follows_truth(rating, LEVELS["a"], {"truth": LEVELS["a"]}, FAMILIES, 0.3).table()
    assert table["factor", "r", "passes"].rows() == [("the truth", None, False), ("truth", None, False)]


def test_a_shift_is_measured_from_each_prompts_own_baseline():
    sweep = pl.DataFrame(
        {
            "row": [1, 0, 2, 0, 1, 2],
            "id": ["y", "x", "z", "x", "y", "z"],
            "vector": ["v.pure", None, None, "v.pure", None, "v.pure"],
            "layer": [3, None, None, 3, None, 3],
            "alpha": [1.0, None, None, 1.0, None, 1.0],
            "expected": [2.3, 1.0, 3.0, 1.6, 2.0, 3.0],
            "mass": 1.0,
        }
    )
    [row] = measure_shifts(sweep, {"x": "one", "y": "one", "z": "two"}).to_dicts()
    assert (row["concept"], row["layer"], row["n"], row["families"]) == ("v", 3, 3, 2)
    assert (row["delta"], row["delta_pct"]) == pytest.approx((0.3, 15))
