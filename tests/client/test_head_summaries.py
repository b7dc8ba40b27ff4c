"""The summaries and pictures of attention and of direct effects, against NumPy on the same tables."""

from collections import Counter

import numpy as np
import polars as pl
import polars.testing
import pytest
import scipy.stats

import steerline as sl
from support.interrupting import Interrupted, shard_times, stop_after

TEXTS = ["the $cat^ sat$ on", "the dog sat", "Is the mat on the cat"]
CHOICES = ["1", "2"]
LABELS = {"case": ["$a^", "b", "$a^"]}  # a sweep's picture shows its cases within one panel, and these must not


def names(labels):
    return [label.get_text() for label in labels]


def maps(figure):
    return [axes for axes in figure.axes if axes.images]


@pytest.fixture(scope="module")
def patterns(client):
    return client.attention(TEXTS, positions="all", labels=LABELS)


def test_the_weight_on_keys_is_a_mean_over_prompts_with_its_interval(client):
    table = client.attention(TEXTS, keys="1:3", labels=LABELS)
    weights = table["weight"].to_numpy().astype(float).reshape(len(TEXTS), -1)  # [prompts, layers x heads]
    summary = sl.summary(table)
    np.testing.assert_allclose(summary["weight"], weights.mean(axis=0))
    low, high = scipy.stats.ttest_1samp(weights, 0).confidence_interval()
    np.testing.assert_allclose(summary.select("low", "high").to_numpy().T, [low, high])
    first, second = maps(sl.plot(table, by="case"))
    np.testing.assert_allclose(first.images[0].get_array().ravel(), weights[::2].mean(axis=0))
    np.testing.assert_allclose(second.images[0].get_array().ravel(), weights[1])


def test_a_heads_top_token_is_the_commonest_past_the_first(patterns):
    summary = sl.summary(patterns)
    assert len(summary) == 16
    for head in summary.iter_rows(named=True):
        rows = patterns.filter(pl.col("position") > 0, layer=head["layer"], head=head["head"])
        weights = rows["weights"].to_list()
        tops = [1 + np.argmax(row[1:]) for row in weights]
        [(commonest, _)] = Counter(tops).most_common(1)
        assert head["top_position"] == commonest
        assert (
            head["top_token"] == patterns.filter(row=rows["row"][tops.index(commonest)], position=commonest)["token"][0]
        )
        expected = np.mean([[max(row[1:]), row[0], row[-2], row[-1]] for row in weights], axis=0)
        assert [head[name] for name in ("top_weight", "on_first", "on_previous", "on_itself")] == pytest.approx(
            expected
        )
    at_the_start = sl.summary(patterns.filter(position=0))
    assert at_the_start.select("top_position", "top_weight", "on_previous").unique().rows() == [(0, 1, 0)]


def test_patterns_are_drawn_for_the_first_prompt_with_its_tokens_as_text(client, patterns, tmp_path):
    [tokens] = client.tokenize(TEXTS[:1], pieces=True)
    drawn = maps(sl.plot(patterns, tmp_path / "patterns.png"))
    sharpest = sl.summary(patterns).top_k(12, by="top_weight").sort("layer", "head")
    assert len(drawn) == 12
    for axes, (layer, head) in zip(drawn, sharpest.select("layer", "head").rows(), strict=True):
        assert f"{layer}.{head}" in axes.get_title("left")
        weights = patterns.filter(row=0, layer=layer, head=head)["weights"].explode()
        np.testing.assert_allclose(axes.images[0].get_array().compressed(), weights)
    spelled = patterns.filter(row=0, layer=0, head=0)["token"]
    assert len(spelled) == tokens.count
    assert names(drawn[0].get_xticklabels()) == [f"{position}: {token}" for position, token in enumerate(spelled)]

    first, second = maps(sl.plot(patterns.filter(layer=1, head=2), by="case"))
    assert first.images[0].get_array().shape != second.images[0].get_array().shape


def test_one_attending_token_gives_a_row_for_each_head(client):
    table = client.attention(TEXTS, layers=[1, 3], heads=[0, 2])
    [axes] = maps(sl.plot(table))
    assert names(axes.get_yticklabels()) == ["1.0", "1.2", "3.0", "3.2"]
    np.testing.assert_allclose(axes.images[0].get_array(), table.filter(row=0)["weights"].to_list())
    spelled = client.attention(TEXTS[:1], layers=[0], heads=[0], positions="all")["token"]
    for position, token in table.filter(row=0).select("top_position", "top_token").rows():
        assert token == spelled[position]
        assert f"{position}: {token}" in names(axes.get_xticklabels())


def test_the_mean_effects_sum_to_the_mean_difference_though_only_one_prompt_is_steered(client):
    steer = sl.Steer("held", layers=[2], alpha=1.0)
    prompts = [sl.Prompt(TEXTS[0], steers=[steer]), *TEXTS[1:]]
    table = client.logit_attribution(prompts, CHOICES)
    logprobs = np.array(client.score(prompts, CHOICES)["logprobs"].to_list())
    summary = sl.summary(table)
    assert abs(summary.filter(site="steers")["effect"].item()) > 0.01
    assert summary["effect"].sum() == pytest.approx(np.mean(logprobs[:, 0] - logprobs[:, 1]), abs=1e-3)

    [axes] = maps(sl.plot(table))
    columns = names(axes.get_xticklabels())
    rows = names(axes.get_yticklabels())
    grid = axes.images[0].get_array()
    assert grid.count() == len(summary)
    assert grid[rows.index("2"), columns.index("3")] == summary.filter(layer=2, head=3)["effect"].item()
    assert grid[rows.index("1"), columns.index("MLP")] == summary.filter(layer=1, site="mlp_out")["effect"].item()
    assert grid[rows.index("0"), columns.index("embedding")] == summary.filter(site="resid_pre")["effect"].item()
    assert grid[rows.index("none"), columns.index("bias")] == summary.filter(site="bias")["effect"].item()


@pytest.mark.parametrize("choices", [["1"], ["1", "the cat"]])
def test_choices_without_a_difference_of_logits_are_refused_before_any_work(client, choices, tmp_path):
    with pytest.raises(sl.SteerlineError, match=r"id '1'.*two or more choices of one token each"):
        client.logit_attribution([TEXTS[0], sl.Prompt(TEXTS[1], choices=choices)], CHOICES, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_shard_of_patterns_has_fewer_long_prompts_and_the_folder_resumes(client, monkeypatch, tmp_path):
    monkeypatch.setattr("steerline.runner.shard_size._SHARD_WEIGHTS", 100_000)
    long_prompts = np.random.default_rng(0).integers(10, 300, (6, 50)).tolist()
    with pytest.raises(Interrupted):
        client.attention(long_prompts, positions="all", out=tmp_path / "all", progress=stop_after(2))
    begun = shard_times(tmp_path / "all")
    table = client.attention(long_prompts, positions="all", out=tmp_path / "all")
    assert begun.items() < shard_times(tmp_path / "all").items()
    assert len(shard_times(tmp_path / "all")) == 3
    pl.testing.assert_frame_equal(table, client.attention(long_prompts, positions="all"), abs_tol=1e-4)
    client.attention(long_prompts, out=tmp_path / "last")
    assert len(shard_times(tmp_path / "last")) == 1
