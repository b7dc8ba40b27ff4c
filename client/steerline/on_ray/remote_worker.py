"""One worker, as the command calls it."""

from collections.abc import Callable
from typing import TypeVar

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from steerline.on_ray.room import Host, Room
from steerline.on_ray.worker import Launch, Outcome, Worker
from steerline_data.errors import SteerlineError

T = TypeVar("T")


class WorkerLost(SteerlineError):
    """A worker has died, or Ray cannot reach it. It may still be running, and its last call may have been done."""


class RemoteWorker:
    """Ray neither restarts it nor repeats its calls: that would wait for ever for the place of a node that is gone."""

    def __init__(self, room: Room, launch: Callable[[], Launch], warn: Callable[[Warning], None]) -> None:
        actor = ray.remote(Worker).options(**room.options()).remote()
        assert isinstance(actor, ActorHandle)
        self._actor = actor
        self._launch = launch
        self._warn = warn
        self.host: Host | None = None  # known once it is up
        self.calls_under_way = 0

    def __str__(self) -> str:
        return f"the worker at {self.host.address}" if self.host else "a new worker"

    @property
    def has_its_place(self) -> bool:
        """Tells whether Ray has started it on a node, which waits while other jobs hold the nodes' resources."""
        return self.host is not None

    async def wait_until_up(self) -> None:
        # Ray sends a nested function's code, and not its name. So a node with another Steerline can still be named.
        def address_and_node(_: Worker) -> tuple[str, str]:
            return ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()

        self.host = Host(*await self.call(address_and_node))

    async def call(self, method: Callable[..., T], *args: object) -> T:
        """Returns what a method of `Worker` gives there. Its warnings and errors are raised here."""
        self.calls_under_way += 1
        try:
            outcome: Outcome[T] = await self._actor.call.remote(self._launch(), method, *args)
        except RayTaskError:  # the method itself raised it
            raise
        except RayError as error:
            raise WorkerLost(str(error)) from None
        finally:
            self.calls_under_way -= 1
        for warning in outcome.warnings:
            self._warn(warning)
        if isinstance(outcome.result, SteerlineError):
            raise outcome.result
        return outcome.result

    def end(self) -> None:
        ray.kill(self._actor)
