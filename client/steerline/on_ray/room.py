"""The room that a cluster has for workers: what one takes of a node, how many fit, and asking for more."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from steerline_data.errors import SteerlineError

Resources = dict[str, float]  # of one node, by names such as "CPU"


@dataclass(frozen=True)
class Host:
    """Where a worker runs."""

    address: str
    node_id: str


@dataclass(frozen=True)
class _Share:
    """What one worker takes of a node."""

    cpus: float
    gpus: int
    on_a_node: int = 1  # how many workers without GPUs a node takes. Each holds a copy of the model.

    def count_in(self, node: Resources) -> int:
        """Returns how many such workers the node holds."""
        by_cpus = math.floor(round(node["CPU"] / self.cpus, 6))  # 0.3 / 0.1 is just under 3
        return min(by_cpus, int(node.get("GPU", 0)) if self.gpus else self.on_a_node)


class Room:
    def __init__(self, address: str, workers: int | None, device: str | None) -> None:
        self.left_out: set[str] = set()  # the ids of the nodes that are to get no more workers
        self._places_given_up = Counter[frozenset[str]]()  # by the ids of all the nodes that were alive at the time
        self._share = _share_of_a_worker(address, workers, device)

    def places(self, in_use: Collection[Host]) -> int:
        """Returns how many workers the cluster holds now. A node that is left out holds just those `in_use` there."""
        nodes = _nodes()
        on_fit_nodes = sum(self._share.count_in(nodes[node_id]) for node_id in nodes.keys() - self.left_out)
        on_left_out_nodes = sum(host.node_id in self.left_out for host in in_use)
        return max(on_fit_nodes - self._places_given_up[frozenset(nodes)], 0) + on_left_out_nodes

    def leave_out(self, host: Host | None) -> None:
        """Gives that node no more workers. If it is not known, gives up one place, until a node comes or goes."""
        if host:
            self.left_out.add(host.node_id)
        else:
            self._places_given_up[frozenset(_nodes())] += 1

    def options(self) -> dict[str, Any]:
        """Returns Ray's options for an actor or a task that takes one place."""
        options: dict[str, Any] = {"num_cpus": self._share.cpus, "num_gpus": self._share.gpus}
        if self.left_out:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(self.left_out)})"}
        return options

    async def ask_for(self, places: int) -> None:
        """Shows an autoscaler the demand for so many more places, until there has been one.

        Tasks ask, and not workers: a task gives its place back at once, so it never keeps a lost worker's.
        """
        take_place = ray.remote(_take_place).options(**self.options())
        asks = [take_place.remote() for _ in range(places)]
        try:
            with suppress(RayError):  # a node that fails to come up is no reason to end the job
                await asks[0]
        finally:
            for ask in asks:
                ray.cancel(ask)


def _take_place() -> None:
    """Does nothing. While such a task waits for a worker's share, an autoscaler sees that the cluster is too small."""


def _nodes() -> dict[str, Resources]:
    """Returns the live nodes that have a CPU, by their ids."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}


def _share_of_a_worker(address: str, workers: int | None, device: str | None) -> _Share:
    """Gives each worker a GPU or, without GPUs, the smallest node. More `workers` than nodes divide the nodes."""
    nodes = list(_nodes().values())
    if not nodes:
        raise SteerlineError(f"the Ray cluster at {address} has no node with a CPU")
    gpu_nodes = [] if device == "cpu" else [node for node in nodes if node.get("GPU")]
    if gpu_nodes:
        return _Share(_as_ray_takes(min(node["CPU"] / node["GPU"] for node in gpu_nodes)), gpus=1)
    on_a_node = math.ceil((workers or 1) / len(nodes))
    cpus = _as_ray_takes(min(node["CPU"] for node in nodes) / on_a_node)
    if not cpus:
        raise SteerlineError(f"--ray-workers {workers} leaves each less than a hundredth of a CPU; give fewer")
    return _Share(cpus, gpus=0, on_a_node=on_a_node)


def _as_ray_takes(cpus: float) -> float:
    """Rounds down. Ray takes only whole numbers above 1, and sets each worker's threads to match."""
    return math.floor(cpus) if cpus >= 1 else math.floor(100 * cpus) / 100
