"""The families that share work, each with its sites and what it does outside its blocks.

CONTRIBUTING.md shows how to add one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from steerline_data.errors import SteerlineError
from steerline_server.engines.torch.models import block_sites as sites

Embed = Callable[[Any, torch.Tensor, torch.Tensor], Any]  # from the decoder, and tokens and positions as [1, rows]


def _tokens(decoder: Any, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
    return decoder.get_input_embeddings()(tokens)


def _multiplied(decoder: Any, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
    return decoder.embed_tokens(tokens) * decoder.config.embedding_multiplier


def _gpt2_positions(decoder: Any, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
    return decoder.wte(tokens) + decoder.wpe(positions)


def _opt_positions(decoder: Any, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
    embedded = decoder.embed_tokens(tokens)
    widened = embedded if decoder.project_in is None else decoder.project_in(embedded)
    return widened + decoder.embed_positions(None, position_ids=positions)


def _soft_capped(config: Any, logits: torch.Tensor) -> torch.Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Windows, caps and sinks in attention need no entry: the model tells us those."""

    embed: Embed = _tokens
    rotary: Literal["one", "by layer type", "none"] = "one"
    after_blocks: tuple[str, ...] = ("norm",)  # the decoder's modules between its last block and the head, where set
    logits: Callable[[Any, torch.Tensor], torch.Tensor] = lambda config, logits: logits  # from the head's output
    block: sites.BlockSites = sites.LLAMA
    llama_parts: bool = False  # its norms, gated MLP and attention can be swapped for kernels.swap's


_GRANITE = Family(embed=_multiplied, logits=lambda config, logits: logits / config.logits_scaling, block=sites.GRANITE)
_COHERE = Family(logits=lambda config, logits: logits * config.logit_scale)
_GPT2 = Family(embed=_gpt2_positions, rotary="none", after_blocks=("ln_f",), block=sites.GPT2)

# By transformers' model type. tests/server/test_families.py compares each with the reference, and fails on any without.
FAMILIES = {
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "exaone4": Family(block=sites.OLMO2),
    "gemma": Family(),
    "gemma2": Family(logits=_soft_capped, block=sites.GEMMA2),
    "gemma3": Family(
        rotary="by layer type", llama_parts=True, block=sites.GEMMA2
    ),  # with a vision tower, it applies no cap
    "gemma3_text": Family(rotary="by layer type", logits=_soft_capped, llama_parts=True, block=sites.GEMMA2),
    "glm4": Family(block=sites.GLM4),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gpt_neox": Family(after_blocks=("final_layer_norm",), block=sites.GPT_NEOX),
    "gpt_oss": Family(),
    "gptj": Family(after_blocks=("ln_f",), block=sites.GPTJ),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, block=sites.GRANITE_MOE),
    "llama": Family(llama_parts=True),
    "ministral": Family(llama_parts=True),
    "mistral": Family(llama_parts=True),
    "mixtral": Family(),
    "olmo": Family(),
    "olmo2": Family(block=sites.OLMO2),
    "olmo3": Family(rotary="by layer type", block=sites.OLMO2),
    "olmoe": Family(),
    "opt": Family(
        embed=_opt_positions, rotary="none", after_blocks=("final_layer_norm", "project_out"), block=sites.OPT
    ),
    "phi": Family(after_blocks=("final_layernorm",), block=sites.PHI),
    "phi3": Family(),
    "qwen2": Family(llama_parts=True),
    "qwen2_moe": Family(),
    "qwen3": Family(llama_parts=True),
    "qwen3_moe": Family(),
    "smollm3": Family(llama_parts=True),
    "stablelm": Family(),
    "starcoder2": Family(block=sites.STARCODER2),
}
# "longrope" changes with the longest prompt in the batch. So does "dynamic", but only past the length that we admit.
_FIXED_ROPES = {"default", "linear", "llama3", "yarn", "dynamic"}


class CannotShare(Exception):
    """The model has to take the plain path. The message says why."""


def family_of(model: Any) -> Family:
    kind, config = model.config.model_type, model.config.get_text_config()
    if kind not in FAMILIES:
        raise CannotShare(f"the model type {kind!r} is not among the families that share work")
    if not type(model).__module__.startswith("transformers.models."):
        raise CannotShare("the model has code of its own")
    if config.is_heterogeneous:
        raise CannotShare("its layers have settings of their own")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [one for one in rope.values() if isinstance(one, dict)] or [rope]:
        if (rope_type := parameters.get("rope_type", "default")) not in _FIXED_ROPES:
            raise CannotShare(f"its rotary embedding, {rope_type!r}, may change with a prompt's length")
    return FAMILIES[kind]


def site_candidates(model: Any) -> tuple[sites.BlockSites, ...]:
    family = FAMILIES.get(model.config.model_type)
    return (family.block,) if family else sites.COMMON


def decoder_blocks(model: Any) -> torch.nn.ModuleList:
    """The text layers, and not those of a vision tower beside them."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise SteerlineError(f"cannot find the {count} decoder blocks of {type(model).__name__}")


def kv_shape(config: Any) -> tuple[int, int]:
    """The heads of a layer's keys, and their width. (0, 0) for a model without attention."""
    heads = getattr(config, "num_attention_heads", None) or 0
    if not isinstance(heads, int) or not heads:
        return 0, 0
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


def rope_switch(config: Any) -> int:
    """The length past which LongRoPE changes its frequencies for a whole batch; 0 for other models."""
    rope = getattr(config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else 0
