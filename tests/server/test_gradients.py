"""The differentiable pass against autograd on the model as transformers loads it."""

import numpy as np
import pytest

from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.reply_likelihood import Likelihood, ReplyLikelihood, SteeredText
from support import tiny
from support.autograd_reference import logprob_and_gradient
from support.in_process import InProcess
from support.peculiarities import IGNORED
from support.reference import Reference

RANDOM = np.random.default_rng(0)
STEM = tuple(RANDOM.integers(2, 300, 30).tolist())
ROWS = RANDOM.normal(0, 0.3, (tiny.LAYERS, tiny.HIDDEN)).astype(np.float32)
PLAIN = ["falcon", "bloom", "phi3-longrope", "llama4", "gemma4", "lfm2", "minimax", "mamba", "jamba", "qwen3_next"]


def texts_at(layers):
    return [
        SteeredText(STEM, range(18, 30), layers, steered=tuple(range(17, 29))),  # at `reply`, past a sliding window
        SteeredText(STEM[:24], range(18, 22), layers, steered=tuple(range(21))),  # at `all`, with tokens after it
        SteeredText(STEM[:14], range(4, 14), layers, steered=(6, 9)),  # the reply starts before the steer does
        SteeredText(STEM[3:6], range(2, 3), layers, steered=(0,)),
    ]


def items_of(texts, with_gradient=True):
    rows = ROWS[: len(texts[0].layers)]
    return [Item(text.tokens, CaseList([()]), (ReplyLikelihood(text, rows, with_gradient),)) for text in texts]


def likelihoods(served, texts, with_gradient=True, pause=lambda: None):
    return [output.of(Likelihood) for output in served.run(items_of(texts, with_gradient), pause)]


def assert_gradients_equal(served, reference, layers=(0, 2), tolerance=1e-4, logprob_tolerance=1e-3):
    texts = texts_at(layers)
    without_gradients = likelihoods(served, texts, with_gradient=False)
    for text, result, alone in zip(texts, likelihoods(served, texts), without_gradients, strict=True):
        logprob, gradient = logprob_and_gradient(reference, text, ROWS[: len(layers)])
        assert [result.logprob, alone.logprob] == pytest.approx([logprob] * 2, abs=logprob_tolerance)
        errors = np.linalg.norm(result.gradient - gradient, axis=1)
        assert (errors <= tolerance * np.linalg.norm(gradient, axis=1)).all()


@pytest.mark.parametrize("name", [*IGNORED, *PLAIN])
def test_gradients_equal_autograds_in_every_family(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    assert served.info.path == ("plain" if name in PLAIN else "shared")
    assert "gradients" in served.info.readouts
    assert_gradients_equal(served, Reference(tiny_model(name)))
