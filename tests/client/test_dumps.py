"""Folders of states: writing, resuming and reading them, on the caller's disk and on the server's."""

import json
import shutil
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow.parquet as pq
import pytest

import steerline as sl
from conformance.scores import TEXTS
from steerline_data.store.folder import Store
from support.interrupting import Interrupted, flip_a_bit, stop_after
from support.reference import assert_scores_equal, assert_states_equal

MANY = [f"the cat sat {number} times" for number in range(600)]


def test_a_dump_opens_in_polars_pandas_and_duckdb_with_its_labels(client, reference, tmp_path):
    labels = {"label": [number % 2 for number in range(600)]}
    states = client.dump(MANY, tmp_path, layers=[3, 0], labels=labels).to_numpy()
    assert_states_equal(states[599], reference.states(MANY[599])[[3, 0], -1])
    glob = f"{tmp_path}/*.parquet"
    for frame in (pl.read_parquet(glob).to_pandas(), pd.read_parquet(tmp_path), duckdb.sql(f"from '{glob}'").df()):
        assert list(frame) == ["row", "id", "layer", "position", "token_id", "activation", "site", "label"]
        assert (frame["label"] == frame["row"] % 2).all()
        assert np.array_equal(np.stack(frame["activation"]), states.reshape(-1, 64))
    shard = pq.ParquetFile(next(tmp_path.glob("part-*.parquet")))
    recorded = json.loads(shard.schema_arrow.metadata[b"steerline"])
    assert (recorded["format_version"], recorded["dtype"], recorded["request"]["layers"]) == (3, "float32", [3, 0])
    activations = shard.metadata.row_group(0).column(shard.schema_arrow.get_field_index("activation"))
    assert "BYTE_STREAM_SPLIT" in activations.encodings


def test_an_interrupted_dump_resumes_without_touching_its_finished_shards(client, tmp_path):
    with pytest.raises(Interrupted):
        client.dump(MANY, tmp_path, progress=stop_after(300))
    [finished] = tmp_path.glob("part-*.parquet")
    written = finished.stat().st_mtime_ns
    with pytest.raises(sl.SteerlineError, match="incomplete, with 1 of 3 shards"):
        sl.load(tmp_path)
    resumed = client.dump(MANY, tmp_path)
    assert finished.stat().st_mtime_ns == written
    assert resumed.manifest.complete
    assert resumed.scan().collect()["row"].to_list() == np.repeat(range(600), 4).tolist()
    assert_states_equal(resumed.to_numpy(), client.capture(MANY).to_numpy())


def test_an_interrupted_sweep_resumes(client, vectors, tmp_path):
    asked = {"alphas": np.linspace(-1, 1, 16), "positions": "last"}
    with pytest.raises(Interrupted):
        client.dump_sweep(MANY[:140], ["1", "2"], vectors, tmp_path, **asked, progress=stop_after(130))
    table = client.dump_sweep(MANY[:140], ["1", "2"], vectors, tmp_path, **asked).scan().collect()
    cases = 1 + 2 * 4 * 16  # the baseline, and vectors x layers x alphas
    assert len(table) == len(table.unique(["row", "vector", "layer", "alpha"])) == 140 * cases


def test_a_different_request_is_refused_and_changes_nothing(client, vectors, tmp_path):
    first = {"prompts": TEXTS, "out": tmp_path, "steers": [sl.Steer("a", [1])], "vectors": vectors}
    states = client.dump(**first).to_numpy()
    for change in (
        {"prompts": TEXTS[::-1]},
        {"layers": [1]},
        {"vectors": vectors * 2},
        {"steers": []},
        {"positions": "-2"},
        {"labels": {"x": [1, 2, 3]}},
    ):
        with pytest.raises(sl.SteerlineError, match="holds a different request"):
            client.dump(**first | change)
    assert np.array_equal(client.dump(**first).to_numpy(), states)


def test_a_refused_request_does_not_claim_its_folder_and_a_strangers_folder_is_left_alone(client, tmp_path):
    with pytest.raises(sl.SteerlineError, match="over the limit of 1024 tokens: id 'long';"):
        client.dump([*MANY, sl.Prompt("~" * 2000, id="long")], tmp_path / "out")
    assert not list(tmp_path.glob("out/part-*.parquet"))
    assert client.dump(TEXTS, tmp_path / "out").manifest.rows == 3
    with pytest.raises(sl.SteerlineError, match="holds something else"):
        client.dump(TEXTS, tmp_path)


def test_the_server_writes_the_same_folder_as_the_caller(client, server, tmp_path):
    mine = sl.Vectors({"only-here": np.ones((4, 64))})
    asked = {"layers": "1-2", "steers": [sl.Steer("only-here", [1])], "vectors": mine, "labels": {"text": MANY}}
    with pytest.raises(Interrupted):
        client.dump_on_server(MANY, "twin", **asked, progress=stop_after(0))
    client.dump_on_server(MANY, "twin", **asked)
    there = sl.load(server.data_dir / "twin")
    here = client.dump(MANY, tmp_path, **asked)
    assert there.manifest == here.manifest
    assert there.scan().drop("activation").collect().equals(here.scan().drop("activation").collect())
    assert_states_equal(there.to_numpy(), here.to_numpy())
    with pytest.raises(sl.SteerlineError, match="different request"):
        client.dump_on_server(TEXTS, "twin")
    with pytest.raises(sl.SteerlineError, match="NaN or infinity"):
        client.dump_on_server(MANY * 5, "nan", steers=[sl.Steer("held", [1], alpha=3e38)])


def test_a_folder_has_one_writer(client, tmp_path):
    manifest = client.dump(TEXTS, tmp_path).manifest
    with closing(Store(tmp_path, manifest)), pytest.raises(sl.SteerlineError, match="another job is writing"):
        client.dump(TEXTS, tmp_path)


@pytest.mark.parametrize("name", ["../out", "{tmp}", "a/b", "..", "", "link"])
def test_the_server_writes_only_under_its_data_dir(client, server, tmp_path, name):
    server.data_dir.mkdir(exist_ok=True)
    if name == "link":
        (server.data_dir / name).symlink_to(tmp_path)
    with pytest.raises(sl.SteerlineError, match=r"must be letters|is a link"):
        client.dump_on_server(TEXTS, name.format(tmp=tmp_path))
    assert not list(tmp_path.iterdir())


def test_the_server_follows_no_link_inside_a_folder(client, server, tmp_path):
    (tmp_path / "precious").write_text("kept")
    for name in (".lock", "_manifest.json", "part-000000000000.parquet"):
        (server.data_dir / f"holds{name}").mkdir(parents=True)
        (server.data_dir / f"holds{name}" / name).symlink_to(tmp_path / "precious")
        with pytest.raises(sl.SteerlineError, match="is a link, or holds one"):
            client.dump_on_server(TEXTS, f"holds{name}")
    assert (tmp_path / "precious").read_text() == "kept"


def test_over_long_rows_are_named_early_or_skipped_and_recorded_here_and_on_the_server(client, server, tmp_path):
    long = {0, 7, 8, *range(256, 512), 599}  # the middle shard has no other rows
    prompts = [sl.Prompt("~" * 1100 if row in long else text, id=f"p{row}") for row, text in enumerate(MANY)]
    prompts[7] = sl.Prompt("~" * 5_000_000, id="p7")  # over a message's size
    asked = {"layers": [1], "labels": {"number": range(600)}}
    with pytest.raises(sl.SteerlineError, match=r"id 'p0', 'p7', 'p8', .* and 250 more; .*--skip-too-long"):
        client.dump(prompts, tmp_path / "out", **asked)
    assert not (tmp_path / "out").exists()
    with pytest.warns(match="skipping them"):
        client.dump(prompts, tmp_path / "out", **asked, skip_too_long=True)
        client.dump_on_server(prompts, "skips", **asked, skip_too_long=True)
        swept = client.dump_sweep(prompts[:9], ["1", "2"], ["held"], tmp_path / "s", alphas=[1], skip_too_long=True)
    kept = sorted(set(range(600)) - long)
    assert swept.scan().collect()["row"].to_list() == np.repeat(kept[:6], 3).tolist()
    expected_states = client.capture([MANY[row] for row in kept], layers=[1]).to_numpy()
    for results in (sl.load(tmp_path / "out"), sl.load(server.data_dir / "skips")):
        assert results.manifest.skipped == {row: f"p{row}" for row in long}
        assert results.scan().select("row", "id", "number").collect().rows() == [(row, f"p{row}", row) for row in kept]
        with pytest.warns(match="does not line up with the input"):
            assert_states_equal(results.to_numpy(), expected_states)


@pytest.mark.parametrize("harm", ["cut short", "a flipped bit", "another shard's copy", "another job's"])
def test_a_damaged_shard_is_named_and_only_it_is_redone(client, tmp_path, harm):
    out = tmp_path / "out"
    states = client.dump(MANY, out, layers=[0]).to_numpy()
    first, second, _ = sorted(out.glob("part-*.parquet"))
    written = first.stat().st_mtime_ns
    if harm == "cut short":
        second.write_bytes(second.read_bytes()[:-100])
    elif harm == "a flipped bit":
        flip_a_bit(second)
    elif harm == "another shard's copy":
        shutil.copyfile(first, second)
    else:
        client.dump(MANY, tmp_path / "other", layers=[1])
        shutil.copyfile(tmp_path / "other" / second.name, second)
    for reading in (lambda: client.dump(MANY, out, layers=[0]), lambda: sl.load(out).to_numpy()):
        with pytest.raises(sl.SteerlineError, match=f"{second.name} is damaged .*delete it"):
            reading()
    second.unlink()
    assert_states_equal(client.dump(MANY, out, layers=[0]).to_numpy(), states)
    assert first.stat().st_mtime_ns == written


def test_a_dump_can_keep_the_scores_of_the_same_pass(client, reference, tmp_path):
    client.dump(TEXTS, tmp_path / "states", choices=[" Yes", " No"], scores_out=tmp_path / "scores")
    row = sl.load(tmp_path / "scores").scan().collect().row(2, named=True)
    assert_scores_equal(row, reference.logprobs(TEXTS[2], [" Yes", " No"]))


def test_a_state_past_float16_survives_and_a_non_finite_one_is_never_stored(client, tmp_path):
    axis = sl.Vectors({"axis": {3: np.eye(64)[0]}})
    huge = client.dump(TEXTS, tmp_path / "a", steers=[sl.Steer("axis", [3], op="clamp", alpha=1e5)], vectors=axis)
    np.testing.assert_allclose(huge.to_numpy([3])[:, 0, 0], 1e5, rtol=1e-6)
    with pytest.raises(sl.SteerlineError, match="prompt 0: the result holds NaN or infinity"):
        client.dump(TEXTS, tmp_path / "b", steers=[sl.Steer("axis", [3], alpha=3e38)], vectors=axis)
    assert not list(tmp_path.glob("b/part-*.parquet"))


def test_windows_cover_a_long_document_once_and_each_follows_a_bos(client, reference):
    ids = [0, *np.random.default_rng(0).integers(2, 300, 1500).tolist()]
    results = client.capture([ids], layers=[2], positions="all", window=600)
    assert results.scan().collect().select("position", "token_id").rows() == list(enumerate(ids))
    assert_states_equal(results.to_numpy()[600:1199, 0], reference.states([0, *ids[600:1199]])[2, 1:])
    pooled = client.capture([ids], layers=[2], pool="mean", window=600)
    assert_states_equal(pooled.to_numpy()[0], results.to_numpy()[1:].mean(0))
    assert pooled.scan().collect().select("position", "token_id").rows() == [(None, None)]


def test_without_a_bos_no_window_is_read_at_its_first_token_and_a_short_tail_gives_what_it_has(client, reference):
    ids = list(range(2, 24))
    results = client.capture([ids], layers=[1], positions="0,2,8", window=10)
    assert results.scan().collect()["position"].to_list() == [0, 2, 8, 11, 17, 20]
    assert_states_equal(results.to_numpy()[-1, 0], reference.states(ids[18:])[1, 2])


def test_batches_give_every_row_once_in_a_seeded_order(client, tmp_path):
    results = client.dump(MANY, tmp_path, layers=[0])
    plain = list(results.batches(250))
    once = list(results.batches(250, shuffle=0))
    again = list(results.batches(250, shuffle=0))
    other = list(results.batches(250, shuffle=1))
    assert [len(batch) for batch in once] == [250, 250, 100]
    assert pl.concat(plain).equals(results.scan().collect())
    assert pl.concat(once).sort("row").equals(pl.concat(plain))
    assert pl.concat(once).equals(pl.concat(again))
    assert not pl.concat(once).equals(pl.concat(other))


def test_memory_is_flat_from_1000_to_10000_prompts(client, server, tmp_path):
    def peaks(count):
        """Returns the most memory that the server and this process each hold during a dump of so many prompts."""
        seen = []
        processes = [psutil.Process(server.pid), psutil.Process()]
        prompts = np.random.default_rng(count).integers(2, 300, (count, 24)).tolist()
        client.dump(
            prompts,
            tmp_path / str(count),
            positions="all",
            progress=lambda *_: seen.append([process.memory_info().rss for process in processes]),
        )
        return np.max(seen, axis=0)

    small = peaks(1000)
    large = peaks(10000)
    assert (large - small < 80e6).all()  # the larger job's states are 220 MB more
