"""The commands check their rows before the work, and lose none that they have finished."""

import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import steerline as sl
from steerline_data.generating import Sampling
from support.serving import COMMAND, metric, until


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    """Gives the command line of these arguments, for the tests' server and a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: [COMMAND, *map(str, args), "--server", server.address]


@pytest.fixture
def run(command):
    """Runs the real command, and returns the process whether or not it succeeds."""
    return lambda *args, **options: subprocess.run(command(*args), capture_output=True, text=True, **options)


def write_rows(rows):
    Path("p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def recorded(path):
    """Returns the manifest that a single Parquet file holds."""
    return json.loads(pl.read_parquet_metadata(path)["steerline"])


@pytest.mark.parametrize(
    ("last", "flags", "problem"),
    [
        ({"text": "~" * 1020}, ["--out", "g.parquet"], "max_tokens 16"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, [], "prefill"),
    ],
)
def test_generate_names_a_row_that_it_cannot_continue_before_any_work(run, server, tmp_path, last, flags, problem):
    write_rows([{"id": "fine", "text": "the cat"}, {"id": "last", **last}])
    before = metric(server, "requests_total", method="Generate")
    result = run("generate", "p.jsonl", *flags)
    assert result.returncode == 1
    assert problem in result.stderr
    assert "'last'" in result.stderr
    assert metric(server, "requests_total", method="Generate") == before
    assert [path.name for path in tmp_path.iterdir()] == ["p.jsonl"]


def test_generate_keeps_its_rows_through_a_kill_and_an_interrupt(command, run, client, tmp_path):
    write_rows({"text": f"{number} cats"} for number in range(320))
    arguments = ["generate", "p.jsonl", "--seed", 3, "--out", "g.parquet"]
    work = tmp_path / "g.parquet.unfinished"
    finished = {}

    def shards():
        return {path: path.stat().st_mtime_ns for path in work.glob("part-*")}

    def stop_after_a_new_shard(ending):
        """Runs the command, sends it the signal, and returns its standard error."""
        with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
            until(lambda: len(shards()) > len(finished) or process.poll() is not None)
            process.send_signal(ending)
            return process.stderr.read()

    for ending in (signal.SIGKILL, signal.SIGINT):
        said = stop_after_a_new_shard(ending)
        assert finished.items() < shards().items()
        assert not (tmp_path / "g.parquet").exists()
        finished = shards()
    assert "kept in g.parquet.unfinished" in said
    assert "Traceback" not in said
    kept = sl.load(work, partial=True).scan().collect()
    assert run(*arguments).returncode == 0
    table = pl.read_parquet("g.parquet")
    assert table["row"].to_list() == list(range(320))
    assert table[kept["row"]].equals(kept)
    last_tokens = client.generate("319 cats", seed=Sampling(seed=3).seed_of("row", 319))
    assert table["token_ids"][319].to_list() == [token.token_id for token in last_tokens]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.parquet", "p.jsonl"]


def test_score_keeps_its_rows_through_an_error_and_never_writes_over_other_results(run, server, tmp_path):
    largest_file = 100_000

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    rows = [{"text": f"{row} cats", "note": ""} for row in range(300)]
    rows[-1]["note"] = np.random.default_rng(0).bytes(2 * largest_file).hex()  # so the second shard cannot be written
    write_rows(rows)
    arguments = ["score", "p.jsonl", "--keep", "note", "--out", "s.parquet", "--choices"]
    failed = run(*arguments, "1,2", preexec_fn=limit_file_size)
    assert "cannot write" in failed.stderr
    assert len(sl.load("s.parquet.unfinished", partial=True).scan().collect()) == 256
    before = metric(server, "requests_total", method="Score")
    assert run(*arguments, "1,2").returncode == 0
    assert metric(server, "requests_total", method="Score") == before + 1
    first = pl.read_parquet("s.parquet")
    assert first["row"].to_list() == list(range(300))
    assert "now in s.parquet.1" in run(*arguments, "3,4").stderr
    assert pl.read_parquet("s.parquet.1").equals(first)
    assert recorded("s.parquet")["request"]["choices"] == ["3", "4"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["sweep", "--choices", "1,2", "--alphas", "1", "--out", "out"],
        ["dump", "--limit-tokens", 1000, "--out", "out"],
        ["score", "--choices", "1,2", "--out", "out.parquet"],
        ["generate", "--out", "out.parquet"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_first_row_over_4_mb_is_skipped_and_recorded(run, arguments):
    write_rows([{"id": "huge", "text": "~" * 5_000_000}, {"id": "fine", "text": "the cat"}])
    result = run(*arguments, "p.jsonl", "--skip-too-long", "--show-tokens")
    assert result.returncode == 0, result.stderr
    assert "' cat'" in result.stdout
    if "out.parquet" in arguments:
        table = pl.read_parquet("out.parquet")
        skipped = recorded("out.parquet")["skipped"]
    else:
        table = sl.load("out").scan().collect()
        skipped = sl.load("out").manifest.skipped
    assert set(table["id"]) == {"fine"}
    assert list(skipped.values()) == ["huge"]
    if "sweep" in arguments:
        assert "= 3 scores" in result.stderr


def test_score_prints_users_text_as_text(run):
    write_rows([{"id": "\x1b[2Ja", "text": "the cat", "\x1b]0;b": "\x9b31mc\nd", "list": ["\x1b[1me\r"]}])
    printed = run("score", "p.jsonl", "--choices", "1,2", "--keep", "\x1b]0;b,list").stdout
    assert all(shown in printed for shown in (r"\x1b[2Ja", r"\x1b]0;b", r"\x9b31mc\nd", r"\x1b[1me\r"))
    assert printed.replace("\n", "").isprintable()


def test_a_resume_loads_the_commit_that_its_folder_began_with(tiny_model, tmp_path):
    repository = tmp_path / "hub/models--our--model"
    began = "a" * 40
    moved = "b" * 40
    shutil.copytree(tiny_model(), repository / "snapshots" / began)
    shutil.copytree(tiny_model("qwen3"), repository / "snapshots" / moved)
    (repository / "refs").mkdir()
    (tmp_path / "p.txt").write_text("\n".join(f"{number} cats" for number in range(257)))  # two shards
    options = {"cwd": tmp_path, "env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}}
    states = []
    for commit in (began, moved):
        (repository / "refs/main").write_text(commit)
        (tmp_path / "out/part-000000000256.parquet").unlink(missing_ok=True)
        subprocess.run([COMMAND, "dump", "p.txt", "--model", "our/model", "--out", "out"], check=True, **options)
        states.append(sl.load(tmp_path / "out").to_numpy())
    assert sl.load(tmp_path / "out").manifest.revision == began
    np.testing.assert_allclose(*states, atol=1e-4)
