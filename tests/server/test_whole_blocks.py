"""A block in one call of `block.c` gives the very bits that its modules do."""

import numpy as np
import pytest
from test_families import CASES, PROMPTS, scores_and_states

from steerline_server.engines.torch.kernels import block
from steerline_server.engines.torch.kernels.library import has_wide_vectors
from steerline_server.engines.torch.shared import decoder
from support.in_process import InProcess


@pytest.mark.skipif(not has_wide_vectors(), reason="other CPUs do not multiply on gemm.c")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "llama-wide-heads", "qwen2", "qwen3", "smollm3", "ministral"])
def test_a_whole_block_equals_its_modules(name, dtype, tiny_model, vectors, monkeypatch):
    def numbers():
        served = InProcess(tiny_model(name), vectors, dtype)
        if "gemm.c" not in served.info.kernels:
            pytest.skip("this CPU multiplies bfloat16 on oneDNN")
        runs.clear()
        logprobs, states = scores_and_states(served)
        [tokens] = served.generate([served.generation(PROMPTS[0][::-1], CASES[1])])
        return np.concatenate([*logprobs, *states, [token.logprob for token in tokens]], axis=None)

    runs = []
    run = block.WholeBlock.run
    monkeypatch.setattr(block.WholeBlock, "run", lambda *args: runs.append(run(*args)))
    whole = numbers()
    assert runs
    monkeypatch.setattr(decoder, "can_run_whole", lambda _: False)
    np.testing.assert_array_equal(numbers(), whole)
    assert not runs
