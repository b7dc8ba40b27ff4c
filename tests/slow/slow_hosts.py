"""`--ray` on a head and two nodes, each a host with a network, mounts and processes of its own."""

import functools
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl
import psutil
import pytest

from steerline.runner.corpus import BLOCK_ROWS
from steerline_data.store.manifest import SHARD_ROWS, read_manifest
from support import tiny
from support.crashes import assert_same_rows, job
from support.hosts import SUBNET, assert_closed, network, why_no_hosts
from support.ray_hosts import Cluster, busy_workers, engines, idle_workers, runs_ray
from support.serving import until

KINDS = ["sweep", "dump"]


class Work(NamedTuple):
    arguments: list
    input: Path
    calm: Path  # the folder that one machine writes for it, without Ray


@pytest.fixture(scope="module")
def work(steerline, tiny_model, tmp_path_factory):
    """The sweep's input is short, so the command sends its rows. The dump's is long, so the workers read it."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "sweep":
            arguments = job("sweep", folder, 40)
        else:
            (folder / "prompts.txt").write_text("".join(f"{row}\n" for row in range(BLOCK_ROWS + 3 * SHARD_ROWS)))
            arguments = ["dump", folder / "prompts.txt"]
        assert steerline(*arguments, "--model", tiny_model(), "--out", folder / "calm").returncode == 0
        return Work(arguments, folder / "prompts.txt", folder / "calm")

    return make


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """The tiny model with one other setting, which changes its numbers and none of its shapes."""
    folder = tmp_path_factory.mktemp("other_model")
    tiny.save("llama", folder, rms_norm_eps=0.5)
    return folder


@pytest.fixture(scope="module")
def switch_and_hosts():
    if reason := why_no_hosts():
        pytest.skip(reason)
    with network(3) as made:
        yield made


@pytest.fixture(scope="module")
def head(switch_and_hosts):
    _, hosts = switch_and_hosts
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        try:
            yield Cluster(hosts, home)
        finally:
            for host in hosts:
                host.kill_all()


@pytest.fixture
def cluster(head):
    """The cluster with both of its nodes up, and no worker of an earlier test."""
    for node in head.nodes:
        node.mend_link()
        release(node)
        head.join(node)
    until(lambda: not any(map(engines, head.nodes)))
    return head


def hold(job, node):
    """Stops the node's model in mid-job. Its worker's call then cannot end, and so nor can the job."""
    job.until(job.shards)
    [engine] = job.until(lambda: engines(node))
    engine.suspend()


def release(node):
    for engine in engines(node):
        with suppress(psutil.NoSuchProcess):
            engine.resume()


def wait_until_stuck(job, node, other_node):
    """Returns the worker of a node that is held, once it is in a call and the other has gone on or waits for it."""
    before = len(job.shards())
    job.until(lambda: busy_workers(node) and (len(job.shards()) > before + 2 or idle_workers(other_node)))
    [worker] = job.until(lambda: busy_workers(node))
    assert (job.out / "UNFINISHED.parquet").exists()
    return worker


def assert_finishes(job, work):
    assert job.status() == 0
    assert_same_rows(job.out, work.calm)
    rows = pl.read_parquet(job.out / "*.parquet")
    assert rows["row"].n_unique() == len(work.input.read_text().splitlines())  # no row of the input is missing
    # A sweep has many results for a row. The columns that hold no measurement tell them apart, so none may repeat.
    keys = rows.select(pl.exclude(pl.Float32, pl.Float64, pl.List, pl.Array))
    assert not keys.is_duplicated().any()


def contents(folder):
    """Returns what would change if any file under the folder were added, removed or written again."""
    return {path: path.is_dir() or (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_no_address_outside_can_be_reached(switch_and_hosts):
    switch, hosts = switch_and_hosts
    assert_closed(switch, hosts)
    # The control has hosts of its own, on which nothing is started, and its gateway is one of them.
    with network(2) as (switch, hosts):
        hosts[0].run("ip", "route", "add", "198.51.100.0/24", "via", SUBNET[2])
        with pytest.raises(AssertionError, match="gateway"):
            assert_closed(switch, hosts)


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_outlives_a_short_cut_of_a_link_and_then_a_killed_worker(kind, cluster, work, tiny_model, tmp_path):
    node, other_node = cluster.nodes
    with cluster.job(work(kind).arguments, tiny_model(), tmp_path / "out") as job:
        hold(job, node)
        worker = wait_until_stuck(job, node, other_node)
        hold(job, other_node)
        missed = cluster.missed_health_checks()
        node.cut_link()
        release(node)
        job.until(lambda: idle_workers(node))  # it has done its work, and cannot say so
        job.until(lambda: cluster.missed_health_checks() > missed)

        hold(job, node)
        node.mend_link()
        release(other_node)
        assert wait_until_stuck(job, node, other_node) == worker  # which has been given more work
        assert "Lost" not in job.said()

        worker.kill()
        assert_finishes(job, work(kind))
        assert f"Lost the worker at {node.address}" in job.said()


def cut_until_given_up(job, node, other_node):
    """Cuts a node off in mid-shard, and mends its link when the job has lost it. The other node is left held."""
    hold(job, node)
    wait_until_stuck(job, node, other_node)
    hold(job, other_node)
    node.cut_link()
    release(node)  # so that it may write the shard which the other node will write again
    job.until(lambda: f"Lost the worker at {node.address}" in job.said())
    node.mend_link()
    job.until(lambda: not runs_ray(node))  # a node that learns that it was given up ends itself


def test_a_sweep_outlives_a_long_cut_and_uses_the_node_when_it_joins_again(cluster, work, tiny_model, tmp_path):
    node, other_node = cluster.nodes
    with cluster.job(work("sweep").arguments, tiny_model(), tmp_path / "out") as job:
        cut_until_given_up(job, node, other_node)
        before = len(job.shards())
        cluster.join(node)
        job.until(lambda: len(job.shards()) > before + 2)  # while the other node is held
        release(other_node)
        assert_finishes(job, work("sweep"))


def test_a_dump_outlives_a_long_cut_and_leaves_out_the_node_when_it_joins_with_another_model(
    cluster, work, tiny_model, other_model, tmp_path
):
    node, other_node = cluster.nodes
    with cluster.job(work("dump").arguments, tiny_model(), tmp_path / "out") as job:
        cut_until_given_up(job, node, other_node)
        with node.seeing(other_model, at=tiny_model()):
            cluster.join(node)
            job.until(lambda: f"Going on without a node: the worker at {node.address} has" in job.said())
            release(other_node)
            assert_finishes(job, work("dump"))
        assert job.said().count("Going on without") == 1


def test_a_worker_that_is_cut_off_cannot_write_once_the_job_has_ended(cluster, work, tiny_model, tmp_path):
    node, other_node = cluster.nodes
    with cluster.job(work("sweep").arguments, tiny_model(), tmp_path / "out") as job:
        hold(job, node)
        worker = wait_until_stuck(job, node, other_node)
        node.cut_link()
        assert_finishes(job, work("sweep"))
    finished = contents(job.out)
    assert busy_workers(node) == [worker]
    release(node)
    until(lambda: idle_workers(node) == [worker])  # it has computed its shard, and tried to write it
    assert contents(job.out) == finished
    node.mend_link()
    until(lambda: not runs_ray(node))
    assert contents(job.out) == finished


def refusal(cluster, work, model, out):
    """Returns the error of a job that must be refused, with nothing made or changed beside or in `out`."""
    before = contents(out.parent)
    with cluster.job(work.arguments, model, out) as job:
        assert job.status() == 1
    assert contents(out.parent) == before
    assert "Traceback" not in job.said()
    return job.said()


# Ray chooses the node of the first worker, which is checked before the others start. So some of the tests below spoil
# the first node and some the second, to meet an unfit worker both as the first and as a later one.


def test_a_worker_without_the_model_is_named(cluster, work, tiny_model, tmp_path):
    other_node, node = cluster.nodes
    with node.seeing(tmp_path, at=tiny_model()):
        said = refusal(cluster, work("sweep"), tiny_model(), tmp_path / "out")
    assert f"the worker at {node.address}: cannot load" in said
    assert other_node.address not in said


def test_workers_with_different_models_of_one_name_are_named(cluster, work, tiny_model, other_model, tmp_path):
    node, other_node = cluster.nodes
    with node.seeing(other_model, at=tiny_model()):
        said = refusal(cluster, work("dump"), tiny_model(), tmp_path / "out")
    # Either may have been the first to load it.
    revisions = dict(re.findall(r"at ([\d.]+),? .*?revision (sha256-\w+)", said))
    assert revisions.keys() == {node.address, other_node.address}
    assert revisions[other_node.address] == read_manifest(work("dump").calm).revision != revisions[node.address]


def test_a_worker_with_a_disk_of_its_own_at_the_outputs_path_is_named(cluster, work, tiny_model, tmp_path_factory):
    node, other_node = cluster.nodes
    shared = tmp_path_factory.mktemp("shared")
    own = tmp_path_factory.mktemp("own")
    with node.seeing(own, at=shared):
        said = refusal(cluster, work("sweep"), tiny_model(), shared / "out")
    assert f"the worker at {node.address}: it does not see the command's {shared / 'out'}" in said
    assert other_node.address not in said
    assert not contents(own)


def test_a_worker_with_a_copy_of_a_begun_folder_is_named(cluster, work, tiny_model, tmp_path):
    other_node, node = cluster.nodes
    out = shutil.copytree(work("sweep").calm, tmp_path / "out")
    for shard in sorted(out.glob("part-*"))[2:]:
        shard.unlink()
    with node.seeing(shutil.copytree(out, tmp_path / "copy"), at=out):
        said = refusal(cluster, work("sweep"), tiny_model(), out)
    assert f"the worker at {node.address}: it does not see the command's {out}" in said
    assert other_node.address not in said


def test_a_worker_that_may_not_write_is_named(cluster, work, tiny_model, tmp_path):
    node, other_node = cluster.nodes
    with node.seeing(tmp_path, at=tmp_path, read_only=True):
        said = refusal(cluster, work("sweep"), tiny_model(), tmp_path / "out")
    assert f"the worker at {node.address}: it may not write to {tmp_path / 'out'}" in said
    assert other_node.address not in said


def test_a_worker_with_another_input_at_its_path_is_named_and_is_sent_the_rows(cluster, work, tiny_model, tmp_path):
    node, other_node = cluster.nodes
    dump = work("dump")
    other_input = tmp_path / "other.txt"
    other_input.write_text(dump.input.read_text().replace("1", "7"))
    with node.seeing(other_input, at=dump.input), cluster.job(dump.arguments, tiny_model(), tmp_path / "out") as job:
        job.until(job.out.exists)
        assert f"since the worker at {node.address} lacks it" in job.said()
        assert_finishes(job, dump)
        assert other_node.address not in job.said()
