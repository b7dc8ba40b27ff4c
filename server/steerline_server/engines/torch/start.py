"""Starting the torch engine: loading a model, and finding by the checks at the start which path it can take."""

import gc
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.checkpoint.errors import cannot_load
from steerline_server.engines.torch.answer_check import wrong_answer
from steerline_server.engines.torch.kernels.half_weights import pack_half_weights
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import (
    CannotShare,
    Family,
    attention_heads,
    family_of,
    rope_switch,
    site_candidates,
)
from steerline_server.engines.torch.models.float32_stream import keep_stream_in_float32
from steerline_server.engines.torch.models.half_loading import weights_dtype
from steerline_server.engines.torch.models.loading import load_model, memory_errors_while_loading
from steerline_server.engines.torch.models.own_pass import FAILURES, own_pass
from steerline_server.engines.torch.models.site_trial import find_sites
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.attention_reads import layers_with_attention
from steerline_server.engines.torch.plain.path import PlainPath
from steerline_server.engines.torch.shared.block_check import checked_decoder
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.kv_pool import slot_bytes
from steerline_server.engines.torch.shared.path import SharedPath

# For a model that holds all of a prompt's attention scores at once: the memory for them, what one score takes (four
# copies in float32), and the bounds on the length that follows.
_SCORE_MEMORY = 2 << 30
_SCORE_BYTES = 16
_FEWEST_TOKENS = 2048
_MOST_TOKENS = 8192


class LoadedModel(NamedTuple):
    model: PreTrainedModel
    sites: ModelSites
    decoder: Decoder | None  # for the shared path, if the model can take it
    reason_for_plain_path: str  # or ""


def load(checkpoint: Checkpoint, dtype: str | None, device: str | None) -> LoadedModel:
    model = _load_with_float32_stream(checkpoint, dtype, device)
    with (
        memory_errors_while_loading(checkpoint.name, model.device, weights_dtype(model)),
        _refusing_failures(checkpoint.name),
    ):
        sites = find_sites(model, site_candidates(model))
    try:
        family = family_of(model)
    except CannotShare as error:
        return _for_plain_path(checkpoint, model, sites, reason=str(error))
    try:
        with memory_errors_while_loading(checkpoint.name, model.device, weights_dtype(model)):
            decoder = _decoder(model, family, sites, describe(checkpoint, model, sites))
        sites = sites._replace(attention_layers=tuple(range(decoder.layers)))
        return LoadedModel(model, sites, decoder, reason_for_plain_path="")
    except CannotShare as error:
        reason = str(error)
    del model  # which has been taken apart, and must be loaded again
    gc.collect()
    model = _load_with_float32_stream(checkpoint, dtype, device)
    return _for_plain_path(checkpoint, model, sites, reason)


def _for_plain_path(checkpoint: Checkpoint, model: PreTrainedModel, sites: ModelSites, reason: str) -> LoadedModel:
    with memory_errors_while_loading(checkpoint.name, model.device, weights_dtype(model)):
        sites = sites._replace(attention_layers=layers_with_attention(model, sites.heads))
    return LoadedModel(model, sites, decoder=None, reason_for_plain_path=reason)


def describe(checkpoint: Checkpoint, model: PreTrainedModel, sites: ModelSites) -> ModelInfo:
    config = model.config.get_text_config()
    embedding = cast("torch.nn.Embedding", model.get_input_embeddings())
    dtype = str(model.dtype).removeprefix("torch.")
    if checkpoint.quantization:
        dtype += f"+{checkpoint.quantization.get('quant_method', 'bitsandbytes')}"
    info = ModelInfo(
        model=checkpoint.name,
        revision=checkpoint.revision,
        architecture=config.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        vocabulary=min(embedding.num_embeddings, model.get_output_embeddings().out_features),
        max_tokens=checkpoint.max_tokens,
        dtype=dtype,
        weights_dtype=str(weights_dtype(model)).removeprefix("torch."),
        engine="torch",
        path="",  # which is known only after the check at the start
        device=str(model.device),
        site_widths=sites.widths,
        layer_widths=sites.layer_widths,
        heads=sites.heads,
        kv_heads=sites.kv_heads,
        attention_layers=sites.attention_layers,
        module_outputs=sites.block.module_outputs,
        rope_switch=rope_switch(config),
    )
    if not sites.attention_layers:
        return replace(info, refusals={"attention": f"{info.model} has no attention whose weights can be read"})
    return replace(info, readouts=(*info.readouts, "attention"))


def checked_plain_path(model: PreTrainedModel, info: ModelInfo, sites: ModelSites, kv_cache_bytes: int) -> PlainPath:
    with _refusing_failures(info.model), torch.inference_mode():
        models_own_pass = own_pass(model)
        if not models_own_pass.logits.isfinite().all():
            advice = "; use --dtype bfloat16 or float32" if model.dtype == torch.float16 else ""
            raise SteerlineError(f"its own logits are not finite in {info.dtype}{advice}")
        pack_half_weights(model)
        path = PlainPath(model, info, sites, kv_cache_bytes, models_own_pass.rounds_coarsely)
        if fault := wrong_answer(path, models_own_pass, info):
            raise SteerlineError(fault)
    return path


def affordable_tokens(config: PreTrainedConfig, max_tokens: int) -> int:
    """Returns the default limit on a prompt, from one layer's config.

    An ALiBi model such as Bloom states no length, and its attention takes memory by the square of one.
    """
    heads = attention_heads(config)
    if getattr(config, "max_position_embeddings", None) or not heads:
        return max_tokens
    fitting_tokens = math.isqrt(_SCORE_MEMORY // (_SCORE_BYTES * heads))
    return min(max_tokens, _MOST_TOKENS, max(_FEWEST_TOKENS, fitting_tokens))


def _load_with_float32_stream(checkpoint: Checkpoint, dtype: str | None, device: str | None) -> PreTrainedModel:
    """Loads the model, with its residual stream in float32.

    A model whose code cannot take a float32 stream keeps its own. Its noise is then larger, and is measured too.
    """
    model = load_model(checkpoint, dtype, device)
    if model.dtype == torch.float32:
        return model
    with (
        memory_errors_while_loading(checkpoint.name, model.device, weights_dtype(model)),
        _refusing_failures(checkpoint.name),
    ):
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


def _decoder(model: PreTrainedModel, family: Family, sites: ModelSites, info: ModelInfo) -> Decoder:
    """Returns the shared path's decoder, once it has passed both checks.

    It takes the model apart, even if it then raises CannotShare.
    """
    decoder, models_own_pass = checked_decoder(model, family, sites)
    trial = SharedPath(decoder, info, kv_cache_bytes=slot_bytes(decoder), prefix_cache_bytes=0)
    if fault := wrong_answer(trial, models_own_pass, info):
        raise CannotShare(fault)
    return decoder


@contextmanager
def _refusing_failures(name: str) -> Iterator[None]:
    """Turns a failure inside the block into a refusal to load the model, which could answer no call."""
    try:
        yield
    except (SteerlineError, *FAILURES) as error:
        if is_out_of_memory(error):
            raise
        raise cannot_load(name, f"Steerline cannot read or steer it: {error}") from None
