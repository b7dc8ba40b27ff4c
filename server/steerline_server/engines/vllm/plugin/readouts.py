"""What a worker does only for our own server: it reads states and scores out of each step, and patches states in."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.distributed import get_tp_group

from steerline_server.engines.base import ModelInfo
from steerline_server.engines.vllm.payloads import Instructions, PackedPatch
from steerline_server.engines.vllm.plugin.head import Unembedding, WorkerHead
from steerline_server.engines.vllm.plugin.kept_states import KeptStates
from steerline_server.engines.vllm.plugin.patcher import StepPatcher
from steerline_server.engines.vllm.plugin.reader import StepReader
from steerline_server.engines.vllm.plugin.request_reads import RequestReads
from steerline_server.engines.vllm.plugin.step_table import Entries, RequestSpan


class Readouts:
    def __init__(self, model: Any, final_norm: torch.nn.Module | None, kept: KeptStates, info: ModelInfo) -> None:
        dtype = kept.states.dtype
        device = kept.states.device
        self._kept = kept
        self._info = info
        self._patcher = StepPatcher(kept)
        self.reader = StepReader(kept, info)
        # Every worker of a tensor-parallel group holds the whole stream, and all the logits. One reports them.
        self.is_reporter: bool = get_tp_group().rank_in_group == 0
        # These two are by vLLM's id of a request.
        self.reads: dict[str, RequestReads] = {}
        self.patches: dict[str, list[PackedPatch]] = {}  # at this worker's sites
        self._awaits_scores = False  # whether the next logits are to be read

        self._unembedding = Unembedding(model, info.hidden, dtype, device)
        self.head = None if final_norm is None else WorkerHead(final_norm, self._unembedding, info, dtype, device)
        model.compute_logits = self._compute_logits

    def add(self, name: str, instructions: Instructions, prompt_length: int) -> None:
        if name in self.reads:
            return  # the second runner gets a preempted request as a new one, and what has been read stays read
        self.patches[name] = [patch for patch in instructions.patches if patch.site.whole in self._kept.columns]
        if instructions.ticket:
            self.reads[name] = RequestReads(instructions, prompt_length, self._kept, self._info)

    def forget(self, name: str) -> None:
        self.reads.pop(name, None)
        self.patches.pop(name, None)

    def before_pass(self, names: Sequence[str], spans: Sequence[RequestSpan]) -> Entries:
        """Returns the entries of the step's table that say which states to keep."""
        read = self.reader.plan(spans, [self.reads.get(name) for name in names])
        patched = self._patcher.plan(spans, [self.patches.get(name, []) for name in names])
        entries = self._kept.assign([*read, *patched])
        self._patcher.write()
        self._awaits_scores = self.reader.wants_logits
        return entries

    def after_pass(self) -> None:
        if self.is_reporter:
            self.reader.read_states()

    def _compute_logits(self, *args: object, **named: object) -> torch.Tensor:
        if not self._awaits_scores:
            unscored: torch.Tensor = self._unembedding.in_own_dtype(*args, **named)
            return unscored
        self._awaits_scores = False  # vLLM calls again for a prompt's own logprobs, whose rows are no scores
        logits = self._unembedding.in_float32(*args, **named)
        if self.is_reporter:
            self.reader.read_logits(logits)
        return logits
