"""Tiny random models that have a vision tower beside their text model, in the class that their makers save."""

import shutil

import torch
import transformers as tf

from support import tiny

_TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": tiny.HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": tiny.LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": tiny.MAX_TOKENS,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_QWEN = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4_TOWER = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": tiny.HIDDEN}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}

CONFIGS = {
    "gemma3": lambda: tiny.config("gemma3-vision"),
    "mistral3": lambda: tf.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral"},
        vision_config=_TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14},
        tie_word_embeddings=False,
    ),
    "qwen2_vl": lambda: tf.Qwen2VLConfig(
        text_config=_QWEN, vision_config={"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": tiny.HIDDEN}
    ),
    "qwen2_5_vl": lambda: tf.Qwen2_5_VLConfig(text_config=_QWEN, vision_config=_QWEN_TOWER),
    "qwen3_vl": lambda: tf.Qwen3VLConfig(text_config=_QWEN, vision_config=_QWEN3_TOWER),
    "qwen3_vl_moe": lambda: tf.Qwen3VLMoeConfig(text_config=_QWEN | _EXPERTS, vision_config=_QWEN3_TOWER),
    "gemma4": lambda: tf.Gemma4Config(
        text_config=tiny.config("gemma4", pad_token_id=0), vision_config=_TOWER | _GEMMA4_TOWER
    ),
    "qwen3_5": lambda: tf.Qwen3_5Config(text_config=_TEXT | _LINEAR, vision_config=_QWEN_TOWER),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeConfig(
        text_config=_TEXT | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32}, vision_config=_QWEN_TOWER
    ),
}


def save(model_type, folder, tokenizer_folder, **text_changes):
    torch.manual_seed(0)
    config = CONFIGS[model_type]()
    config.get_text_config().update(text_changes)
    model = tf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # as in tiny.save, so that norms and attention matter
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.12 if weight.ndim >= 2 else 0.2)
    model.save_pretrained(folder)
    for file in tokenizer_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder
