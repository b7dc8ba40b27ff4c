"""Picks the path that runs a model, and gives it its budget for keys and values."""

import gc
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import (
    CacheInfo,
    Following,
    ModelInfo,
    OutOfMemory,
    Pause,
    SteppedEngine,
    nothing_follows,
)
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.checkpoint.errors import cannot_load
from steerline_server.engines.costs import SharedCosts, UnsharedCosts
from steerline_server.engines.generation import Generation, Stream
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import BatchOutput
from steerline_server.engines.torch.allocator import reuse_freed_memory
from steerline_server.engines.torch.answer_check import wrong_answer
from steerline_server.engines.torch.memory import batch_budget, is_out_of_memory, kv_budgets, memory_errors
from steerline_server.engines.torch.models.architectures import (
    CannotShare,
    Family,
    family_of,
    rope_switch,
    site_candidates,
)
from steerline_server.engines.torch.models.float32_stream import keep_stream_in_float32
from steerline_server.engines.torch.models.loading import load_model, memory_errors_while_loading
from steerline_server.engines.torch.models.own_pass import FAILURES, own_pass
from steerline_server.engines.torch.models.sites import ModelSites, find_sites
from steerline_server.engines.torch.plain.path import PlainPath, token_bytes
from steerline_server.engines.torch.shared.block_check import checked_decoder
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.kv_pool import slot_bytes
from steerline_server.engines.torch.shared.path import SharedPath
from steerline_server.limits import OverLimit

_RECOVERY_BATCHES = 8  # that fit, after one that did not, until freed memory is reused again
_SCORE_BYTES = 2 << 30  # for one prompt's attention scores, in a model that holds them all at once


class TorchEngine(SteppedEngine):
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str | None = None,
        device: str | None = None,
        kv_cache_bytes: int | None = None,
        prefix_cache_bytes: int | None = None,
    ) -> None:
        model, sites, decoder, reason = _load(checkpoint, dtype, device)
        config = model.config.get_text_config()
        self.info = replace(
            _describe(checkpoint, model, sites),
            path="shared" if decoder else "plain",
            path_reason=reason,
            kernels=decoder.kernels if decoder else (),
        )
        self.default_prompt_tokens = _affordable_tokens(config.per_layer_config[0], checkpoint.max_tokens)
        self.costs = SharedCosts(decoder.layers) if decoder else UnsharedCosts()
        self._token_bytes = slot_bytes(decoder) if decoder else token_bytes(model)
        pool, prefix = kv_budgets(model.device, self._token_bytes, checkpoint.max_tokens)
        pool = pool if kv_cache_bytes is None else kv_cache_bytes
        self.longest_generation = pool // self._token_bytes + 1
        self._path: SharedPath | PlainPath
        with memory_errors_while_loading(checkpoint.name, model.device, model.dtype):
            if decoder:
                prefix = prefix if prefix_cache_bytes is None else prefix_cache_bytes
                self._path = SharedPath(decoder, self.info, pool, prefix)
            else:
                self._path = _plain_path(model, self.info, sites, pool)
        self.batch_tokens = batch_budget(model, model.device)
        self._recovering = 0
        reuse_freed_memory()

    def run(self, items: Sequence[Item], pause: Pause, following: Following = nothing_follows) -> BatchOutput:
        try:
            with torch.inference_mode(), memory_errors():
                batch = self._path.run(items, pause, following)
        except OutOfMemory:
            self._recovering = _RECOVERY_BATCHES
            raise
        if self._recovering == 1:
            reuse_freed_memory()
        self._recovering = max(self._recovering - 1, 0)
        return batch

    def stream(self, generation: Generation) -> Stream:
        tokens, budget = generation.longest, self.cache_info().kv_cache_bytes
        if tokens * self._token_bytes > budget:
            raise OverLimit(
                f"the prompt and max_tokens need {tokens * self._token_bytes} bytes of keys and values, and the server "
                f"has {budget} in all; lower max_tokens, or serve with --kv-cache-bytes N"
            )
        return self._path.stream(generation)

    def cache_info(self) -> CacheInfo:
        return self._path.cache_info()


def _describe(checkpoint: Checkpoint, model: Any, sites: ModelSites) -> ModelInfo:
    config = model.config.get_text_config()
    dtype = str(model.dtype).removeprefix("torch.")
    if checkpoint.quantization:
        dtype += f"+{checkpoint.quantization.get('quant_method', 'bitsandbytes')}"
    return ModelInfo(
        model=checkpoint.name,
        revision=checkpoint.revision,
        architecture=config.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        vocabulary=min(model.get_input_embeddings().num_embeddings, model.get_output_embeddings().out_features),
        max_tokens=checkpoint.max_tokens,
        dtype=dtype,
        engine="torch",
        path="",  # which is known only after the check at the start
        device=str(model.device),
        site_widths=sites.widths,
        heads=sites.heads,
        module_outputs=sites.block.module_outputs,
        rope_switch=rope_switch(config),
    )


def _load(checkpoint: Checkpoint, dtype: str | None, device: str | None) -> tuple[Any, ModelSites, Decoder | None, str]:
    """The model and its sites; and either its decoder for the shared path, or the reason for the plain one."""
    model = _load_with_float32_stream(checkpoint, dtype, device)
    with memory_errors_while_loading(checkpoint.name, model.device, model.dtype), _readable(checkpoint.name):
        sites = find_sites(model, site_candidates(model))
    try:
        family = family_of(model)
    except CannotShare as error:
        return model, sites, None, str(error)
    try:
        with memory_errors_while_loading(checkpoint.name, model.device, model.dtype):
            return model, sites, _decoder(model, family, sites, _describe(checkpoint, model, sites)), ""
    except CannotShare as error:
        reason = str(error)
    del model  # which has been taken apart
    gc.collect()
    return _load_with_float32_stream(checkpoint, dtype, device), sites, None, reason


def _load_with_float32_stream(checkpoint: Checkpoint, dtype: str | None, device: str | None) -> Any:
    """A model whose code cannot take a float32 stream keeps its own. Its noise is then larger, and is measured too."""
    model = load_model(checkpoint, dtype, device)
    if model.dtype == torch.float32:
        return model
    with memory_errors_while_loading(checkpoint.name, model.device, model.dtype), _readable(checkpoint.name):
        keep_stream_in_float32(model)
        try:
            own_pass(model)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            print(f"The residual stream stays in {model.dtype}, as the model's code needs: {error}", file=sys.stderr)
        else:
            return model
    del model
    gc.collect()
    return load_model(checkpoint, dtype, device)


def _decoder(model: Any, family: Family, sites: ModelSites, info: ModelInfo) -> Decoder:
    """Uses the model up, even if it raises CannotShare."""
    decoder, own = checked_decoder(model, family, sites)
    trial = SharedPath(decoder, info, kv_cache_bytes=slot_bytes(decoder), prefix_cache_bytes=0)
    if fault := wrong_answer(trial, own, info):
        raise CannotShare(fault)
    return decoder


def _plain_path(model: Any, info: ModelInfo, sites: ModelSites, kv_cache_bytes: int) -> PlainPath:
    with _readable(info.model), torch.inference_mode():
        own = own_pass(model)
        if not own.logits.isfinite().all():
            advice = "; use --dtype bfloat16 or float32" if model.dtype == torch.float16 else ""
            raise SteerlineError(f"its own logits are not finite in {info.dtype}{advice}")
        path = PlainPath(model, info, sites, kv_cache_bytes)
        if fault := wrong_answer(path, own, info):
            raise SteerlineError(fault)
    return path


@contextmanager
def _readable(name: str) -> Iterator[None]:
    """Refuses a model that could answer no call."""
    try:
        yield
    except (SteerlineError, *FAILURES) as error:
        if is_out_of_memory(error):
            raise
        raise cannot_load(name, f"Steerline cannot read or steer it: {error}") from None


def _affordable_tokens(config: Any, max_tokens: int) -> int:
    """An ALiBi model such as Bloom states no length, and its attention takes memory by the square of one."""
    heads = getattr(config, "num_attention_heads", None)
    if getattr(config, "max_position_embeddings", None) or not isinstance(heads, int):
        return max_tokens
    return min(max_tokens, 8192, max(2048, math.isqrt(_SCORE_BYTES // (16 * heads))))  # four copies in float32
