"""Where each kind of decoder block has its sites."""

from dataclasses import dataclass, replace

from steerline_data.sites import Component


@dataclass(frozen=True)
class BlockSites:
    """Modules, by their path in the block. A model has only the sites that pass the check in site_hooks.py."""

    heads: str | None = None  # takes them as its input
    attn_out: str | None = None  # gives it
    resid_mid: str | None = None  # takes it
    neurons: str | None = None  # takes them
    mlp_out: str | None = None  # gives it
    multiplier: str | None = None  # the config's name for what both outputs are multiplied by

    @property
    def module_outputs(self) -> bool:
        """Whether attention and the MLP add to the stream just what they return."""
        return not self.multiplier and "norm" not in f"{self.attn_out} {self.mlp_out}"

    def module_or_none(self, component: Component) -> str | None:
        return "" if component in ("resid_pre", "resid_post") else getattr(self, component)

    def module(self, component: Component) -> str:
        name = self.module_or_none(component)
        assert name is not None
        return name


LLAMA = BlockSites("self_attn.o_proj", "self_attn", "post_attention_layernorm", "mlp.down_proj", "mlp")
OLMO2 = replace(LLAMA, attn_out="post_attention_layernorm", resid_mid="mlp", mlp_out="post_feedforward_layernorm")
GEMMA2 = replace(OLMO2, resid_mid="pre_feedforward_layernorm")
GLM4 = replace(LLAMA, attn_out="post_self_attn_layernorm", mlp_out="post_mlp_layernorm")
GRANITE = replace(LLAMA, multiplier="residual_multiplier")
GRANITE_MOE = replace(GRANITE, mlp_out="block_sparse_moe")
STARCODER2 = replace(LLAMA, neurons="mlp.c_proj")
GPT2 = BlockSites("attn.c_proj", "attn", "ln_2", "mlp.c_proj", "mlp")
GPT_NEOX = BlockSites("attention.dense", "attention", "post_attention_layernorm", "mlp.dense_4h_to_h", "mlp")
GPTJ = BlockSites("attn.out_proj", "attn", None, "mlp.fc_out", "mlp")
OPT = BlockSites("self_attn.out_proj", "self_attn", "final_layer_norm", "fc2", "fc2")
PHI = BlockSites("self_attn.dense", "self_attn", None, "mlp.fc2", "mlp")
_LLAMA4 = replace(LLAMA, neurons="feed_forward.down_proj", mlp_out="feed_forward")
_FALCON = replace(GPT_NEOX, heads="self_attention.dense", attn_out="self_attention.dense", mlp_out="mlp.dense_4h_to_h")
# Tried in turn on a model of no known family.
COMMON = (LLAMA, GEMMA2, OLMO2, _LLAMA4, _FALCON, GPT2, GPT_NEOX, OPT)
