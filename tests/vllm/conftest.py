import functools
import os

import pytest
from running import ENVIRONMENT

from support import tiny

os.environ.update(ENVIRONMENT)  # before anything imports vLLM, and for every process that a test starts

_QWEN2 = {"num_attention_heads": 2, "num_key_value_heads": 1, "use_sliding_window": False, "sliding_window": None}
_QWEN2 |= {"layer_types": ["full_attention"] * tiny.LAYERS}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes tiny models that vLLM runs: with wider heads, and no Qwen2 with windows on only some layers."""

    @functools.cache
    def make(architecture="llama"):
        folder = tmp_path_factory.mktemp(architecture)
        changes = _QWEN2 if architecture == "qwen2" else {}
        tiny.save(architecture, folder, head_dim=32, **changes)
        return folder

    return make
