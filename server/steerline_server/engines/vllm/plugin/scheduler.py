"""Our addition to vLLM's scheduler: a step's effects must fit their table, and the states that it reads theirs."""

from collections import Counter
from typing import TYPE_CHECKING

from steerline_server.engines.vllm.options import PluginOptions
from steerline_server.engines.vllm.payloads import Instructions
from steerline_server.engines.vllm.plugin.blocks import clear_new_blocks
from steerline_server.engines.vllm.plugin.lifetime import end_with_parent, leave_the_terminal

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
        self._may_shorten_steps = options.reads and self.vllm_config.scheduler_config.enable_chunked_prefill
        self._usual_requests = self.max_num_active_reqs
        self._usual_tokens = self.max_num_scheduled_tokens
        self._most_effects = 0  # of any one request since the engine was last idle
        if options.reads:
            end_with_parent()
            leave_the_terminal()

    def add_request(self, request: "Request") -> None:
        instructions = Instructions.of(request.sampling_params)
        request.effect_keys = {edit.key for edit in instructions.edits} if instructions else set()
        request.kept_at_a_layer = _sites_kept_at_a_layer(instructions) if instructions else 0
        request.kept_tokens = _tokens_kept(instructions) if instructions else 0
        if not self.requests:
            self._most_effects = 0
        self._most_effects = max(self._most_effects, len(request.effect_keys))
        super().add_request(request)

    def schedule(self, *args: object, **named: object) -> "SchedulerOutput":
        self.max_num_active_reqs = self._requests_whose_effects_fit()
        if self._may_shorten_steps:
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
        """Returns how many tokens the step may have: as many as usual, unless it could keep too many states."""
        # The states at one layer. Only so many requests run at once, so each one's first state is counted here.
        most_states = self._usual_requests
        most_of_a_token = 1
        for request in self.requests.values():
            own_states = request.kept_tokens * request.kept_at_a_layer
            most_states += max(own_states - 1, 0)  # beyond its first
            most_of_a_token = max(most_of_a_token, request.kept_at_a_layer)
        if most_states <= self._max_read_tokens:
            return self._usual_tokens
        return min(self._usual_tokens, max(self._max_read_tokens // most_of_a_token, 1))


def _tokens_kept(instructions: Instructions) -> int:
    """Returns how many of a request's tokens may be read or patched in one step."""
    positions = {position for patch in instructions.patches for position in patch.positions}
    for capture in instructions.captures.values():
        positions.update(capture.positions)
    is_watched = bool(instructions.monitors or instructions.gated)
    return len(positions) + int(is_watched)


def _sites_kept_at_a_layer(instructions: Instructions) -> int:
    """Returns the most sites of any one layer at which the request is read or patched."""
    sites = [site for capture in instructions.captures.values() for site in capture.sites]
    sites += [patch.site for patch in instructions.patches]
    sites += [monitor.site for monitor in instructions.monitors]
    sites += [instructions.edits[index].site for index in instructions.gated]
    distinct = {site.whole for site in sites}
    return max(Counter(site.layer for site in distinct).values(), default=0)
