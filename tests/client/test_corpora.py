"""Inputs that are read as their job goes."""

import gzip
import json
import shutil
import subprocess
import sys

import datasets
import numpy as np
import polars as pl
import polars.testing
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline.runner import corpus
from steerline_cli.main import app
from support.interrupting import shard_times
from support.reference import assert_states_equal
from support.serving import COMMAND, until

BLOCK = 256  # rows
ROWS = 600
TABLE = pl.DataFrame({"id": [f"r{n}" for n in range(ROWS)], "text": [f"{n} cats" for n in range(ROWS)]})
TABLE = TABLE.with_columns(size=pl.int_range(ROWS))
WRITERS = {
    "jsonl": pl.DataFrame.write_ndjson,
    "jsonl.gz": lambda table, path: path.write_bytes(gzip.compress(table.write_ndjson().encode())),
    "parquet": lambda table, path: table.write_parquet(path, row_group_size=100),
    "arrow": pl.DataFrame.write_ipc,
    "csv": pl.DataFrame.write_csv,
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_ROWS", BLOCK)


@pytest.fixture(scope="module")
def states(client):
    return client.capture(TABLE["text"].to_list(), layers=[0]).to_numpy()


@pytest.fixture
def run(server, tmp_path):
    """Runs a command in this process, where blocks are small."""

    def invoke(command, file, *flags):
        arguments = [command, file, *flags, "--server", server.address, "--out", tmp_path / "out"]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return invoke


def assert_whole(folder, states):
    results = sl.load(folder)
    assert results.manifest.streamed and results.manifest.rows == ROWS
    assert results.scan().select(TABLE.drop("text").columns).collect().equals(TABLE.drop("text"))
    assert_states_equal(results.to_numpy(), states)


@pytest.mark.parametrize("ending", WRITERS)
def test_a_streamed_file_gives_the_rows_of_a_list(run, states, ending, tmp_path):
    file = tmp_path / f"rows.{ending}"
    WRITERS[ending](TABLE, file)
    assert "600 prompts" in run("dump", file, "--layers", 0, "--keep", "size").output
    assert_whole(tmp_path / "out", states)


@pytest.mark.parametrize(
    "given",
    [
        TABLE.lazy,
        lambda: datasets.Dataset(TABLE.to_arrow()),
        lambda: datasets.Dataset(TABLE.to_arrow()).to_iterable_dataset(),
    ],
    ids=["lazy frame", "data set", "iterable data set"],
)
def test_a_frame_or_a_data_set_streams(client, states, given, tmp_path):
    client.dump(given(), tmp_path / "out", layers=[0], labels=["size"])
    assert_whole(tmp_path / "out", states)


@pytest.mark.parametrize(
    "line",
    [
        "sweep --choices 1,2 --op zero --site mlp_out --layers 3",
        "loss --op zero --site mlp_out --layers 3",
        "generate --temperature 0 --max-tokens 1",
    ],
    ids=lambda line: line.split()[0],
)
def test_every_streamed_job_equals_the_same_job_read_whole(run, line, monkeypatch, tmp_path):
    file = tmp_path / "rows.txt"
    file.write_text("\n".join(TABLE["text"][: BLOCK + 9]))
    command, *flags = line.split()
    run(command, file, *flags)
    (tmp_path / "out").rename(tmp_path / "streamed")
    streamed = sl.load(tmp_path / "streamed")
    monkeypatch.setattr(corpus, "BLOCK_ROWS", 4 * BLOCK)
    run(command, file, *flags)
    whole = sl.load(tmp_path / "out")
    assert streamed.manifest.streamed and not whole.manifest.streamed
    pl.testing.assert_frame_equal(streamed.scan(), whole.scan(), abs_tol=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 556"),
        (json.dumps({"id": "r555", "text": "cat " * 2000, "size": 555}), "line 556.*--skip-too-long"),
        (json.dumps({"id": "r3", "text": "a", "size": 555}), "line 556.*also the id of row 3"),
        (json.dumps({"id": "r555", "text": "a", "size": "large"}), "line 556.*'size'"),
    ],
    ids=["broken", "too long", "an id twice", "another type"],
)
def test_a_late_bad_row_stops_the_job_by_its_line_and_it_goes_on_once_mended(run, states, line, message, tmp_path):
    lines = TABLE.write_ndjson().splitlines()
    lines[555] = line
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(lines))
    with pytest.raises(sl.SteerlineError, match=f"rows.jsonl.*{message}"):
        run("dump", file, "--layers", 0, "--keep", "size")
    finished = shard_times(tmp_path / "out")
    assert len(finished) == 2
    with pytest.raises(sl.SteerlineError, match="incomplete"):
        sl.load(tmp_path / "out")
    TABLE.write_ndjson(file)
    run("dump", file, "--layers", 0, "--keep", "size")
    assert finished.items() < shard_times(tmp_path / "out").items()
    assert_whole(tmp_path / "out", states)


def test_a_late_long_row_can_be_skipped(client, states, tmp_path):
    table = TABLE.with_columns(text=pl.when(size=555).then(pl.lit("cat " * 2000)).otherwise("text"))
    with pytest.raises(sl.SteerlineError, match="row 555"):
        client.dump(table, tmp_path, layers=[0])
    with pytest.warns(match="skipping"):
        results = client.dump(table, tmp_path, layers=[0], skip_too_long=True)
    assert results.manifest.skipped == {555: "r555"}
    assert_states_equal(results.scan().collect()["activation"].to_numpy(), np.delete(states[:, 0], 555, 0))


@pytest.mark.parametrize("finished", [False, True])
def test_no_resume_if_the_rows_behind_a_finished_shard_have_changed(client, finished, tmp_path):
    out = tmp_path / "out"
    client.dump(TABLE, out, layers=[0], labels=["size"])
    if not finished:
        (out / "part-000000000000.parquet").unlink()
    kept = shard_times(out)
    for table in (
        TABLE.with_columns(text=pl.when(size=300).then(pl.lit("dogs")).otherwise("text")),
        TABLE.with_columns(size=pl.when(size=599).then(0).otherwise("size")),
        TABLE.head(2 * BLOCK),
        TABLE.head(ROWS - 1),
        pl.concat([TABLE, TABLE.head(1).with_columns(id=pl.lit("new"))]),
    ):
        copy = shutil.copytree(out, tmp_path / "copy")
        with pytest.raises(sl.SteerlineError, match="holds a different request"):
            client.dump(table, copy, layers=[0], labels=["size"])
        assert kept.items() <= shard_times(copy).items()
        shutil.rmtree(copy)


def test_a_killed_job_on_a_long_file_has_each_row_once(server, tmp_path, monkeypatch):
    monkeypatch.undo()  # the command's own process has blocks of the real size
    rows = range(corpus.BLOCK_ROWS + 300)
    file = tmp_path / "rows.txt"
    file.write_text("".join(f"{row % 9}\n" for row in rows))
    out = tmp_path / "out"
    command = [COMMAND, "dump", file, "--layers", "0", "--server", server.address, "--out", out]
    with subprocess.Popen(command) as job:
        until(lambda: len(shard_times(out)) > 3)
        job.kill()
    finished = shard_times(out)
    assert 3 < len(finished) < 60
    subprocess.run(command, check=True)
    assert finished.items() < shard_times(out).items()
    assert sl.load(out).manifest.streamed
    assert pl.read_parquet(out / "*.parquet")["row"].to_list() == list(rows)


LOADER = """
import sys, torch, steerline as sl
from torch.utils.data import DataLoader

results = sl.load(sys.argv[1])
whole = torch.tensor(results.scan().collect()["activation"].to_numpy())  # polars's threads run before the fork
loader = DataLoader(results.batches(64, shuffle=0, arrays=True), batch_size=None, num_workers=2, timeout=100)
epochs = [list(loader), list(loader)]
rows = [torch.cat([batch["row"] for batch in epoch]) for epoch in epochs]
assert rows[0].tolist() != rows[1].tolist()
assert sorted(rows[0]) == sorted(rows[1]) == list(range(600))
assert all(batch["activation"].equal(whole[batch["row"]]) for batch in epochs[1])
"""


def test_a_data_loaders_workers_give_each_row_once_in_each_epoch(client, tmp_path):
    client.dump(TABLE, tmp_path, layers=[0])
    subprocess.run([sys.executable, "-c", LOADER, tmp_path], check=True, timeout=200)
