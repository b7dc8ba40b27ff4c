"""What the tests of the KV pool share."""

import numpy as np
import pytest

import steerline as sl
from steerline_server.engines.readouts.states import StateValues
from support.reference import assert_states_equal

# A slot of the tiny models: layers x keys and values x heads x a head's width x float32, and the trie's node.
TOKEN_BYTES = 4 * 2 * 2 * 16 * 4 + 512
STEMS = np.random.default_rng(0).integers(2, 300, (2, 24)).tolist()
CHOICES = [[9], [10, 11]]
OVERFLOW = sl.Steer("a", [0], alpha=1e30)
SLIDING = "sliding_attention"
FULL = "full_attention"
ONE_IN_FOUR_IS_FULL = [SLIDING, SLIDING, FULL, SLIDING]


def pool_of(served):
    return served.engine._path._pool


def poison_unused_slots(served, monkeypatch):
    """Keeps NaN in every slot that is free, so that reading one spoils an answer."""
    pool = pool_of(served)
    free = pool.cache.free

    def poison_and_free(slots):
        pool._tensor[:, list(slots)] = np.nan
        free(slots)

    pool._tensor.fill_(np.nan)
    monkeypatch.setattr(pool.cache, "free", poison_and_free)


async def collected(stream):
    return [token async for token in stream]


def assert_same_outputs(outputs, expected_outputs):
    for output, expected_output in zip(outputs, expected_outputs, strict=True):
        for result, expected in zip(output.results, expected_output.results, strict=True):
            if isinstance(expected, StateValues):
                assert_states_equal(result.values, expected.values)
            else:
                np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-3, rtol=0)


def assert_same_tokens(tokens, expected_tokens):
    for token, expected in zip(tokens, expected_tokens, strict=True):
        assert token.id == expected.id
        assert token.acted == expected.acted
        assert token.logprob == pytest.approx(expected.logprob, abs=1e-3)
