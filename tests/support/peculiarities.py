"""What is peculiar to each family, as the ways in which an engine could ignore it.

A test that compares an engine with the reference must fail against a reference that ignores one of these.
"""

import torch

from support import tiny
from support.reference import Reference

WIDE = {"sliding_window": 500}
FEWER_EXPERTS = {"num_experts_per_tok": 1}
WHOLE_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}}
GRANITE = [
    {"embedding_multiplier": 1.0},
    {"residual_multiplier": 1.0},
    {"attention_multiplier": 1.0},
    {"logits_scaling": 1.0},
]


def zeroed(part_of_name):
    """Returns a change that zeroes every weight whose name contains this."""

    def zero(model):
        for name, weight in model.named_parameters():
            if part_of_name in name:
                weight.data.zero_()

    return zero


def removed(*names):
    """Returns a change that replaces every module of these names with the identity."""

    def remove(model):
        for parent in list(model.modules()):
            for name, _ in list(parent.named_children()):
                if name in names:
                    setattr(parent, name, torch.nn.Identity())

    return remove


def unscaled_embedding(model):
    model.model.embed_tokens.embed_scale.fill_(1)


def no_sinks(model):
    for block in model.model.layers:
        block.self_attn.sinks.data.fill_(-1e4)


def heads_as_wide_as_the_stream(model):
    """Scales attention as if the heads' size were the stream's width over their number."""
    for block in model.model.layers:
        block.self_attn.scaling = (tiny.HIDDEN / model.config.num_attention_heads) ** -0.5


def reference_that_ignores(folder, ignored, dtype=torch.float32):
    """Returns the reference with one entry of `IGNORED` applied to it."""
    if isinstance(ignored, dict):
        return Reference(folder, dtype, **ignored)
    reference = Reference(folder, dtype)
    ignored(reference.model)
    return reference


# For each tiny model, the ways to ignore what is peculiar to it. Each is a dict of settings that replace those of its
# config, or a function that changes the loaded model.
IGNORED = {
    "llama": [WHOLE_ROPE],
    "llama-wide-heads": [heads_as_wide_as_the_stream],
    "gemma2-narrow-heads": [heads_as_wide_as_the_stream],
    "llama-linear-rope": [WHOLE_ROPE],
    # As if rotary tables for more positions had changed its frequencies.
    "llama-dynamic-rope": [{"max_position_embeddings": 8}],
    "mistral": [WIDE],
    "ministral": [WIDE, {"layer_types": ["sliding_attention"] * 4}],
    "qwen2": [WIDE, zeroed("proj.bias")],
    "qwen3": [removed("q_norm", "k_norm")],
    "gemma": [unscaled_embedding],
    "gemma2": [WIDE, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}],
    "gemma3": [WIDE, {"final_logit_softcapping": None}, {"query_pre_attn_scalar": 16}],
    "gemma3-vision": [removed("q_norm", "k_norm")],
    "gpt2": [zeroed("wpe"), {"scale_attn_by_inverse_layer_idx": False}],
    "gpt_bigcode": [zeroed("wpe")],
    "gpt_neox": [WHOLE_ROPE, {"use_parallel_residual": False}],
    "gptj": [{"rotary_dim": 16}, zeroed("lm_head.bias")],
    "opt": [zeroed("embed_positions")],
    "opt-350m": [zeroed("embed_positions"), {"do_layer_norm_before": True}],
    "phi": [WHOLE_ROPE, zeroed("lm_head.bias")],
    "phi3": [WIDE, WHOLE_ROPE],
    "smollm3": [{"no_rope_layers": [1] * 4}],
    "olmo": [{"clip_qkv": None}],
    "olmo2": [removed("q_norm", "k_norm")],
    "olmo3": [WIDE],
    "olmoe": [FEWER_EXPERTS],
    "granite": GRANITE,
    "granitemoe": [*GRANITE, FEWER_EXPERTS],
    "cohere": [{"logit_scale": 1.0}, removed("q_norm", "k_norm")],
    "cohere2": [{"logit_scale": 1.0}, WIDE],
    "stablelm": [WHOLE_ROPE, removed("q_layernorm", "k_layernorm")],
    "starcoder2": [WIDE],
    "mixtral": [WIDE, FEWER_EXPERTS],
    "qwen2_moe": [WIDE, FEWER_EXPERTS],
    "qwen3_moe": [FEWER_EXPERTS],
    "gpt_oss": [WIDE, FEWER_EXPERTS, no_sinks],
    "glm4": [WHOLE_ROPE],
    "exaone4": [WIDE],
    "deepseek_v3": [
        {"rope_interleave": False},
        {"routed_scaling_factor": 1.0},
        removed("kv_a_layernorm"),
        heads_as_wide_as_the_stream,
    ],
}
