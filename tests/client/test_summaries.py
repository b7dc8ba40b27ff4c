"""`summary` against figures worked out another way, and `plot` for every table."""

from itertools import cycle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

import steerline as sl
from support.random_saes import random_sae

TEXTS = [[0, *np.random.default_rng(row).integers(2, 300, 4 + row).tolist()] for row in range(6)]
LABELS = {"labels": {"half": ["$a^", "b\x1b"] * 3}}
GRID = {"vectors": ["held"], "alphas": [-1, 1]}


def test_a_sweeps_effect_is_paired_with_each_prompts_baseline(client):
    table = client.sweep(TEXTS, ["1", "2"], **GRID, **LABELS)
    for by, group in ((None, table), ("half", table.filter(half="$a^"))):
        steered = group.filter(layer=2, alpha=1)
        test = stats.ttest_rel(steered["expected"], group.filter(pl.col("case").is_null())["expected"])
        row = sl.summary(table, by).filter(layer=2, alpha=1).row(0, named=True)
        assert (row["low"], row["high"]) == pytest.approx(tuple(test.confidence_interval()))
        assert (row["effect"], row["kl"]) == pytest.approx((np.mean(test.confidence_interval()), steered["kl"].mean()))
    with pytest.raises(sl.SteerlineError, match="needs each prompt's baseline row"):
        sl.summary(table.drop_nulls("case"))
    with pytest.raises(sl.SteerlineError, match="several results for one `row`"):
        sl.summary(pl.concat([table, table]))


def test_a_loss_is_weighted_by_tokens_whichever_table_it_is(client):
    tokens = client.loss(TEXTS, per_token=True, **GRID)
    means = tokens.group_by("case", maintain_order=True).agg(nll=-pl.col("logprob").mean(), kl=pl.col("kl").mean())
    for table in (tokens, client.loss(TEXTS, **GRID)):
        summary = sl.summary(table)
        np.testing.assert_allclose(summary.select("nll", "kl"), means.select("nll", "kl"), atol=1e-5)
        np.testing.assert_allclose(summary["effect"], means["nll"] - means["nll"][0], atol=1e-5)


def test_a_patchs_effect_is_the_same_whichever_choice_comes_first(client):
    sources = [[*ids[:2], 301, *ids[3:]] for ids in TEXTS]
    orders = cycle([["1", "2"], ["2", "1"]])
    mixed = [sl.Prompt(token_ids=ids, choices=next(orders)) for ids in TEXTS]
    table = client.patch(TEXTS, sources, ["1", "2"], positions="2", by="layer")
    # [prompts, runs, choices]. The runs are the prompt, the source, and a patch at each of the 4 layers.
    logprobs = np.array(table["logprobs"].to_list()).reshape(len(TEXTS), 6, 2)
    log_odds = logprobs[..., 0] - logprobs[..., 1]
    gap = log_odds[:, 1] - log_odds[:, 0]  # [prompts]
    change = log_odds[:, 2:] - log_odds[:, :1]  # [prompts, layers]
    expected = np.sign(gap) @ change / abs(gap).sum()
    for patches in (table, client.patch(mixed, sources, positions="2", by="layer")):
        np.testing.assert_allclose(sl.summary(patches)["effect"], expected, atol=1e-4)


def test_the_top_features_leave_out_position_0(client):
    dump = client.capture(TEXTS, encode=random_sae("resid_post", 1, 64), positions="all")
    later = dump.scan().filter(pl.col("position") > 0).collect()
    active = later.explode("features", "activations").filter(features=dump.summary()["feature"][0])
    mean = active["activations"].sum() / len(later)
    share = len(active) / len(later)
    assert dump.summary().select("mean", "share").row(0) == pytest.approx((mean, share))


def test_a_dumps_means_leave_out_position_0_unless_it_is_all_there_is(client):
    def mean(positions, by=None):
        return client.capture(TEXTS, layers=[1], project=["held"], positions=positions).summary(by)["projection"]

    assert mean("all")[0] == pytest.approx(mean("1:")[0], abs=1e-4)
    with_one_token = client.capture([*TEXTS, [5]], layers=[1], project=["held"], positions="all").summary()
    assert with_one_token["projection"][0] == pytest.approx(mean("1:")[0], abs=1e-4)
    assert mean("all", by="position")[0] == pytest.approx(mean("0")[0], abs=1e-4)


def reversed_sources():
    return [ids[::-1] for ids in TEXTS]


TABLES = {
    "score": lambda client: client.score(TEXTS, [" Yes", " No"], **LABELS),
    "grid": lambda client: client.sweep(TEXTS, ["1", "2"], **GRID, **LABELS),
    "doses": lambda client: client.sweep(TEXTS, ["1", "2"], layers=[1], logprobs=False, **GRID, **LABELS),
    "cases": lambda client: client.sweep(
        TEXTS, ["1", "2"], cases={"$x^": [sl.Steer("held", [1, 2])], "y": []}, **LABELS
    ),
    "loss": lambda client: client.loss(TEXTS, **GRID, **LABELS),
    "baseline": lambda client: client.loss(TEXTS, per_token=True, **LABELS),
    "positions": lambda client: client.patch(TEXTS, reversed_sources(), ["1", "2"], **LABELS),
    "heads": lambda client: client.patch(TEXTS, reversed_sources(), ["1"], site="heads", by="layer,head", **LABELS),
    "layers": lambda client: client.patch(TEXTS, reversed_sources(), ["1", "2"], site="mlp_out", by="layer", **LABELS),
    "whole": lambda client: client.patch(TEXTS, reversed_sources(), ["1", "2"], site="mlp_out", by=(), **LABELS),
    "texts": lambda client: client.complete(TEXTS, max_tokens=2, **GRID, **LABELS),
    "states": lambda client: client.capture(TEXTS, **LABELS),
    "projections": lambda client: client.capture(TEXTS, layers=[1, 2], project=["held"], **LABELS),
    "lens": lambda client: client.capture(TEXTS, lens=2, **LABELS),
    "features": lambda client: client.capture(TEXTS, encode=random_sae("resid_post", 1, 64), **LABELS),
    "directions": lambda client: client.lens(["held"]),
    "probe": lambda client: client.extract(TEXTS, reversed_sources()),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_has_a_summary_and_a_picture(client, name, tmp_path):
    table = TABLES[name](client)
    whole = sl.summary(table)
    figure = sl.plot(table, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert all(axes.has_data() or axes.texts for axes in figure.axes)
    if name not in ("directions", "probe"):
        assert len(whole) < len(sl.summary(table, "half")) <= 2 * len(whole)
        sl.plot(table, tmp_path / "plot.svg", by="half")
        assert "$a^" in (tmp_path / "plot.svg").read_text()


def test_a_heat_map_has_the_tokens_on_its_axis(client):
    table = client.patch(["the cat sat"], ["the dog sat"], ["1", "2"])
    axes = sl.plot(table).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["<s> 0", "the 1", " cat 2", " sat 3"]
    np.testing.assert_allclose(axes.images[0].get_array().ravel(), sl.summary(table)["effect"])


def test_the_releases_sweep_has_a_summary():
    folder = next(Path(__file__).parents[1].glob("fixtures/releases/**/sweep"))
    summary = sl.load(folder).summary()
    assert summary["effect"][0] == 0
    assert summary["effect"][1] != 0
    assert summary["kl"].is_null().all()
