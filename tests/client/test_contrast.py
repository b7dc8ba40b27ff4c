"""A loss's contrast of wanted texts against the others, compared with SciPy and plain NumPy."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import steerline as sl

RNG = np.random.default_rng(0)
TEXTS = [[0, *RNG.integers(2, 300, 4 + 2 * row).tolist()] for row in range(7)]
WANTED = [True, False, True, False, False, True, False]
LABELS = {"wanted": WANTED, "word": ["true"] * 7, "half": [0, 0, 0, 0, 1, 1, 1], "gap": [None, *WANTED[1:]]}
GRID = {"vectors": ["held"], "alphas": [-1, 1]}
CASE = "held layer=1 alpha=1.0"


@pytest.fixture(scope="module")
def by_text(client):
    return client.loss(TEXTS, labels=LABELS, **GRID)


def made_up(rises, tokens, wanted, **columns):
    """Returns a loss with a baseline of 0 and one case, given each text's rise in nll."""
    texts = pl.DataFrame({"row": range(len(rises)), "tokens": tokens, "wanted": wanted, "kl": 0.1, **columns})
    texts = texts.with_columns(pl.lit(None).alias(name) for name in ("vector", "site", "layer", "op", "alpha"))
    baseline = texts.with_columns(case=pl.lit(None, pl.String), nll=0.0)
    return pl.concat([baseline, texts.with_columns(case=pl.lit("steered"), nll=pl.Series(rises))])


def test_the_effect_is_the_others_rise_less_that_of_the_wanted_texts(client, by_text):
    steered = by_text.filter(case=CASE)
    rises = (steered["nll"] - by_text.filter(pl.col("case").is_null())["nll"]).to_numpy()
    tokens = steered["tokens"].to_numpy()
    wanted = np.array(WANTED)
    effect = np.average(rises[~wanted], weights=tokens[~wanted]) - np.average(rises[wanted], weights=tokens[wanted])
    for table in (by_text, client.loss([*TEXTS, [0]], labels={"wanted": [*WANTED, True]}, per_token=True, **GRID)):
        summary = sl.summary(table, contrast="wanted")
        assert summary.filter(case=CASE)["effect"].item() == pytest.approx(effect, abs=1e-5)
        assert summary.select("effect", "low", "high").row(0) == (0, 0, 0)
        of_all_texts = pl.exclude("effect", "low", "high")
        assert summary.select(of_all_texts).equals(sl.summary(table).select(of_all_texts))
    by_half = sl.summary(by_text, "half", contrast="wanted").filter(half=0).drop("half")
    assert by_half["low"].to_list() == pytest.approx(sl.summary(by_text.filter(half=0), contrast="wanted")["low"])
    for axes in sl.plot(by_text, contrast="wanted").axes:
        assert "favour for 'wanted' texts" in axes.get_ylabel()


def test_the_interval_is_welchs_for_texts_of_one_length():
    rises = RNG.normal(size=7) * np.where(WANTED, 3, 1)
    row = sl.summary(made_up(rises, [9] * 7, WANTED), contrast="wanted").row(1, named=True)
    welch = stats.ttest_ind(rises[np.logical_not(WANTED)], rises[WANTED], equal_var=False)
    assert (row["low"], row["high"]) == pytest.approx(tuple(welch.confidence_interval()))


def test_the_interval_covers_the_truth_for_texts_of_very_different_lengths():
    rng = np.random.default_rng(0)
    draws = 2000
    wanted = np.tile([True, False], 8 * draws)
    tokens = np.ceil(rng.lognormal(3, 1, len(wanted))).astype(int)
    table = made_up(rng.normal(size=len(wanted)) - wanted, tokens, wanted, draw=np.arange(draws).repeat(16))
    summary = sl.summary(table, "draw", contrast="wanted").filter(case="steered")
    assert 0.93 < ((summary["low"] < 1) & (summary["high"] > 1)).mean() < 0.97


def test_a_side_of_one_text_has_no_interval_and_a_group_of_one_side_no_effect():
    table = made_up([1.0, 2.0, 4.0, 8.0], [1, 1, 3, 1], [True, False, False, False], part=[0, 0, 0, 1])
    summary = sl.summary(table, "part", contrast="wanted").filter(case="steered")
    assert summary.select("effect", "low", "high").rows() == [(pytest.approx(2.5), None, None), (None, None, None)]


def test_the_noise_is_that_of_the_difference():
    pushes = RNG.normal(size=(7, 3)) + np.outer(WANTED, [5, -5, 5])  # [texts, pushes]; each side rounds its own way
    tokens = np.arange(1, 8)
    wanted = np.array(WANTED)
    shares = np.where(wanted, -tokens / tokens[wanted].sum(), tokens / tokens[~wanted].sum())
    for moved in (pushes, RNG.normal(size=(7, 3)) + 5):
        table = made_up(np.zeros(7), tokens, WANTED, push_effects=moved.tolist(), push_kl=0.01)
        by_means = stats.t.ppf(0.975, 3) * np.sqrt(((shares @ moved) ** 2).mean())
        by_texts = stats.t.ppf(0.975, moved.size) * np.sqrt((shares**2 @ moved**2).mean())
        summary = sl.summary(table, contrast="wanted")
        assert summary["noise"][1] == pytest.approx(max(by_means, by_texts))
        assert summary["within_noise"][1]
        assert summary["kl_noise"][1] == pytest.approx(sl.summary(table)["kl_noise"][1])


def test_what_cannot_be_contrasted_is_refused(client, by_text):
    refused = [
        (by_text, None, "absent", "no column 'absent'"),
        (by_text, None, "word", "true and false, without quotes"),
        (by_text, None, "half", "true and false, without quotes"),
        (by_text, None, "gap", "row 0 has no value"),
        (by_text, "wanted", "wanted", "do not also group by"),
        (by_text, "id", "wanted", "no group has texts of both sides"),
        (by_text.filter("wanted"), None, "wanted", "no text .* is false"),
        (by_text.filter(wanted=False), None, "wanted", "no text .* is true"),
        (client.loss(TEXTS, per_token=True), None, "greedy", "the table's own"),
        (client.score(TEXTS, ["1", "2"], labels=LABELS), None, "wanted", "this is a score table"),
    ]
    for table, by, contrast, cause in refused:
        with pytest.raises(sl.SteerlineError, match=cause):
            sl.summary(table, by, contrast=contrast)


def test_mispredicted_is_the_share_of_tokens_that_are_not_the_greedy_one(client):
    continued = client.complete([ids[:3] for ids in TEXTS], max_tokens=4, temperature=0, ignore_eos=True)["token_ids"]
    texts = [[*ids[:3], *greedy, *ids[3:]] for ids, greedy in zip(TEXTS, continued.to_list(), strict=True)]
    tokens = client.loss(texts, per_token=True, **GRID).drop_nulls("logprob")
    shares = [1 - np.mean(case["greedy"].to_numpy()) for case in tokens.partition_by("case")]
    assert 0 < shares[0] < max(shares)
    np.testing.assert_allclose(sl.summary(tokens)["mispredicted"], shares)
