"""What we rely on in vLLM's first model runner, which is the default on CPUs up to 0.33, and gone after that."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.vllm.plugin.step_table import StepBatch

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def on_batch(runner: "GPUModelRunner", callback: Callable[[StepBatch], None]) -> None:
    """Calls back in each real step, when the rows are in their final order and before the model runs."""
    prepare = runner._prepare_inputs

    def _prepare_inputs(
        scheduler_output: "SchedulerOutput", counts: NDArray[np.int32], *args: object, **named: object
    ) -> object:
        batch = runner.input_batch
        starts = batch.num_computed_tokens_cpu[: batch.num_reqs]
        callback(StepBatch(batch.req_ids, counts.astype(np.int64), starts.astype(np.int64)))
        return prepare(scheduler_output, counts, *args, **named)

    runner._prepare_inputs = _prepare_inputs
    if runner.device.type == "cpu":
        _mend_on_cpu(runner)


def dummy_pass(runner: "GPUModelRunner", tokens: int) -> torch.Tensor | None:
    """Given its runner, this is the trial's `DummyPass`."""
    states: torch.Tensor | None
    states, _ = runner._dummy_run(tokens, is_profile=True, skip_eplb=True)
    return states


def _mend_on_cpu(runner: "GPUModelRunner") -> None:
    """Works round two faults that this runner has on a CPU."""
    sample = runner.sample_tokens

    def sample_tokens(*args: object, **named: object) -> object:
        # vLLM samples for a half-read prompt too and then rewinds its seeded generator. On a CPU that ends the engine.
        generators = runner.input_batch.generators
        is_half_read = runner.discard_request_mask.np
        set_aside = {}
        for index in list(generators):
            if is_half_read[index]:
                set_aside[index] = generators.pop(index)
        try:
            return sample(*args, **named)
        finally:
            generators.update(set_aside)

    def _zero_block_ids(blocks: list[int]) -> None:  # vLLM's own leaves out layers with a sliding window
        for cache in runner.kv_caches:
            for block in blocks:
                cache[block].zero_()

    runner.sample_tokens = sample_tokens
    runner._zero_block_ids = _zero_block_ids
