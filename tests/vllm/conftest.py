import functools
import os

import pytest
from running import ENVIRONMENT

import tiny

os.environ.update(ENVIRONMENT)  # before anything imports vLLM, and for every process that a test starts


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """As for the torch engine, within what vLLM runs: wider heads, and no Qwen2 with windows on only some layers."""

    @functools.cache
    def make(architecture="llama"):
        folder = tmp_path_factory.mktemp(architecture)
        windowless = {"use_sliding_window": False, "sliding_window": None, "layer_types": ["full_attention"] * 4}
        tiny.save(architecture, folder, head_dim=32, **(windowless if architecture == "qwen2" else {}))
        return folder

    return make
