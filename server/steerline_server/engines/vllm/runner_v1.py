"""What we rely on in vLLM's first model runner, which is the default on CPUs until it goes away."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.distributed import get_pp_group

from steerline_server.engines.vllm.steering import Batch


def on_batch(runner: Any, callback: Callable[[Batch], None]) -> None:
    """Calls back in each real step, when the rows are in their final order and before the model runs."""
    prepare = runner._prepare_inputs

    def _prepare_inputs(scheduler_output: Any, counts: Any, *args: Any, **named: Any) -> Any:
        batch = runner.input_batch
        starts = batch.num_computed_tokens_cpu[: batch.num_reqs]
        callback(Batch(batch.req_ids, counts.astype(np.int64), starts.astype(np.int64)))
        return prepare(scheduler_output, counts, *args, **named)

    def _zero_block_ids(blocks: list[int]) -> None:
        for cache in runner.kv_caches:
            for block in blocks:
                cache[block].zero_()

    runner._prepare_inputs = _prepare_inputs
    if runner.device.type == "cpu":
        runner._zero_block_ids = _zero_block_ids  # vLLM's own leaves out layers with a sliding window
    if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
        # vLLM leaves this to a warm-up that it skips in eager mode on a CPU.
        runner.intermediate_tensors = runner.get_model().make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )
