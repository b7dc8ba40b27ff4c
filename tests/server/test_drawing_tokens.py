"""Sampling a batch at once, on the C kernels and in PyTorch, against one row at a time in float64."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.overrides import TorchFunctionMode

from steerline_server.engines.generation import Generation, Penalties, Sample
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.kernels.softmax import CompiledSoftmax, Softmax
from steerline_server.engines.torch.kernels.truncation import Truncation
from steerline_server.engines.torch.readouts.sampler import Sampler
from steerline_server.engines.torch.readouts.sampling import DecodeStep, sample_tokens
from support.kernels import COMPILERS, CPU

PROMPT = (1, 1, 2)


@pytest.fixture(params=["pytorch", *COMPILERS])
def softmax(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "pytorch":
        return Softmax()
    monkeypatch.setenv("CC", request.param)
    return CompiledSoftmax(find_kernels(torch.float32, CPU))


def step(answer=(), **settings):
    sampler = Sampler(Generation(PROMPT, (), Sample(**settings), max_tokens=99))
    return DecodeStep(sampler, (*PROMPT, *answer), readings=(), acted=())


def ids(logits, steps, softmax):
    return [token.id for token in sample_tokens(logits.clone(), steps, softmax)]


def plain_weights(logits, temperature, min_p, top_k, top_p):
    logits = logits.double().numpy()
    weights = np.exp((logits - logits.max()) / temperature)
    weights[weights < min_p] = 0
    if top_k:
        weights[[(logits > logit).sum() >= top_k for logit in logits]] = 0
    mass_above = np.array([weights[logits > logit].sum() for logit in logits])
    weights[mass_above >= top_p * weights.sum()] = 0
    return weights


@pytest.mark.parametrize("vocabulary", [1, 7, 1000])
def test_each_row_is_truncated_by_its_own_settings(softmax, vocabulary):
    rng = np.random.default_rng(0)
    choices = [[0.01, 0.7, 1, 5], [0, 0, 0.05, 1], [0, 0, 1, 5, 40, 5000], [1, 1, 0.9, 0.3, 1e-300]]
    settings = [Truncation(*(options[rng.integers(len(options))] for options in choices)) for _ in range(60)]
    logits = torch.randn(60, vocabulary) * 3 - 2
    logits[::3] = logits[::3].round()  # which makes ties
    ours = softmax.weights(logits, settings, width=vocabulary + 3)
    expected = np.array([plain_weights(row, *of_row) for row, of_row in zip(logits, settings, strict=True)])
    np.testing.assert_allclose(ours[:, :vocabulary], expected, rtol=2e-5, atol=1e-9)
    assert not ours[:, vocabulary:].any()


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1, 4, 2, 3, 1]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 1]),
        ({"top_k": 3}, [0, 4, 2, 3, 0]),
        ({"top_k": 2, "temperature": 1e12}, [0, 1, 0, 1, 0]),
        ({"min_p": 0.4}, [0, 4, 2, 3, 0]),
        ({"top_p": 0.6}, [0, 4, 0, 3, 0]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(softmax, fields, weights):
    draws = 3000
    steps = [step(**{"temperature": 1, "seed": seed} | fields) for seed in range(draws)]
    counts = np.bincount(ids(torch.tensor([[1.0, 4, 2, 3, 1]]).log().repeat(draws, 1), steps, softmax), minlength=5)
    np.testing.assert_allclose(counts / draws, np.divide(weights, sum(weights)), atol=0.03)
    assert not counts[np.equal(weights, 0)].any()


def test_one_generations_draws_are_independent_and_in_proportion():
    torch.manual_seed(0)
    logits = torch.randn(1, 11)
    first = step(temperature=1, seed=-5)
    steps = [first._replace(tokens=range(3 + length)) for length in range(20_000)]  # only their lengths matter
    drawn = ids(logits.repeat(len(steps), 1), steps, Softmax())
    pairs = Counter(zip(drawn[::2], drawn[1::2], strict=True))
    probs = logits[0].double().softmax(0).numpy()
    observed = [pairs[a, b] for a in range(11) for b in range(11)]
    assert chisquare(observed, np.outer(probs, probs).ravel() * sum(observed)).pvalue > 0.001


def mixed_steps():
    penalties = Penalties(repetition=1.5, presence=0.3, frequency=0.2)
    return [
        step(),
        step(temperature=1, seed=1, logprobs=3),
        step((5, 5, 6), temperature=0.8, top_p=0.9, seed=2, penalties=penalties, logprobs=0),
        step((7,), penalties=penalties),
        step(temperature=2, top_k=9, min_p=0.01, seed=3, logprobs=1),
    ]


def test_a_row_gets_the_same_alone_in_a_batch_when_run_again_and_beside_a_nan(softmax):
    for _ in range(20):
        logits = torch.randn(5, 300)
        steps = mixed_steps()
        spoilt = logits.clone()
        spoilt[2, 17] = torch.nan
        beside_a_nan = sample_tokens(spoilt, steps, softmax)
        together = sample_tokens(logits.clone(), steps, softmax)
        alone = [sample_tokens(logits[[row]], [one], softmax)[0] for row, one in enumerate(mixed_steps())]
        assert together == alone
        assert not beside_a_nan.pop(2).finite
        assert beside_a_nan == together[:2] + together[3:]


def test_logprobs_are_those_before_any_penalty_or_truncation(softmax):
    logits = torch.randn(5, 300)
    logits[:, [1, 5]] += 5
    exact = logits.double().log_softmax(-1)
    tokens = sample_tokens(logits, mixed_steps(), softmax)
    for token, logprobs, count in zip(tokens, exact, [None, 3, 0, None, 1], strict=True):
        assert token.logprob == (None if count is None else pytest.approx(logprobs[token.id].item(), abs=1e-5))
        top = logprobs.topk(count or 0)
        assert [top_id for top_id, _ in token.top_tokens] == top.indices.tolist()
        assert [logprob for _, logprob in token.top_tokens] == pytest.approx(top.values.tolist(), abs=1e-5)


def test_penalties_follow_each_rows_own_tokens_from_step_to_step():
    torch.manual_seed(0)
    penalties = [Penalties(), Penalties(repetition=3), Penalties(presence=1), Penalties(0.5, -0.2, frequency=0.7)]
    steps = [step(penalties=of_row) for of_row in penalties]
    for _ in range(30):
        logits = torch.randn(4, 8)
        chosen = ids(logits, steps, Softmax())
        for row, (of_row, one) in enumerate(zip(penalties, steps, strict=True)):
            expected = logits[row].tolist()
            for token in set(one.tokens):
                expected[token] *= 1 / of_row.repetition if expected[token] > 0 else of_row.repetition
                times = one.tokens[len(PROMPT) :].count(token)
                expected[token] -= of_row.frequency * times + of_row.presence * (times > 0)
            assert chosen[row] == np.argmax(expected)
            steps[row] = one._replace(tokens=(*one.tokens, chosen[row]))


def test_a_logit_that_the_temperature_would_overflow_is_drawn(softmax):
    assert ids(torch.tensor([[0.0, 3e37, -math.inf]]), [step(temperature=0.01, top_p=0.9)], softmax) == [1]


def test_a_larger_batch_takes_no_more_operations_and_one_read_back():
    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    def calls(steps):
        logits = torch.randn(len(steps), 300)
        with Calls() as mode:
            mode.names = []
            sample_tokens(logits, steps, Softmax())
        return mode.names

    few = calls(mixed_steps())
    assert calls([one for _ in range(10) for one in mixed_steps()]) == few
    assert [name for name in few if name in ("tolist", "item", "cpu", "__bool__", "__int__", "__float__")] == ["tolist"]
