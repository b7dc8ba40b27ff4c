import functools
import os

import pytest
from running import BLOCK, ENVIRONMENT

from support import tiny

os.environ.update(ENVIRONMENT)  # before anything imports vLLM, and for every process that a test starts

# vLLM's attention on a CPU needs heads of 32 numbers or more. Some families derive that from the stream's width.
_WIDE_HEADS = {"head_dim": 32}
_TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": ["full_attention"] * tiny.LAYERS}
_CHANGES = {
    "qwen2": _WIDE_HEADS | _TWO_HEADS | _NO_WINDOW,  # it cannot have windows on only some layers
    "gpt2": {"num_attention_heads": 2, "scale_attn_by_inverse_layer_idx": False},
    "gemma4": _WIDE_HEADS | {"per_layer_config": {"1": {"head_dim": 64}, "3": {"head_dim": 64}}},
    "cohere": _TWO_HEADS,
    "granite": _TWO_HEADS,
    # vLLM ignores the config's temperature, and has it only where the longest sequence is over 32,768 tokens.
    "llama4": _WIDE_HEADS | {"num_experts_per_tok": 1, "attention_chunk_size": BLOCK, "attn_temperature_tuning": False},
    "lfm2": _TWO_HEADS | {"conv_dim": tiny.HIDDEN, "block_dim": tiny.HIDDEN, "block_auto_adjust_ff_dim": False},
    "deepseek_v3": {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "qk_nope_head_dim": 24,
        "qk_head_dim": 32,
        "v_head_dim": 32,
    },
}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes tiny models that vLLM can run."""

    @functools.cache
    def make(architecture="llama"):
        folder = tmp_path_factory.mktemp(architecture)
        tiny.save(architecture, folder, **_CHANGES.get(architecture, _WIDE_HEADS))
        return folder

    return make
