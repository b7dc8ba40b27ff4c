"""What release 16145fc wrote, in results/: it opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import steerline as sl
from release.stored import contents

STORED = Path(__file__).parents[1] / "fixtures/releases/16145fc/results"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def test_a_dump_opens():
    results = sl.load(STORED / "dump")
    assert (results.manifest.model, results.manifest.revision, results.manifest.complete) == (MODEL, REVISION, True)
    states = results.to_numpy()
    assert states.shape == (2, 2, 576)
    assert states[1, 0, :2].tolist() == [-2.9958040714263916, 0.24826142191886902]
    np.testing.assert_allclose(states.sum(-1, np.float64), [[46.5407833, 64.0449458], [46.8987306, 59.9923319]])
    table = results.scan().collect()
    assert table.equals(pl.read_parquet(STORED / "dump/*.parquet"))
    assert table.select("id", "layer", "true").rows() == [("0", 0, 1), ("0", 1, 1), ("1", 0, 0), ("1", 1, 0)]


def test_an_unfinished_dump_opens_only_when_asked_for():
    with pytest.raises(sl.SteerlineError, match="incomplete, with 1 of 2 shards"):
        sl.load(STORED / "dump_unfinished")
    projections = sl.load(STORED / "dump_unfinished", partial=True).to_numpy()
    assert projections.shape == (256, 1, 1)
    assert projections.sum(dtype=np.float64) == pytest.approx(-554.4613447)


def test_a_sweep_opens():
    table = sl.load(STORED / "sweep").scan().collect()
    assert table["alpha"].to_list() == [None, -4, 4] * 2
    assert table["mass"].is_null().to_list() == [False, True, True] * 2
    assert table["expected"].to_list() == pytest.approx(
        [0.480922, 0.4320625, 0.5773876, 0.6634671, 0.4412989, 0.264165]
    )


def test_a_score_file_and_a_generation_open():
    scores = pl.read_parquet(STORED / "scores.parquet")
    texts = pl.read_parquet(STORED / "texts.parquet")
    np.testing.assert_allclose(scores["logprobs"].to_list(), [[-3.6350174, -3.5586681], [-4.7588482, -5.4376316]])
    assert texts.rows() == [(0, "0", "\nOptions:\n", [198, 23084, 42, 198], "length"), (1, "1", "", [2], "stop")]
    recorded = json.loads(pl.read_parquet_metadata(STORED / "texts.parquet")["steerline"])
    assert (recorded["kind"], recorded["request"]["max_tokens"]) == ("generate", 4)


def test_a_sweep_is_summarised_by_the_names_that_its_cases_have_today():
    summary = sl.load(STORED / "sweep").summary()
    assert summary["case"].to_list() == [None, "v layer=1 alpha=-4.0", "v layer=1 alpha=4.0"]
    assert summary["effect"].to_list() == pytest.approx([0, -0.1355138, -0.1514182], abs=1e-6)


@pytest.mark.parametrize("name", ["dump", "dump_unfinished", "relative", "special_token", "sweep"])
def test_no_job_takes_up_a_folder_and_it_is_left_as_it_is(server, client, name):
    folder = shutil.copytree(STORED / name, server.data_dir / f"format-1-{name}")
    for job in (lambda: client.dump(["a"], folder), lambda: client.dump_on_server(["a"], folder.name)):
        with pytest.raises(sl.SteerlineError, match=r"earlier Steerline.*choose another --out"):
            job()
    assert contents(folder) == contents(STORED / name)
