"""An estimated patch's second stage: which points are run exactly, in memory and in a folder, and their summary."""

import shutil
from itertools import cycle

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow.parquet as pq
import pytest
import scipy.stats

import steerline as sl
from steerline.connection import Connection
from support.forked import forked_client
from support.interrupting import Interrupted, shard_times, stop_after

PAIRS = 6
RNG = np.random.default_rng(0)
TEXTS = RNG.integers(10, 300, (PAIRS, 5)).tolist()
SOURCES = [[*ids[:2], 301, *ids[3:]] for ids in TEXTS]
CHOICES = ["1", "2"]
# Every other pair has its answers swapped, so that the plain means of the changes nearly cancel.
PROMPTS = [
    sl.Prompt(token_ids=ids, choices=order) for ids, order in zip(TEXTS, cycle([CHOICES, CHOICES[::-1]]), strict=False)
]
GRID = {"site": "heads", "by": "layer,head,position"}
AXES = ["layer", "head", "position"]


def log_odds(table, run):
    """Returns [pairs, that run's rows]."""
    logprobs = np.array(table.filter(run=run)["logprobs"].to_list())
    return (logprobs[:, 0] - logprobs[:, 1]).reshape(table["row"].n_unique(), -1)


def gaps(table):
    return (log_odds(table, "source") - log_odds(table, "prompt"))[:, 0]


def estimates(table):
    """Returns [pairs, points]."""
    return table.filter(run="estimated")["change"].to_numpy().reshape(table["row"].n_unique(), -1)


def points_of(table, run, axes=AXES):
    return table.filter(run=run).select(axes).unique(maintain_order=True).rows()


def assert_close(actual, expected):
    pl.testing.assert_frame_equal(actual, expected, abs_tol=1e-4)


@pytest.fixture(scope="module")
def exact(client):
    return client.patch(PROMPTS, SOURCES, **GRID)


@pytest.fixture(scope="module")
def estimated(client):
    return client.patch(PROMPTS, SOURCES, method="gradient", **GRID)


@pytest.fixture
def small_shards(monkeypatch):
    """Gives two pairs to a shard of estimates, three to one of 20 exact points, and two to a call."""
    monkeypatch.setattr("steerline.runner.shard_size._SHARD_ESTIMATES", 2 * 4 * 4 * 64)
    monkeypatch.setattr("steerline.runner.shard_size._SHARD_SCORES", 60)
    monkeypatch.setattr("steerline.runner.task._PROMPTS_PER_CALL", 2)


def test_the_largest_points_of_all_pairs_facing_one_way_are_run_exactly(client, exact, small_shards):
    table = client.patch(PROMPTS, SOURCES, method="gradient", verify=10, **GRID)
    points = points_of(table, "estimated")

    def largest(means):
        return {points[place] for place in np.argsort(-abs(means))[:10]}

    chosen = largest(np.sign(gaps(table)) @ estimates(table))
    assert set(points_of(table, "patched")) == chosen
    assert chosen != largest(estimates(table).sum(axis=0))
    assert chosen != largest(np.sign(gaps(table))[:2] @ estimates(table)[:2])

    assert table["run"].to_list() == ["prompt", "source", *["patched"] * 10, *["estimated"] * len(points)] * PAIRS
    scored = table.filter(pl.col("run") != "estimated").drop("change")
    expected = exact.join(scored, ["row", "run", *AXES], how="semi", nulls_equal=True)
    assert_close(scored.sort("row", "run", *AXES), expected.sort("row", "run", *AXES))


def test_a_point_that_changes_nothing_is_not_run_and_verify_0_runs_none(client):
    table = client.patch(PROMPTS, SOURCES, CHOICES, method="integrated", verify=1000, layers=[0, 3])
    # The texts first differ at position 2, and after the last layer only the last position is read.
    assert sorted(points_of(table, "patched", ["layer", "position"])) == [(0, 2), (0, 3), (0, 4), (3, 4)]

    for sources, verify in [(SOURCES, 0), (TEXTS, 20)]:
        reports = []
        unverified = client.patch(
            PROMPTS, sources, method="gradient", verify=verify, progress=lambda *report, to=reports: to.append(report)
        )
        assert set(unverified["run"]) == {"prompt", "source", "estimated"}
        assert sl.agreement(unverified) == sl.Agreement(20, 0, None, None, None)
        assert reports[-1] == (PAIRS, PAIRS)
        assert sl.plot(unverified).axes[0].get_title("right") == "all is estimated"


def test_a_spans_token_is_one_point_in_pairs_of_different_lengths(client):
    prompts = [sl.Prompt(f"{start} cat sat on", spans={"pet": "cat"}) for start in ("the", "Is it so the")]
    sources = [sl.Prompt("so the dog sat on", spans={"pet": "dog"})] * 2
    table = client.patch(prompts, sources, CHOICES, positions="@pet", method="gradient", verify=2)
    patched = table.filter(run="patched")
    assert patched["position"].n_unique() == 2
    assert len(patched) == 4
    assert sl.summary(table).filter("exact").select("span", "prompts").rows() == [("@pet[0]", 2)] * 2


def test_the_summary_is_exact_where_that_is_known_and_says_how_the_estimates_agree(estimated, exact):
    summary = sl.summary(estimated)
    whole = sl.summary(exact)
    is_exact = summary["exact"].to_numpy()
    guessed = np.sign(gaps(estimated)) @ estimates(estimated) / abs(gaps(estimated)).sum()
    assert summary.columns == [*whole.columns, "estimate", "estimated_effect", "exact"]
    assert set(summary.filter("exact").select(AXES).rows()) == set(points_of(estimated, "patched"))
    assert_close(summary.filter(is_exact).select(whole.columns), whole.filter(is_exact))
    np.testing.assert_allclose(summary["estimate"], estimates(estimated).mean(axis=0))
    np.testing.assert_allclose(summary["estimated_effect"], guessed)
    np.testing.assert_allclose(summary["effect"].filter(~is_exact), guessed[~is_exact])
    np.testing.assert_array_equal(summary["change"].filter(~is_exact), summary["estimate"].filter(~is_exact))

    agreement = sl.agreement(estimated)
    true = whole["effect"].to_numpy()[is_exact]
    errors = abs(true - guessed[is_exact])
    assert (agreement.verified, agreement.points) == (20, len(whole))
    assert agreement.correlation == pytest.approx(scipy.stats.pearsonr(true, guessed[is_exact]).statistic, abs=1e-4)
    assert (agreement.median_error, agreement.worst_error) == pytest.approx((np.median(errors), errors.max()), abs=1e-4)
    with pytest.raises(sl.SteerlineError, match="has no estimates"):
        sl.agreement(exact)


def test_the_picture_marks_the_exact_points(estimated):
    heat_map, scatter, *_ = (axes for axes in sl.plot(estimated).axes if axes.get_label() != "<colorbar>")
    heads = [label.get_text() for label in heat_map.get_yticklabels()]
    marked = {(heads[int(row)], int(column)) for column, row in heat_map.collections[0].get_offsets()}
    assert marked == {(f"{layer}.{head}", position) for layer, head, position in points_of(estimated, "patched")}
    assert scatter.get_title("right") == str(sl.agreement(estimated))


def test_a_grid_of_neurons_shows_the_largest(client):
    table = client.patch(PROMPTS, SOURCES, site="neurons", by="layer,neuron", method="gradient", verify=3)
    summary = sl.summary(table)
    assert len(summary) == 4 * client.info().site_widths["neurons"]
    assert summary["exact"].sum() == 3
    top = summary.sort(pl.col("effect").abs(), descending=True).head(30)
    names = [label.get_text() for label in sl.plot(table).axes[0].get_yticklabels()]
    assert names == [f"layer {layer}, neuron {neuron}" for layer, neuron in top.select("layer", "neuron").rows()]


def test_cells_are_by_default_of_the_heads_outputs_at_all_positions(client, tmp_path):
    cells = {"$a^": [(1, 0), (1, 2)], "late": [(3, 1)]}
    table = client.patch(PROMPTS, SOURCES, cells=cells)
    summary = sl.summary(table)
    assert summary.select("site", "cell").rows() == [("heads", "$a^"), ("heads", "late")]
    together = client.patch(PROMPTS, SOURCES, site="heads", layers=[1], heads=[0, 2], by=())
    assert summary["effect"][0] == pytest.approx(sl.summary(together)["effect"].item(), abs=1e-4)
    by_position = client.patch(PROMPTS, SOURCES, cells=cells, by="position")
    for drawn in (table, by_position):
        axes = sl.plot(drawn, tmp_path / "cells.png").axes[0]
        assert [label.get_text() for label in axes.get_yticklabels()] == list(cells)


def test_labels_with_the_names_of_the_new_columns_leave_an_exact_patch_as_it_was(client):
    labels = {name: [0, 1] * 3 for name in ("cell", "neuron", "change")}
    labelled = client.patch(PROMPTS, SOURCES, labels=labels)
    assert_close(sl.summary(labelled), sl.summary(labelled.drop(*labels)))
    assert sl.plot(labelled, by="neuron").axes[0].images


def test_a_folder_resumes_in_either_stage_and_is_unfinished_until_both_are(client, estimated, small_shards, tmp_path):
    out = tmp_path / "out"
    verified = out / "_verified-20"
    labels = {"half": ["a", "b"] * 3}

    def run(**more):
        return client.patch(PROMPTS, SOURCES, method="gradient", out=out, labels=labels, **GRID, **more)

    def stop_once_a_shard_is_verified(done, total):
        if shard_times(verified):
            raise Interrupted

    with pytest.raises(Interrupted):
        run(progress=stop_after(1))
    assert not verified.exists()
    with pytest.raises(Interrupted):
        run(progress=stop_once_a_shard_is_verified)
    of_estimates = shard_times(out)
    begun = shard_times(verified)
    assert (len(of_estimates), len(begun)) == (3, 1)
    assert (out / "UNFINISHED.parquet").exists()
    with pytest.raises(sl.SteerlineError, match="not yet verified"):
        sl.load(out)
    assert sl.agreement(sl.load(out, partial=True)).verified == 0

    reports = []
    table = run(progress=lambda done, total: reports.append(done))
    assert reports == sorted(reports)
    assert_close(table.drop("half"), estimated)
    assert table.filter(row=1)["half"].unique().to_list() == ["b"]
    assert shard_times(out) == of_estimates
    assert begun.items() < shard_times(verified).items()
    assert_close(sl.load(out).summary("half"), sl.summary(table, "half"))
    assert_close(sl.load(out).scan().head(200).collect(), table.head(200))
    assert len(pd.read_parquet(out)) == len(pl.read_parquet(out / "*.parquet")) == len(table) - 20 * PAIRS

    finished = shard_times(verified)
    for verify in (3, 0, 20):
        assert sl.agreement(run(verify=verify)).verified == verify
    assert (shard_times(out), shard_times(verified)) == (of_estimates, finished)

    shutil.rmtree(verified)
    with pytest.raises(sl.SteerlineError, match="not yet verified"):
        sl.load(out)
    assert_close(run(), table)


def test_a_pair_may_lie_in_two_row_groups(client, estimated, tmp_path):
    client.patch(PROMPTS, SOURCES, method="gradient", out=tmp_path, **GRID)
    [shard] = tmp_path.glob("part-*")
    pq.write_table(pq.read_table(shard), shard, row_group_size=83)
    assert_close(sl.load(tmp_path).scan().collect(), estimated)
    assert sum(group.rows for group in sl.load(tmp_path).row_groups()) == len(estimated)


@pytest.mark.parametrize("into_a_folder", [False, True])
def test_the_pairs_are_checked_once_and_a_skipped_one_stays_out(client, monkeypatch, tmp_path, into_a_folder):
    called = []
    sent = []
    stream = Connection.stream

    def noted_stream(self, method, request, *more):
        called.append(method)
        if method == "Patch":
            sent.extend(request().prompts)
        return stream(self, method, request, *more)

    monkeypatch.setattr(Connection, "stream", noted_stream)
    texts = ["the cat sat", "the cat " * client.info().limits["prompt_tokens"], "the mat sat"]
    out = tmp_path if into_a_folder else None
    with pytest.warns(UserWarning, match="skipping them"):
        table = client.patch(texts, ["the dog sat"] * 3, CHOICES, method="gradient", skip_too_long=True, out=out)
    assert table.filter(run="patched")["row"].unique().sort().to_list() == [0, 2]
    assert called.count("Tokenize") == 1
    assert [prompt.HasField("encoding") and prompt.source.HasField("encoding") for prompt in sent] == [True] * 4


def test_in_half_precision_the_exact_points_have_their_noise(tiny_model, tmp_path):
    with forked_client(tiny_model(), "--dtype", "bfloat16") as half:
        table = half.patch(PROMPTS, SOURCES, method="gradient", verify=4, labels={"n": range(PAIRS)}, out=tmp_path)
    assert table.columns[-3:] == ["change", "push_effects", "n"]
    summary = sl.summary(table)
    assert summary["noise"].is_not_null().to_list() == summary["exact"].to_list()
    sl.plot(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": 20}, "the method 'exact' makes none"),
        ({"method": "gradient", "verify": -1}, "verify is a number of points"),
        ({"method": "gradient", "verify": True}, "verify is a number of points"),
        ({"cells": {"a": [(0, 0)]}, "by": "layer"}, "cells name their own layers"),
    ],
)
def test_a_mistake_is_refused_before_a_folder_is_made(client, options, message, tmp_path):
    with pytest.raises(sl.SteerlineError, match=message):
        client.patch(PROMPTS, SOURCES, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
