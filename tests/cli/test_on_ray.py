"""`--ray` on a real Ray instance with two workers."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import polars.testing
import psutil
import pytest
from huggingface_hub.constants import HF_HOME

import steerline as sl
from steerline.on_ray.parts import PartReader, SharedInput
from steerline.runner.corpus import BLOCK_ROWS, Corpus, PromptFiles
from steerline_data.readers.prompts.prompt_format import PromptFormat
from support.crashes import assert_same_rows, job
from support.serving import COMMAND, free_port, until


@pytest.fixture(scope="module")
def cluster():
    """Without these settings Ray probes outside addresses. Read its source again before raising its version."""
    with tempfile.TemporaryDirectory() as home:  # short, as it will hold Unix sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
        }
        port = free_port()
        flags = ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--num-cpus=2"]
        flags += ["--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=200000000"]
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *flags]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("runtime started" in line for line in head.stdout)
                head.address, head.environment = f"127.0.0.1:{port}", environment
                yield head
            finally:
                head.terminate()


def start(cluster, arguments, model, out, **options):
    command = [COMMAND, *map(str, arguments), "--model", model, "--out", out, "--ray", cluster.address]
    return subprocess.Popen([*command, "--ray-workers", "2"], env=cluster.environment, **options)


def is_live_engine(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE and "steerline_server" in process.cmdline()
    except psutil.NoSuchProcess:  # it has ended since it was listed
        return False


def engines(cluster):
    family = psutil.Process(cluster.pid).children(recursive=True)
    return [one for one in family if is_live_engine(one)]


def test_a_dump_outlives_a_killed_model_and_a_killed_worker_and_equals_one_machines(
    cluster, steerline, tiny_model, tmp_path
):
    arguments, out = job("dump", tmp_path, 24), tmp_path / "out"
    with start(cluster, arguments, tiny_model(), out) as command:
        until(
            lambda: (list(out.glob("part-*.parquet")) and len(engines(cluster)) == 2) or command.poll() is not None, 300
        )
        one, other = engines(cluster)
        one.kill()
        other.parent().kill()
        assert (out / "UNFINISHED.parquet").exists()
        assert len(list(out.glob("part-*.parquet"))) < 24
        assert command.wait(300) == 0
    assert steerline(*arguments, "--model", tiny_model(), "--out", tmp_path / "calm").returncode == 0
    assert_same_rows(out, tmp_path / "calm")
    until(lambda: not engines(cluster))


def test_a_sweep_resumes_what_one_machine_began(cluster, steerline, tiny_model, tmp_path):
    arguments, out = job("sweep", tmp_path, 3), tmp_path / "out"
    assert steerline(*arguments, "--model", tiny_model(), "--out", tmp_path / "calm").returncode == 0
    first, *later = sorted(shutil.copytree(tmp_path / "calm", out).glob("part-*.parquet"))
    for shard in later:
        shard.unlink()
    written = first.stat().st_mtime_ns
    with start(cluster, arguments, tiny_model(), out, stderr=subprocess.PIPE, text=True) as command:
        assert "the choices hold only" in command.stderr.read()  # a worker's warning reaches the user
        assert command.wait(300) == 0
    assert first.stat().st_mtime_ns == written
    assert_same_rows(out, tmp_path / "calm")


@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    "line",
    [
        "loss --op zero --site mlp_out",
        "patch --source-column other --choices 1,2 --site heads --by layer,head",
        "generate --op zero --site mlp_out --layers 1 --seed 0 --max-tokens 2",
    ],
    ids=lambda line: line.split()[0],
)
def test_an_experiment_equals_one_machines(line, cluster, server, steerline, tiny_model, tmp_path):
    pl.DataFrame({"text": [f"a {n:03}" for n in range(70)], "other": "b 000"}).write_csv(tmp_path / "rows.csv")
    arguments = [*line.split(), tmp_path / "rows.csv"]
    assert steerline(*arguments, "--server", server.address, "--out", tmp_path / "calm").returncode == 0
    with start(cluster, arguments, tiny_model(), tmp_path / "out") as command:
        assert command.wait(300) == 0
    pl.testing.assert_frame_equal(*(sl.load(tmp_path / name).scan() for name in ("out", "calm")), abs_tol=1e-4)


@pytest.mark.not_in_ci
def test_workers_read_a_long_input_themselves_and_a_late_fault_stops_them_by_its_line(
    cluster, steerline, tiny_model, tmp_path
):
    def run(changed, *flags):
        table.with_columns(changed).write_csv(file)
        with start(cluster, [*arguments, *flags], tiny_model(), out, stderr=subprocess.PIPE, text=True) as command:
            return command.communicate(timeout=300)[1], command.returncode

    def at(row, column, value):
        return pl.when(size=row).then(pl.lit(value)).otherwise(column).alias(column)

    file, out, late = tmp_path / "rows.csv", tmp_path / "out", BLOCK_ROWS + 300
    table = pl.select(size=pl.int_range(late + 300)).with_columns(id=pl.format("r{}", "size"), text=pl.col("size") % 9)
    table = table.cast({"text": pl.String}).with_columns(at(late + 280, "text", "cat " * 2000))
    arguments = ["dump", file, "--layers", "0", "--keep", "size", "--skip-too-long"]
    printed, status = run(at(late, "id", "r3"))
    assert status == 1 and f"rows.csv, line {late + 2}: id 'r3' is also the id of row 3" in printed
    finished = list(out.glob("part-*"))
    assert len(finished) == late // 256  # by blocks, it would be one fewer
    written = [path.stat().st_mtime_ns for path in finished]
    printed, status = run("id")
    assert status == 0 and "skipping" in printed
    assert [path.stat().st_mtime_ns for path in finished] == written
    # One machine takes the workers' hashes for its own, and writes the same shards.
    for shard in sorted(shutil.copytree(out, calm := tmp_path / "calm").glob("part-*"))[-4::2]:
        shard.unlink()
    assert steerline(*arguments, "--model", tiny_model(), "--out", calm).returncode == 0
    assert_same_rows(out, calm)
    assert sl.load(out).scan().collect()["size"].to_list() == [row for row in range(late + 300) if row != late + 280]


def test_a_copy_of_the_input_is_not_taken_for_it(tmp_path):
    (file := tmp_path / "rows.txt").write_text("a\nb\n")
    shared = SharedInput.of(Corpus(PromptFiles([file], PromptFormat(), []), None))
    assert PartReader(shared).read(range(1, 9)).ids() == {1: "1"}
    shutil.copy2(file, tmp_path / "copy").replace(file)
    assert not shared.is_here()


def test_a_model_that_keeps_dying_is_started_three_times(cluster, tiny_model, tmp_path):
    until(lambda: not engines(cluster))
    killed = set()

    def kill_all():
        for engine in set(engines(cluster)) - killed:
            engine.kill()
            killed.add(engine)
        return command.poll() is not None

    arguments = job("dump", tmp_path, 1)
    with start(cluster, arguments, tiny_model(), tmp_path / "out", stderr=subprocess.PIPE, text=True) as command:
        until(kill_all)
        assert "died 3 times" in command.stderr.read()
    assert len(killed) == 3
