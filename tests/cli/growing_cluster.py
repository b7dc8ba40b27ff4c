"""Plays the autoscaler of a local cluster: once Ray's status shows a job's demand, it adds a node. Then it ends that.

test_on_ray.py runs it, in the environment that keeps Ray on loopback.
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import steerline.on_ray.pool
from steerline.on_ray.needs import Needs
from steerline.on_ray.pool import WorkerPool
from steerline.on_ray.worker import Launch
from steerline_data.errors import SteerlineError

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
NODE |= {"object_store_memory": 100_000_000}


def wait_for_demand(cluster):
    status = [Path(sys.executable).with_name("ray"), "status", f"--address={cluster.address}"]
    while "{'CPU': 1.0}: 1+ pending" not in subprocess.check_output(status, text=True):
        pass


def node_id(worker):
    return ray.get_runtime_context().get_node_id()


class NoNeeds(Needs):
    async def lack_of(self, worker):
        return None


def new_pool(cluster):
    pool = WorkerPool(cluster.address, None, Launch("no model is loaded"))
    pool.needs = NoNeeds()
    return pool


async def start_a_second_job(cluster):
    """Only one of the two places is free."""
    steerline.on_ray.pool.SECONDS_FOR_A_PLACE = 0
    pool = new_pool(cluster)
    await pool.gather(wanted=2)
    await pool.close()
    [worker] = pool.workers
    worker.end()


async def run_job(cluster):
    pool = new_pool(cluster)
    pool.begin()
    both_work = asyncio.Barrier(2)

    async def step(worker):
        print("working on", await pool.call(worker, node_id))
        await both_work.wait()
        return False

    growing = asyncio.create_task(pool.on_every_worker(step))
    await asyncio.to_thread(wait_for_demand, cluster)
    node = cluster.add_node(**NODE)
    await growing

    on_the_head, on_the_new_node = pool.workers
    on_the_head.end()
    await start_a_second_job(cluster)
    cluster.remove_node(node)
    print("taken over on", await pool.call(on_the_new_node, node_id))
    try:
        await pool.call(None, lambda worker: os._exit(1))
    except SteerlineError as error:
        print(error)


async def main():
    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    try:
        ray.init(cluster.address, log_to_driver=False)
        await run_job(cluster)
    finally:
        ray.shutdown()
        cluster.shutdown()


asyncio.run(main())
