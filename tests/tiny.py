"""Small random models of each architecture, with a tokenizer of their own."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

LAYERS, HIDDEN, VOCABULARY, MAX_TOKENS, WINDOW = 4, 64, 384, 1024, 8
SHARED = ["llama", "qwen2", "qwen3", "mistral", "gemma3", "gemma3-vision"]
PLAIN = ["gemma2", "gpt2", "falcon"]  # Falcon's layers return a tuple

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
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

_CONFIGS = {
    "llama": lambda: tf.LlamaConfig(
        **_MODERN, rope_parameters=_LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ),
    "qwen2": lambda: tf.Qwen2Config(**_MODERN, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=2),
    "qwen3": lambda: tf.Qwen3Config(**_MODERN),
    "mistral": lambda: tf.MistralConfig(**_MODERN, sliding_window=WINDOW),
    "gemma3": lambda: tf.Gemma3TextConfig(**_GEMMA),
    "gemma3-vision": lambda: tf.Gemma3Config(
        text_config=_GEMMA, vision_config=_VISION | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    ),
    "gemma2": lambda: tf.Gemma2Config(**_GEMMA, attn_logit_softcapping=1.0, final_logit_softcapping=3.0),
    "gpt2": lambda: tf.GPT2Config(**_SIZES),
    "falcon": lambda: tf.FalconConfig(**_SIZES),
}


def save(architecture, folder, **changes):
    torch.manual_seed(0)
    config = _CONFIGS[architecture]()
    config.get_text_config().update(changes)
    model = tf.AutoModelForCausalLM.from_config(config)
    # As initialised, biases are zero, norms do nothing and attention is flat: a fault in any would go unseen.
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.12 if weight.ndim == 2 else 0.2)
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
