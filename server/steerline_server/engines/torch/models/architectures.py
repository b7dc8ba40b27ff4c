"""The families that share work, each with its sites and what it does outside its blocks.

CONTRIBUTING.md shows how to add one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from steerline_data.errors import SteerlineError
from steerline_server.engines.torch.models import block_sites as sites

# From the model without its head, and tokens and their positions as [1, rows], to [1, rows, hidden].
Embed = Callable[[PreTrainedModel, torch.Tensor, torch.Tensor], torch.Tensor]
# From the text model's configuration and the head's output, to the logits.
FinishLogits = Callable[[PreTrainedConfig, torch.Tensor], torch.Tensor]


def _tokens(backbone: PreTrainedModel, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    embedded: torch.Tensor = backbone.get_input_embeddings()(tokens)
    return embedded


def _multiplied(backbone: PreTrainedModel, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    embedded: torch.Tensor = backbone.get_submodule("embed_tokens")(tokens)
    multiplier: float = backbone.config.embedding_multiplier
    return embedded * multiplier


def _gpt2_positions(backbone: PreTrainedModel, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    of_tokens: torch.Tensor = backbone.get_submodule("wte")(tokens)
    of_positions: torch.Tensor = backbone.get_submodule("wpe")(positions)
    return of_tokens + of_positions


def _opt_positions(backbone: PreTrainedModel, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    of_tokens = backbone.get_submodule("embed_tokens")(tokens)
    if backbone.project_in is not None:  # OPT-350m's embedding is narrower than its stream
        of_tokens = backbone.get_submodule("project_in")(of_tokens)
    of_positions = backbone.get_submodule("embed_positions")(None, position_ids=positions)
    embedded: torch.Tensor = of_tokens + of_positions
    return embedded


def _soft_capped(config: PreTrainedConfig, logits: torch.Tensor) -> torch.Tensor:
    cap: float | None = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Windows, caps and sinks in attention need no entry: the model tells us those."""

    embed: Embed = _tokens
    rotary: Literal["one", "by layer type", "none"] = "one"  # how many rotary embeddings the model has
    after_blocks: tuple[str, ...] = ("norm",)  # the modules between the last block and the head; any may be None
    logits: FinishLogits = lambda config, logits: logits
    block: sites.BlockSites = sites.LLAMA
    key_width: str = "head_dim"  # the config's name for the width of a head's key
    llama_parts: bool = False  # its norms, gated MLP and attention can be swapped for kernels.swap's


_GRANITE = Family(embed=_multiplied, logits=lambda config, logits: logits / config.logits_scaling, block=sites.GRANITE)
_COHERE = Family(logits=lambda config, logits: logits * config.logit_scale, block=sites.COHERE)
_GPT2 = Family(embed=_gpt2_positions, rotary="none", after_blocks=("ln_f",), block=sites.GPT2)

# By transformers' model type. tests/server/test_families.py compares each with the reference, and fails on any without.
FAMILIES = {
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "deepseek_v3": Family(key_width="qk_head_dim"),
    "exaone4": Family(block=sites.OLMO2),
    "gemma": Family(),
    "gemma2": Family(logits=_soft_capped, block=sites.GEMMA2),
    # With a vision tower, Gemma-3 does not cap its logits.
    "gemma3": Family(rotary="by layer type", llama_parts=True, block=sites.GEMMA2),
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


class KVShape(NamedTuple):
    """The shape of one token's key in one layer, and of its value."""

    heads: int
    head_dim: int


def family_of(model: PreTrainedModel) -> Family:
    """Returns the model's family, or raises CannotShare."""
    model_type = model.config.model_type
    config = model.config.get_text_config()
    if model_type not in FAMILIES:
        raise CannotShare(f"the model type {model_type!r} is not among the families of the shared path")
    if not type(model).__module__.startswith("transformers.models."):
        raise CannotShare("the model has code of its own")
    if config.is_heterogeneous:
        raise CannotShare("its layers have settings of their own")
    for rope_type in _rope_types(config):
        if rope_type not in _FIXED_ROPES:
            raise CannotShare(f"its rotary embedding, {rope_type!r}, may change with a prompt's length")
    return FAMILIES[model_type]


def _rope_types(config: PreTrainedConfig) -> list[str]:
    """Returns the type of each of the model's rotary embeddings. It has one, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [parameters for parameters in rope.values() if isinstance(parameters, dict)]
    embeddings = by_layer_type or [rope]
    return [parameters.get("rope_type", "default") for parameters in embeddings]


def site_candidates(model: PreTrainedModel) -> tuple[sites.BlockSites, ...]:
    """Returns where the model's blocks may have their sites: where its family has them, or else in the usual places."""
    if family := FAMILIES.get(model.config.model_type):
        return (family.block,)
    if block := sites.ON_PLAIN_PATH.get(model.config.get_text_config().model_type):
        return (block,)
    return sites.COMMON


def decoder_blocks(model: PreTrainedModel) -> torch.nn.ModuleList:
    """Returns the text model's blocks, and not those of a vision tower beside it."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise SteerlineError(f"cannot find the {count} decoder blocks of {type(model).__name__}")


def attention_heads(config: PreTrainedConfig) -> int:
    """Returns the number of query heads, or 0 for a model that has no attention or no single such number."""
    heads = getattr(config, "num_attention_heads", None)
    return heads if isinstance(heads, int) else 0


def kv_shape(config: PreTrainedConfig) -> KVShape:
    """Returns (0, 0) for a model without attention."""
    query_heads = attention_heads(config)
    if not query_heads:
        return KVShape(0, 0)
    key_width = FAMILIES.get(config.model_type, Family()).key_width
    return KVShape(
        heads=getattr(config, "num_key_value_heads", None) or query_heads,
        head_dim=getattr(config, key_width, None) or config.hidden_size // query_heads,
    )


def rope_switch(config: PreTrainedConfig) -> int:
    """Returns the length past which LongRoPE changes its frequencies for a whole batch, or 0 for other models."""
    rope = getattr(config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else 0
