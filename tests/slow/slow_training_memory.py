"""Training's peak memory, on a narrow model that takes much memory for little arithmetic."""

from pathlib import Path

import numpy as np
import pytest

import steerline as sl
from support import tiny
from support.serving import serve

BUDGET = 2e9
LAYERS = 24
SIZES = {"num_hidden_layers": LAYERS, "vocab_size": 50_000, "max_position_embeddings": 1 << 15}
RANDOM = np.random.default_rng(0)


def examples(count, question_tokens, reply_tokens):
    length = question_tokens + reply_tokens
    rows = RANDOM.integers(2, 4, (count, length)).tolist()
    return [sl.Prompt(token_ids=ids, spans={"reply": (question_tokens, length)}) for ids in rows]


def resident_bytes(process, label):
    lines = Path("/proc", str(process.pid), "status").read_text().splitlines()
    [kibibytes] = [line.split()[1] for line in lines if line.startswith(label)]
    return int(kibibytes) * 1024


@pytest.mark.parametrize(
    ("name", "sizes", "longest"),
    [("llama", {"num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 1024}, 6000), ("bloom", {}, 1200)],
    ids=["shared", "plain"],
)
def test_the_peak_is_under_2_gb_for_many_examples_and_for_long_ones(name, sizes, longest, tmp_path):
    tiny.save(name, tmp_path, **SIZES, **sizes)
    with serve(tmp_path) as server, sl.connect(server.address) as client:
        at_rest = resident_bytes(server, "VmRSS")
        settings = {"layers": [0], "steps": 1, "held_out": 1, "learning_rate": 1e-4}
        client.train(examples(49, 200, 100), batch_size=48, **settings)  # more than the cache or one pass holds
        client.train(examples(2, 1, longest), **settings)  # each block is run again
        with pytest.raises(sl.SteerlineError, match="shorten it"):
            client.train(examples(2, 1, 4 * longest), **settings)
        assert resident_bytes(server, "VmHWM") - at_rest < BUDGET
