"""Plays the autoscaler of a local cluster: once Ray's status shows a job's demand, it adds a node.

test_on_ray.py runs it, in the environment that keeps Ray on loopback.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from steerline.on_ray.pool import WorkerPool
from steerline.on_ray.worker import Launch

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
NODE |= {"object_store_memory": 100_000_000}


def wait_for_demand(cluster):
    status = [Path(sys.executable).with_name("ray"), "status", f"--address={cluster.address}"]
    while "{'CPU': 1.0}: 1+ pending" not in subprocess.check_output(status, text=True):
        pass


async def run_job(cluster):
    pool = WorkerPool(cluster.address, None, Launch("no model is loaded"))
    both_work = asyncio.Barrier(2)

    async def work(actor):
        print("working on", await pool.call(actor, lambda worker: ray.get_runtime_context().get_node_id()))
        await both_work.wait()

    growing = asyncio.create_task(pool.on_every_worker(work))
    await asyncio.to_thread(wait_for_demand, cluster)
    cluster.add_node(**NODE)
    await growing


async def main():
    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    try:
        ray.init(cluster.address, log_to_driver=False)
        await run_job(cluster)
    finally:
        ray.shutdown()
        cluster.shutdown()


asyncio.run(main())
