"""Small random models of each architecture, with a tokenizer of their own."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

LAYERS = 4
HIDDEN = 64
VOCABULARY = 384
MAX_TOKENS = 1024
WINDOW = 8
SHARED = ["llama", "qwen2", "qwen3", "mistral", "gemma3", "gemma3-vision", "gemma2", "gpt2", "gpt_oss"]
PLAIN = ["falcon"]  # Falcon's layers return a tuple

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
_LEARNED_BUFFERS = ("layer_scalar", "e_score_correction_bias")  # Gemma 4's factor on a block, and DeepSeek's router's
_CORPUS = "the cat sat on the mat and the dog ran in the park. Is it so? Yes No High Low Answer: rating "
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_TOKENS,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_MODERN = _SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA = _MODERN | {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "query_pre_attn_scalar": 24,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}

_SLIDING = _MODERN | {"sliding_window": WINDOW}
_MIXED = _SLIDING | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GROUPED = {name: size for name, size in _MODERN.items() if name != "head_dim"}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = _GROUPED | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.5,
}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GEMMA4 = _MIXED | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 3.0}
# Keys are wider than values, and both are made from a narrow latent. Layer 0 has an MLP, and the others experts.
_DEEPSEEK = _SIZES | {
    "intermediate_size": 96,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 32,
    },
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16,
}


def _partial_rope(share):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": share}}


def _scaled_rope(kind):
    return {"rope_type": kind, "rope_theta": 1e4, "factor": 8.0}


_CONFIGS = {
    "llama": lambda: tf.LlamaConfig(
        **_MODERN, rope_parameters=_LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ),
    # Its heads together are twice as wide as the stream, as in Qwen3 and Gemma; the next one's half as wide.
    "llama-wide-heads": lambda: tf.LlamaConfig(**_MODERN | {"head_dim": 32}),
    "gemma2-narrow-heads": lambda: tf.Gemma2Config(**_GEMMA | {"head_dim": 8}),
    "llama-linear-rope": lambda: tf.LlamaConfig(**_MODERN, rope_parameters=_scaled_rope("linear")),
    # Its frequencies change past its length, which the tests' longest generations all but reach.
    "llama-dynamic-rope": lambda: tf.LlamaConfig(
        **_MODERN | {"max_position_embeddings": 42}, rope_parameters=_scaled_rope("dynamic")
    ),
    "qwen2": lambda: tf.Qwen2Config(**_SLIDING, use_sliding_window=True, max_window_layers=2),
    "qwen3": lambda: tf.Qwen3Config(**_MODERN),
    "mistral": lambda: tf.MistralConfig(**_SLIDING),
    "ministral": lambda: tf.MinistralConfig(**_MIXED),
    "gemma": lambda: tf.GemmaConfig(**_MODERN),
    "gemma2": lambda: tf.Gemma2Config(**_GEMMA, attn_logit_softcapping=1.0, final_logit_softcapping=3.0),
    "gemma3": lambda: tf.Gemma3TextConfig(**_GEMMA, final_logit_softcapping=3.0),
    "gemma3-vision": lambda: tf.Gemma3Config(
        text_config=_GEMMA, vision_config=_VISION | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    ),
    "gpt2": lambda: tf.GPT2Config(**_SIZES, scale_attn_by_inverse_layer_idx=True),
    "gpt_bigcode": lambda: tf.GPTBigCodeConfig(**_SIZES, multi_query=True),
    "gpt_neox": lambda: tf.GPTNeoXConfig(
        **_SIZES, intermediate_size=96, use_parallel_residual=True, **_partial_rope(0.25)
    ),
    "gptj": lambda: tf.GPTJConfig(**_SIZES, rotary_dim=8),
    "opt": lambda: tf.OPTConfig(**_SIZES, ffn_dim=96, word_embed_proj_dim=64),
    "opt-350m": lambda: tf.OPTConfig(**_SIZES, ffn_dim=96, word_embed_proj_dim=32, do_layer_norm_before=False),
    "phi": lambda: tf.PhiConfig(**_GROUPED, qk_layernorm=True, **_partial_rope(0.5)),
    "phi3": lambda: tf.Phi3Config(**_GROUPED, sliding_window=WINDOW, **_partial_rope(0.75)),
    "smollm3": lambda: tf.SmolLM3Config(**_GROUPED, no_rope_layers=[1, 0, 1, 0]),
    "olmo": lambda: tf.OlmoConfig(**_GROUPED, clip_qkv=0.8),
    "olmo2": lambda: tf.Olmo2Config(**_GROUPED),
    "olmo3": lambda: tf.Olmo3Config(**_MIXED),
    "olmoe": lambda: tf.OlmoeConfig(**_GROUPED, num_experts=4, num_experts_per_tok=2),
    "granite": lambda: tf.GraniteConfig(**_GRANITE),
    "granitemoe": lambda: tf.GraniteMoeConfig(**_GRANITE, **_LOCAL_EXPERTS),
    "cohere": lambda: tf.CohereConfig(**_GROUPED, logit_scale=2.0, use_qk_norm=True),
    "cohere2": lambda: tf.Cohere2Config(**_MIXED, logit_scale=2.0),
    "stablelm": lambda: tf.StableLmConfig(
        **_GROUPED, use_parallel_residual=True, qk_layernorm=True, **_partial_rope(0.25)
    ),
    "starcoder2": lambda: tf.Starcoder2Config(**_GROUPED, sliding_window=WINDOW),
    "mixtral": lambda: tf.MixtralConfig(**_SLIDING, **_LOCAL_EXPERTS),
    "qwen2_moe": lambda: tf.Qwen2MoeConfig(
        **_MIXED, **_EXPERTS, use_sliding_window=True, shared_expert_intermediate_size=32
    ),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(**_MODERN, **_EXPERTS),
    "gpt_oss": lambda: tf.GptOssConfig(**_MIXED, **_LOCAL_EXPERTS),
    "glm4": lambda: tf.Glm4Config(**_MODERN, **_partial_rope(0.5)),
    "exaone4": lambda: tf.Exaone4Config(**_MIXED),
    "deepseek_v3": lambda: tf.DeepseekV3Config(**_DEEPSEEK, q_lora_rank=24),
    # These take the plain path.
    "falcon": lambda: tf.FalconConfig(**_SIZES),
    "falcon-grouped": lambda: tf.FalconConfig(**_SIZES, new_decoder_architecture=True, num_kv_heads=2),
    "falcon-alibi": lambda: tf.FalconConfig(**_SIZES, alibi=True, multi_query=False, parallel_attn=False),
    "bloom": lambda: tf.BloomConfig(vocab_size=VOCABULARY, hidden_size=HIDDEN, n_layer=LAYERS, n_head=16),
    "phi3-longrope": lambda: tf.Phi3Config(**_GROUPED, original_max_position_embeddings=16, rope_parameters=_LONGROPE),
    # Layers 1 and 3 have experts. Layer 3 attends past its chunk, with no rotary embedding and a temperature.
    "llama4": lambda: tf.Llama4TextConfig(
        **_MODERN,
        **_LOCAL_EXPERTS,
        intermediate_size_mlp=96,
        interleave_moe_layer_step=2,
        attention_chunk_size=WINDOW,
        floor_scale=4,
        attn_scale=1.0,
    ),
    # As E2B and E4B: inputs for each layer, and layers 2 and 3 use the keys and values of layers 0 and 1.
    "gemma4": lambda: tf.Gemma4TextConfig(
        **_GEMMA4, hidden_size_per_layer_input=8, num_kv_shared_layers=2, use_double_wide_mlp=True
    ),
    # As 26B-A4B: experts beside the MLP, and one projection for the keys and values of layers 1 and 3.
    "gemma4-moe": lambda: tf.Gemma4TextConfig(
        **_GEMMA4,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
    "lfm2": lambda: tf.Lfm2Config(**_GROUPED, layer_types=["conv", "full_attention"] * 2),
    "minimax": lambda: tf.MiniMaxConfig(**_MODERN, **_LOCAL_EXPERTS, block_size=8),
    "mamba": lambda: tf.MambaConfig(vocab_size=VOCABULARY, hidden_size=HIDDEN, num_hidden_layers=LAYERS, state_size=4),
    "jamba": lambda: tf.JambaConfig(
        **_GROUPED, num_experts=2, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False, mamba_d_state=4
    ),
    "qwen3_next": lambda: tf.Qwen3NextConfig(**_MODERN, **_EXPERTS, **_LINEAR, shared_expert_intermediate_size=32),
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(**_MODERN, **_LINEAR),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeTextConfig(
        **{name: size for name, size in _MODERN.items() if name != "intermediate_size"},
        **_LINEAR,
        **_EXPERTS,
        shared_expert_intermediate_size=32,
        layer_types=["linear_attention", "full_attention"] * 2,
    ),
    # Its blocks pass four streams on, so Steerline can do nothing with it.
    "gemma3n": lambda: tf.Gemma3nTextConfig(
        **_MIXED,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=8,
        num_kv_shared_layers=0,
        laurel_rank=4,
        activation_sparsity_pattern=[0.0] * LAYERS,
    ),
}


def config(architecture, **changes):
    made = _CONFIGS[architecture]()
    made.get_text_config().update(changes)
    return made


def save(architecture, folder, **changes):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(config(architecture, **changes))
    # As initialised, biases are zero, norms do nothing and attention is flat: a fault in any would go unseen.
    # A wider model gets less noise, or its attention would be so sharp as to magnify rounding from layer to layer.
    spread = 0.12 * min(1, HIDDEN / model.config.get_text_config().hidden_size) ** 0.5
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (spread if weight.ndim >= 2 else 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith(_LEARNED_BUFFERS):
                buffer += torch.randn_like(buffer) * 0.2
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )
