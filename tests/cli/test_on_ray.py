"""`--ray` on a real Ray instance with two workers."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import polars.testing
import psutil
import pyarrow as pa
import pytest

import steerline as sl
from steerline.on_ray.shared_input import ShardReader, SharedInput
from steerline.runner.corpus import BLOCK_ROWS, Corpus, PromptFiles
from steerline_data.errors import CannotWrite
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.store.folder import Store
from steerline_data.store.manifest import Manifest
from steerline_data.store.shards import write_shard
from steerline_data.store.staging import staging_in
from support.crashes import assert_same_rows, job
from support.ray_settings import HEAD_FLAGS, RAY, ray_environment
from support.serving import COMMAND, free_port, until

SHARD_ROWS = 256


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as home:
        environment = ray_environment(home)
        port = free_port()
        flags = [*HEAD_FLAGS, "--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=2"]
        command = [RAY, "start", "--block", *flags]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("runtime started" in line for line in head.stdout)
                head.address = f"127.0.0.1:{port}"
                head.environment = environment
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
    """Returns the processes in which the cluster's workers serve their models."""
    family = psutil.Process(cluster.pid).children(recursive=True)
    return [process for process in family if is_live_engine(process)]


def test_a_dump_outlives_a_killed_model_and_a_killed_worker_and_equals_one_machines(
    cluster, steerline, tiny_model, tmp_path
):
    arguments = job("dump", tmp_path, 24)
    out = tmp_path / "out"

    def both_at_work():
        return any(out.glob("part-*.parquet")) and len(engines(cluster)) == 2

    with start(cluster, arguments, tiny_model(), out) as command:
        until(lambda: both_at_work() or command.poll() is not None, 300)
        first_engine, second_engine = engines(cluster)
        first_engine.kill()
        second_engine.parent().kill()  # its worker
        assert (out / "UNFINISHED.parquet").exists()
        assert len(list(out.glob("part-*.parquet"))) < 24
        assert command.wait(300) == 0
    assert steerline(*arguments, "--model", tiny_model(), "--out", tmp_path / "calm").returncode == 0
    assert_same_rows(out, tmp_path / "calm")
    until(lambda: not engines(cluster))


def test_a_sweep_resumes_what_one_machine_began(cluster, steerline, tiny_model, tmp_path):
    arguments = job("sweep", tmp_path, 3)
    out = tmp_path / "out"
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
        "patch --source-column other --choices 1,2 --site heads --by layer,head --method gradient --verify 3",
        "attention --layers 1 --keys 1",
        "logit-attribution --choices 1,2",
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
    pl.testing.assert_frame_equal(sl.load(tmp_path / "out").scan(), sl.load(tmp_path / "calm").scan(), abs_tol=1e-4)


@pytest.mark.not_in_ci
def test_workers_read_a_long_input_themselves_and_a_late_fault_stops_them_by_its_line(
    cluster, steerline, tiny_model, tmp_path
):
    file = tmp_path / "rows.csv"
    out = tmp_path / "out"
    arguments = ["dump", file, "--layers", "0", "--keep", "size", "--skip-too-long"]
    repeating_row = BLOCK_ROWS + 300
    too_long_row = repeating_row + 280
    rows = range(repeating_row + 300)
    ids = [f"r{row}" for row in rows]
    texts = [str(row % 9) for row in rows]
    texts[too_long_row] = "cat " * 2000

    def run(ids):
        """Writes the file with these ids and dumps it. Returns the command's standard error and its status."""
        pl.DataFrame({"size": rows, "id": ids, "text": texts}).write_csv(file)
        with start(cluster, arguments, tiny_model(), out, stderr=subprocess.PIPE, text=True) as command:
            _, stderr = command.communicate(timeout=300)
        return stderr, command.returncode

    with_a_repeat = ids.copy()
    with_a_repeat[repeating_row] = "r3"
    printed, status = run(with_a_repeat)
    assert status == 1
    assert f"rows.csv, line {repeating_row + 2}: id 'r3' is also the id of row 3" in printed
    finished = list(out.glob("part-*"))
    assert len(finished) == repeating_row // SHARD_ROWS  # by blocks, it would be one fewer
    written = [path.stat().st_mtime_ns for path in finished]

    printed, status = run(ids)
    assert status == 0
    assert "skipping" in printed
    assert [path.stat().st_mtime_ns for path in finished] == written

    # One machine takes the workers' hashes for its own, and writes the same shards.
    calm = shutil.copytree(out, tmp_path / "calm")
    shards = sorted(calm.glob("part-*"))
    shards[-4].unlink()
    shards[-2].unlink()
    assert steerline(*arguments, "--model", tiny_model(), "--out", calm).returncode == 0
    assert_same_rows(out, calm)
    assert sl.load(out).scan().collect()["size"].to_list() == [row for row in rows if row != too_long_row]


def test_a_copy_of_the_input_is_not_taken_for_it(tmp_path):
    file = tmp_path / "rows.txt"
    file.write_text("a\nb\n")
    shared = SharedInput.of(Corpus(PromptFiles([file], PromptFormat(), []), None))
    assert ShardReader(shared).read(range(1, 9)).ids() == {1: "1"}
    shutil.copy2(file, tmp_path / "copy").replace(file)
    assert not shared.is_here()


def test_a_worker_reads_a_lost_ones_rows_from_a_block_that_it_has_passed(tmp_path):
    file = tmp_path / "rows.txt"
    file.write_text("".join(f"text {row}\n" for row in range(BLOCK_ROWS + 1)))
    reader = ShardReader(SharedInput.of(Corpus(PromptFiles([file], PromptFormat(), []), tmp_path / "out")))
    for row in (BLOCK_ROWS, 5, BLOCK_ROWS):
        assert reader.read(range(row, row + 1)).prompts[row].text == f"text {row}"


@pytest.mark.parametrize("meanwhile", ["its job ends", "its job is resumed", "the folder is deleted"])
def test_a_worker_that_has_lost_touch_cannot_write_after(meanwhile, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    manifest = Manifest(kind="dump", model="m", revision="r", dtype="float32", request={}, input_hash="h", rows=1)
    with ExitStack() as its_job:
        staging = its_job.enter_context(staging_in(out))
        with pytest.raises(CannotWrite), write_shard(out, range(1), manifest, staging=staging) as shard:
            shard.write(pa.table({"row": [0]}))
            shard.flush()
            if meanwhile == "its job ends":
                its_job.close()
            elif meanwhile == "its job is resumed":
                Store(out, manifest).close()
            else:
                shutil.rmtree(out)
    with pytest.raises(CannotWrite), write_shard(out, range(1), manifest, staging=staging) as shard:
        shard.write(pa.table({"row": [0]}))
    assert not list(tmp_path.rglob("*part*"))
    assert out.exists() == (meanwhile != "the folder is deleted")


def test_a_model_that_keeps_dying_is_started_three_times(cluster, tiny_model, tmp_path):
    until(lambda: not engines(cluster))
    killed = set()

    def kill_new_engines():
        """Returns whether the command has ended."""
        for engine in set(engines(cluster)) - killed:
            engine.kill()
            killed.add(engine)
        return command.poll() is not None

    arguments = job("dump", tmp_path, 1)
    with start(cluster, arguments, tiny_model(), tmp_path / "out", stderr=subprocess.PIPE, text=True) as command:
        until(kill_new_engines)
        assert "the worker at 127.0.0.1: the model's process died 3 times" in command.stderr.read()
    assert len(killed) == 3
    assert not (tmp_path / "out").exists()


def test_a_job_asks_for_more_than_the_cluster_has_works_on_a_node_that_joins_and_outlives_it(cluster):
    script = Path(__file__).with_name("growing_cluster.py")
    printed = subprocess.check_output([sys.executable, script], env=cluster.environment, text=True, timeout=120)
    nodes = [line for line in printed.splitlines() if line.startswith("working on")]
    assert len(set(nodes)) == len(nodes) == 2
    assert nodes[0].replace("working on", "taken over on") in printed
    assert "3 workers were lost on one piece of work" in printed
