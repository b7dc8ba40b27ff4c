"""What we rely on in vLLM's second model runner, which is the default on GPUs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from steerline_server.engines.vllm.plugin.step_table import StepBatch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def on_batch(runner: "GPUModelRunner", callback: Callable[[StepBatch], None]) -> None:
    """Calls back in each real step, when the rows are in their final order and before the model runs."""
    prepare = runner.prepare_inputs

    def prepare_inputs(*args: object, **named: object) -> "InputBatch":
        batch = prepare(*args, **named)
        counts = np.diff(batch.query_start_loc_np[: batch.num_reqs + 1])  # the rest is padding
        callback(StepBatch(batch.req_ids, counts.astype(np.int64), batch.num_computed_tokens_np.astype(np.int64)))
        return batch

    runner.prepare_inputs = prepare_inputs


def dummy_pass(runner: "GPUModelRunner", tokens: int) -> torch.Tensor | None:
    """Given its runner, this is the trial's `DummyPass`."""
    states: torch.Tensor | None
    states, _ = runner._dummy_run(tokens, skip_attn=True, is_profile=True, skip_eplb=True)
    return states
