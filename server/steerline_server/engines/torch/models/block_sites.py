"""Where each kind of decoder block has its sites."""

from dataclasses import dataclass, replace

from steerline_data.sites import QKV, Component


@dataclass(frozen=True)
class BlockSites:
    """The module at each site, by its path in the block. A model has only the sites that pass the check in sites.py."""

    heads: str | None = None  # the module whose input they are
    attn_out: str | None = None  # the module whose output it is
    resid_mid: str | None = None  # the module whose input it is
    neurons: str | None = None  # the module whose input they are
    mlp_out: str | None = None  # the module whose output it is
    multiplier: str | None = None  # the config's name for a factor on both outputs, as they are added to the stream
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

    def module(self, component: Component) -> str:
        path = self.module_or_none(component)
        assert path is not None
        return path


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
_LLAMA4 = replace(LLAMA, neurons="feed_forward.down_proj", mlp_out="feed_forward")
_FALCON = replace(GPT_NEOX, heads="self_attention.dense", attn_out="self_attention.dense", mlp_out="mlp.dense_4h_to_h")
# Tried in turn on a model of no known family.
COMMON = (LLAMA, GEMMA2, OLMO2, _LLAMA4, _FALCON, GPT2, GPT_NEOX, OPT)
