"""Our addition to vLLM's scheduler: a step's effects must fit their table, and the states that it reads theirs."""

import multiprocessing
import os
import signal
import threading
from typing import TYPE_CHECKING

from steerline_server.engines.vllm.options import PluginOptions
from steerline_server.engines.vllm.payloads import Instructions
from steerline_server.engines.vllm.plugin.blocks import clear_new_blocks

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler as Base
    from vllm.v1.request import Request
else:
    Base = object


class SchedulerMixin(Base):  # type: ignore[misc]
    # vLLM's limits on one step, which we lower where needed.
    max_num_active_reqs: int
    max_num_scheduled_tokens: int

    def __init__(self, *args: object, **named: object) -> None:
        clear_new_blocks(named["kv_cache_config"])
        super().__init__(*args, **named)
        options = PluginOptions.of(self.vllm_config)
        self._max_effects = options.max_effects
        self._max_read_tokens = options.max_read_tokens
        self._usual_requests = self.max_num_active_reqs
        self._usual_tokens = self.max_num_scheduled_tokens
        self._most_effects = 0  # of any one request since the engine was last idle
        if options.reads:
            threading.Thread(target=_end_with_parent, daemon=True).start()

    def add_request(self, request: "Request") -> None:
        instructions = Instructions.of(request.sampling_params)
        request.effect_keys = {edit.key for edit in instructions.edits} if instructions else set()
        request.extra_reads = _extra_reads(instructions) if instructions else 0
        if not self.requests:
            self._most_effects = 0
        self._most_effects = max(self._most_effects, len(request.effect_keys))
        super().add_request(request)

    def schedule(self, *args: object, **named: object) -> "SchedulerOutput":
        self.max_num_active_reqs = self._requests_whose_effects_fit()
        if 0 < self._max_read_tokens < self._usual_tokens:
            self.max_num_scheduled_tokens = self._tokens_whose_states_fit()
        return super().schedule(*args, **named)

    def _requests_whose_effects_fit(self) -> int:
        """Returns how many requests may run, if each that starts brings as many new effects as any has."""
        if self._most_effects * self._usual_requests <= self._max_effects:
            return self._usual_requests
        in_use: set[bytes] = set().union(*(request.effect_keys for request in self.running))
        may_start = (self._max_effects - len(in_use)) // self._most_effects
        return min(self._usual_requests, len(self.running) + may_start)

    def _tokens_whose_states_fit(self) -> int:
        """Returns how many tokens the step may have: as many as usual, unless it could read too many of them."""
        most_reads = self._usual_requests + sum(request.extra_reads for request in self.requests.values())
        return self._usual_tokens if most_reads <= self._max_read_tokens else self._max_read_tokens


def _extra_reads(instructions: Instructions) -> int:
    """Returns how many tokens a request may read in one step, beyond the one that every request is allowed."""
    if not instructions.capture:
        return 0
    reads = len(instructions.capture.positions)
    if instructions.monitors or instructions.gated:
        reads += 1
    return reads - 1


def _end_with_parent() -> None:
    """Ends vLLM's engine process with the server's. It would outlive one that is killed, and keep its devices."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
