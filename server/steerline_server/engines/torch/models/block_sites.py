"""Where each kind of decoder block has its sites."""

from dataclasses import dataclass, replace

import torch

from steerline_data.sites import QKV, Component

# In a hybrid's other blocks, one of these stands in the place of attention. What it adds is their `attn_out`.
_OTHER_MIXERS = ("linear_attn", "conv", "short_conv", "mamba")


@dataclass(frozen=True)
class BlockSites:
    """The module at each site, by its path in the block. A model has only the sites that pass the check in sites.py."""

    heads: str | None = None  # the module whose input they are
    attn_out: str | None = None  # the module whose output it is
    resid_mid: str | None = None  # the module whose input it is
    neurons: str | None = None  # the module whose input they are
    mlp_out: str | None = None  # the module whose output it is
    multiplier: str | None = None  # the config's name for a factor on both outputs, as they are added to the stream
    # What a block does to the stream after its MLP has added to it, which only the check of the sums needs.
    late_addend: str | None = None  # a module whose output it adds too, if it has that module
    late_factor: str | None = None  # its buffer by which it then multiplies the stream
    # How attention and the MLP read the stream, which only a circuit's edges need. None is for no norm.
    attention_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_in: str = "mlp"  # the module whose input is the MLP's

    @property
    def norms_outputs(self) -> bool:
        """Says whether what attention and the MLP return passes a norm before it is added to the stream."""
        return any("norm" in path for path in (self.attn_out, self.mlp_out) if path)

    @property
    def module_outputs(self) -> bool:
        """Says whether attention and the MLP add to the stream just what they return, with no norm or factor."""
        return not self.multiplier and not self.norms_outputs

    def module_or_none(self, component: Component) -> str | None:
        """Returns the path of the site's module, which is "" for the block itself, or None if there is no such site."""
        if component in ("resid_pre", "resid_post"):
            return ""
        if component in QKV:  # which need not have a module each. `qkv_trial.py` finds them.
            return None
        path: str | None = getattr(self, component)
        return path

    def module_in(self, block: torch.nn.Module, component: Component) -> torch.nn.Module | None:
        """Returns the site's module in this block, or None if the block lacks it. A hybrid's blocks differ."""
        if component == "neurons" and submodule(block, "experts") is not None:
            return None  # they would be only a part of what makes `mlp_out`
        module = submodule(block, self.module_or_none(component))
        if module is None and component == "attn_out" and self.attn_out:
            mixers = (submodule(block, name) for name in _OTHER_MIXERS)
            return next((mixer for mixer in mixers if mixer is not None), None)
        return module

    def module(self, component: Component) -> str:
        path = self.module_or_none(component)
        assert path is not None
        return path


def submodule(block: torch.nn.Module, path: str | None) -> torch.nn.Module | None:
    """Returns the block's module at the path, or None if there is none."""
    try:
        return None if path is None else block.get_submodule(path)
    except AttributeError:
        return None


LLAMA = BlockSites(
    heads="self_attn.o_proj",
    attn_out="self_attn",
    resid_mid="post_attention_layernorm",
    neurons="mlp.down_proj",
    mlp_out="mlp",
)
_NORMED_OUTPUTS = replace(LLAMA, attn_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm")
OLMO2 = replace(_NORMED_OUTPUTS, resid_mid="mlp", attention_norm=None, mlp_norm=None)
GEMMA2 = replace(_NORMED_OUTPUTS, resid_mid="pre_feedforward_layernorm", mlp_norm="pre_feedforward_layernorm")
GLM4 = replace(LLAMA, attn_out="post_self_attn_layernorm", mlp_out="post_mlp_layernorm")
GRANITE = replace(LLAMA, multiplier="residual_multiplier")
GRANITE_MOE = replace(GRANITE, mlp_out="block_sparse_moe", mlp_in="block_sparse_moe")
COHERE = replace(LLAMA, mlp_norm="input_layernorm")
STARCODER2 = replace(LLAMA, neurons="mlp.c_proj")
GPT2 = BlockSites(
    heads="attn.c_proj",
    attn_out="attn",
    resid_mid="ln_2",
    neurons="mlp.c_proj",
    mlp_out="mlp",
    attention_norm="ln_1",
    mlp_norm="ln_2",
)
GPT_NEOX = BlockSites(
    heads="attention.dense",
    attn_out="attention",
    resid_mid="post_attention_layernorm",
    neurons="mlp.dense_4h_to_h",
    mlp_out="mlp",
)
GPTJ = BlockSites(
    heads="attn.out_proj",
    attn_out="attn",
    resid_mid=None,
    neurons="mlp.fc_out",
    mlp_out="mlp",
    attention_norm="ln_1",
    mlp_norm="ln_1",
)
OPT = BlockSites(
    heads="self_attn.out_proj",
    attn_out="self_attn",
    resid_mid="final_layer_norm",
    neurons="fc2",
    mlp_out="fc2",
    attention_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
    mlp_in="fc1",
)
PHI = BlockSites(
    heads="self_attn.dense",
    attn_out="self_attn",
    resid_mid=None,
    neurons="mlp.fc2",
    mlp_out="mlp",
    mlp_norm="input_layernorm",
)
LLAMA4 = replace(LLAMA, neurons="feed_forward.down_proj", mlp_out="feed_forward", mlp_in="feed_forward")
_GEMMA4 = replace(GEMMA2, late_addend="post_per_layer_input_norm", late_factor="layer_scalar")
_JAMBA = replace(LLAMA4, resid_mid="pre_ff_layernorm", mlp_norm="pre_ff_layernorm")
_LFM2 = replace(
    LLAMA4,
    heads="self_attn.out_proj",
    resid_mid="ffn_norm",
    neurons="feed_forward.w2",
    attention_norm="operator_norm",
    mlp_norm="ffn_norm",
)
_FALCON = replace(GPT_NEOX, heads="self_attention.dense", attn_out="self_attention.dense", mlp_out="mlp.dense_4h_to_h")
# By the text model's type, for those on the plain path that have their sites in no common place.
ON_PLAIN_PATH = {
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "jamba": _JAMBA,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
}
# Tried in turn on any other model of no known family.
COMMON = (LLAMA, GEMMA2, OLMO2, LLAMA4, _FALCON, GPT2, GPT_NEOX, OPT)
