"""The pool's choices when nodes fail in a set order. Ray is played here, since a real one cannot be timed so."""

import asyncio
import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import ray
from ray.exceptions import RayError, RayTaskError

from steerline.on_ray import pool as pool_module
from steerline.on_ray import remote_worker
from steerline.on_ray.pool import WorkerPool
from steerline.on_ray.worker import Launch, Outcome, Worker
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.store.staging import probe_for, staging_in


@dataclass
class Node:
    name: str
    gpus: int = 1
    alive: bool = True
    errors: dict = field(default_factory=dict)  # what a call raises here, by the name of its function
    can_load: bool = True  # until then, its workers are loading the model
    held: bool = False  # by another job


class Actor:
    def __init__(self, cluster, options):
        self.cluster = cluster
        self.barred = options.get("label_selector", {}).get("ray.io/node-id", "")
        self.node = None
        self.alive = True
        self.revision = None  # as its last call gave it
        self.call = SimpleNamespace(remote=self.answer)
        cluster.actors.append(self)

    async def answer(self, launch, method, *args):
        self.revision = launch.revision
        while self.node is None:
            await asyncio.sleep(0)
            self.node = next((node for node in self.cluster.free_nodes() if node.name not in self.barred), None)
        while method is Worker.unary and self.node.alive and not self.node.can_load:
            await asyncio.sleep(0)
        if not (self.alive and self.node.alive):
            raise RayError("it has died")
        if method.__name__ in self.node.errors:
            raise self.node.errors[method.__name__]
        results = {
            "address_and_node": (self.node.name, self.node.name),
            "unary": pb.InfoResponse(model="hub/model", revision="commit").SerializeToString(),
            "node_name": self.node.name,
        }
        return Outcome(results.get(method.__name__), [])


class Cluster:
    def __init__(self):
        self.nodes = []
        self.actors = []

    def add(self, name, **settings):
        self.nodes.append(Node(name, **settings))
        return self.nodes[-1]

    def on(self, node):
        return [actor for actor in self.actors if actor.node is node and actor.alive]

    def free_nodes(self):
        return [node for node in self.nodes if node.alive and not node.held and len(self.on(node)) < node.gpus]

    def listed(self):
        return [
            {"NodeID": node.name, "Alive": node.alive, "Resources": {"CPU": node.gpus, "GPU": node.gpus}}
            for node in self.nodes
        ]

    def options(self, **options):
        return SimpleNamespace(remote=lambda: Actor(self, options))


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(ray, "nodes", cluster.listed)
    monkeypatch.setattr(ray, "remote", lambda _: cluster)
    monkeypatch.setattr(ray, "kill", lambda actor: setattr(actor, "alive", False))
    monkeypatch.setattr(remote_worker, "ActorHandle", Actor)
    monkeypatch.setattr(pool_module, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(pool_module, "_SECONDS_OF_SILENCE", 0)
    return cluster


def run(job):
    asyncio.run(asyncio.wait_for(job(WorkerPool("address", None, Launch("hub/model"))), 30))


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def addresses(pool):
    return sorted(worker.host.address for worker in pool.workers)


def node_name(worker):
    """Stands for a piece of work. `Actor` gives its result."""


def failure():
    return RayTaskError("call", "no such method", AttributeError())


def test_a_node_that_ends_while_four_workers_load_is_no_reason_to_refuse(cluster, tmp_path):
    cluster.add("good")
    preempted = cluster.add("preempted", gpus=4, can_load=False)

    async def job(pool):
        pool.needs.folders = [tmp_path / "out"]
        gathering = asyncio.create_task(pool.gather(wanted=None))
        await until(lambda: len(cluster.on(preempted)) == 4 and pool.workers)
        assert not list(tmp_path.iterdir())  # so a command that is killed now leaves nothing
        preempted.alive = False
        await gathering
        cluster.add("new", gpus=2)
        await pool.gather(wanted=None)
        assert addresses(pool) == ["good", "new", "new"]

    run(job)


def test_a_worker_that_keeps_dying_as_it_loads_is_started_three_times(cluster):
    cluster.add("small", errors={"unary": RayError("out of memory")})
    with pytest.raises(SteerlineError, match="the worker at small was lost as it started, as were 2 before it"):
        run(lambda pool: pool.gather(wanted=1))
    assert len(cluster.actors) == 3


def test_the_first_worker_is_told_the_commit_that_it_loaded(cluster):
    cluster.add("good")

    async def job(pool):
        await pool.gather(wanted=1)
        await pool.call(None, node_name)

    run(job)
    assert [actor.revision for actor in cluster.actors] == ["commit"]


def test_a_worker_that_fails_its_checks_is_refused_with_the_remedy(cluster):
    cluster.add("older", errors={"check_folders": failure()})
    with pytest.raises(
        SteerlineError, match="the worker at older failed; every node needs the same version of Steerline"
    ):
        run(lambda pool: pool.gather(wanted=1))


def test_a_job_goes_on_past_a_node_on_which_no_worker_comes_up(cluster, caplog):
    cluster.add("good")

    async def job(pool):
        await pool.gather(wanted=1)
        pool.begin()
        cluster.add("bare", errors={"address_and_node": RayError("no module named steerline")})
        await pool.gather(wanted=None)
        assert addresses(pool) == ["good"]

    run(job)
    assert caplog.text.count("Going on without a node") == 1


def test_a_job_goes_on_past_an_unfit_node_and_waits_when_its_last_good_one_ends(cluster, caplog):
    good = cluster.add("good")

    async def job(pool):
        await pool.gather(wanted=1)
        pool.begin()
        cluster.add("unfit", errors={"check_folders": failure()})
        await pool.gather(wanted=None)
        assert caplog.text.count("Going on without a node") == 1
        good.alive = False
        calling = asyncio.create_task(pool.call(None, node_name))
        await until(lambda: "Waiting for a node" in caplog.text or calling.done())
        cluster.add("new")
        assert await calling == "new"

    run(job)


def test_fit_workers_on_a_node_that_is_left_out_keep_no_lost_one_from_being_replaced(cluster):
    mixed = cluster.add("mixed", gpus=2)

    async def job(pool):
        await pool.gather(wanted=1)
        pool.begin()
        mixed.errors["check_folders"] = failure()  # for its second worker
        cluster.add("other")

        async def step(worker):
            if worker.host.address == "other" and len(cluster.actors) == 3:
                worker.end()
            await pool.call(worker, node_name)
            await asyncio.sleep(0)
            return len(cluster.actors) == 3 or len(pool.workers) < 2

        await pool.on_every_worker(step, wanted=3)
        assert addresses(pool) == ["mixed", "other"]

    run(job)


def test_a_job_says_once_that_it_waits_for_a_place(cluster, caplog):
    node = cluster.add("busy", held=True)

    async def job(pool):
        gathering = asyncio.create_task(pool.gather(wanted=1))
        await until(lambda: "other jobs hold every place" in caplog.text)
        node.held = False
        await gathering

    run(job)
    assert caplog.text.count("Waiting for") == 1


def rights(folder):
    status = folder.stat()
    return status.st_mode, status.st_uid, status.st_gid


def test_a_probe_has_the_rights_that_the_staging_folder_gets(tmp_path):
    out = tmp_path / "out"
    tmp_path.chmod(0o700)
    with probe_for(out) as probe:
        out.mkdir()
        assert rights(probe) == rights(out)
    out.chmod(0o770)
    if os.geteuid() == 0:
        os.chown(out, 1234, 5678)
    with probe_for(out) as probe, staging_in(out) as staging:
        assert rights(probe) == rights(staging) == rights(out)
    assert list(tmp_path.rglob("*")) == [out]
