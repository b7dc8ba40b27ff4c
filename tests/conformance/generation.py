"""What every engine must do when it generates, gates and monitors. Needs the same fixture as `Conformance`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import steerline as sl
from conformance.scores import CHOICES, OPERATORS, POSITIONS, TEXTS
from support.reference import ReferencePass, assert_scores_equal, projection

COUNT = 12  # more than the tiny models' sliding window
GATED = sl.Steer("a", [1], alpha=0.5, scale="relative", when={"vector": "b", "above": 0})


def generate(served, prompt, steers=(), **fields):
    """Returns the tokens of one generation, which is greedy and `COUNT` long unless the fields say otherwise."""
    fields = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True, "vectors": served.vectors} | fields
    return list(served.client.generate(prompt, steers=steers, **fields))


def ids_of(tokens):
    return [token.token_id for token in tokens]


def logprobs_of(tokens):
    return [token.logprob for token in tokens]


def together(calls):
    """Makes all the calls at once, and returns their results in order."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
    return [future.result() for future in futures]


def assert_greedy(served, prompt, steers, tokens):
    """Checks, by one uncached pass over the whole text, that each token is the likeliest after those before it.

    Returns that pass at the positions from which the tokens were drawn.
    """
    states, logprobs = served.reference.run(prompt + ids_of(tokens)[:-1], len(prompt), steers, served.vectors)
    first = len(prompt) - 1
    assert ids_of(tokens) == logprobs[first:].argmax(-1).tolist()
    for position, token in enumerate(tokens, first):
        acted = [steer for acted_at, steer in served.reference.acted if acted_at == position]
        assert token.steers == sorted(acted)
    return ReferencePass(states[:, first:], logprobs[first:])


def median_gate(served, prompt):
    """Returns a gate at layer 1 that opens for about half of the prompt's tokens."""
    readings = sorted(projection(state, served.vectors["b"][1]) for state in served.reference.states(prompt)[1])
    middle = len(readings) // 2
    return {"vector": "b", "above": (readings[middle] + readings[middle - 1]) / 2}


class GenerationConformance:
    def test_greedy_equals_the_reference_for_each_operator_and_positions_alone_and_in_a_mixed_batch(self, served):
        text = served.reference.encode(TEXTS[0])
        steers = [
            sl.Steer("a", [1], op=op, scale=scale, alpha=0.7, positions=positions)
            for op, scale in OPERATORS
            for positions in POSITIONS
        ]
        # Their lengths differ, so that they are at different positions in each step and end at different steps.
        prompts = [text[: 6 + index % 17] for index in range(len(steers))]
        counts = [COUNT - index % 3 for index in range(len(steers))]
        calls = [
            partial(generate, served, prompt, [steer], max_tokens=count)
            for prompt, steer, count in zip(prompts, steers, counts, strict=True)
        ]

        mixed = together(calls)
        for prompt, steer, count, tokens in zip(prompts, steers, counts, mixed, strict=True):
            assert (len(tokens), tokens[-1].finish_reason) == (count, "length")
            assert_greedy(served, prompt, [steer], tokens)
        alone = [call() for call in calls]
        assert [ids_of(tokens) for tokens in alone] == [ids_of(tokens) for tokens in mixed]
        assert len({tuple(ids_of(tokens)) for tokens in mixed}) > 3

    def test_readings_and_logprobs_after_a_long_prompt_equal_the_reference_and_a_capture(self, served):
        prompt = np.random.default_rng(0).integers(2, 300, 300).tolist()
        on_prompt = sl.Steer("b", "all", alpha=0.1, positions="250:260")
        on_answer = sl.Steer("a", [2, 1], positions="answer")
        monitors = [sl.Monitor("a", 2), sl.Monitor("b", 0), sl.Monitor("b", 2)]
        tokens = generate(served, prompt, [on_prompt, on_answer], monitors=monitors, logprobs=3)
        states, logprobs = assert_greedy(served, prompt, [on_prompt, on_answer], tokens)
        for index, token in enumerate(tokens):
            for monitor, reading in zip(monitors, token.readings, strict=True):
                state = states[monitor.layer, index]
                expected = projection(state, served.vectors[monitor.vector][monitor.layer])
                assert abs(reading - expected) < 1e-4 * np.linalg.norm(state)
            top_ids = np.argsort(-logprobs[index])[:3].tolist()
            assert list(token.top_logprobs) == top_ids
            assert list(token.top_logprobs.values()) == pytest.approx(logprobs[index, top_ids], abs=1e-3)
            assert token.logprob == pytest.approx(logprobs[index, token.token_id], abs=1e-3)

        # A capture takes the whole text as its prompt, so the answer's positions go by number.
        captured = served.client.capture(
            [prompt + ids_of(tokens)[:-1]],
            layers=[2],
            positions="299:",
            project=["a"],
            steers=[on_prompt, replace(on_answer, positions="299:")],
            vectors=served.vectors,
        )
        errors = abs(captured.to_numpy().ravel() - [token.readings[0] for token in tokens])
        assert (errors < 1e-4 * np.linalg.norm(states[2], axis=1)).all()

    def test_a_gate_is_judged_for_each_token_when_its_turn_comes(self, served):
        prompt = served.reference.encode(TEXTS[0])
        gate = median_gate(served, prompt)
        below = {"vector": "b", "below": gate["above"]}
        steers = [
            replace(GATED, when=gate),
            sl.Steer("b", [1], alpha=-0.5),
            sl.Steer("a", [1, 2], op="clamp", when=below),
        ]
        assert_greedy(served, prompt, steers, generate(served, prompt, steers))
        opened_at = [position for position, steer in served.reference.acted if steer == 0]
        assert 0 < len(opened_at) < len(prompt)
        row = served.client.score([prompt], CHOICES[2], steers=steers, vectors=served.vectors).row(0, named=True)
        assert_scores_equal(row, served.reference.logprobs(prompt, CHOICES[2], steers, served.vectors))

    def test_a_shut_gate_equals_plain_and_an_open_one_equals_ungated(self, served):
        def gated(when):
            return generate(served, TEXTS[0], [replace(GATED, when=when)], logprobs=0)

        plain = generate(served, TEXTS[0], logprobs=0)
        shut = gated({"vector": "b", "above": 1e30})
        ungated = gated(None)
        opened = gated({"vector": "b", "above": -1e30})
        for tokens, expected in ((plain, shut), (ungated, opened)):
            assert ids_of(tokens) == ids_of(expected)
            assert [token.steers for token in tokens] == [token.steers for token in expected]
            assert logprobs_of(tokens) == pytest.approx(logprobs_of(expected), abs=1e-3)
        assert logprobs_of(plain) != pytest.approx(logprobs_of(ungated), abs=1e-2)

    def test_a_monitor_stops_before_the_token_that_trips_it(self, served):
        unstopped = generate(served, TEXTS[0], monitors=[sl.Monitor("a", 1)])
        readings = np.array([token.readings[0] for token in unstopped])
        # The later of the two extremes trips it: the threshold is halfway from the nearest reading before that.
        if readings.argmax() > readings.argmin():
            trip = readings.argmax()
            monitor = sl.Monitor("a", 1, above=(readings[:trip].max() + readings[trip]) / 2)
        else:
            trip = readings.argmin()
            monitor = sl.Monitor("a", 1, below=(readings[:trip].min() + readings[trip]) / 2)

        *sent, last = generate(served, TEXTS[0], monitors=[sl.Monitor("b", 0), monitor])
        assert sent
        assert ids_of(sent) == ids_of(unstopped[:trip])
        assert (last.token_id, last.finish_reason, last.monitor) == (None, "monitor", 1)

    def test_a_seeded_request_does_not_change_with_its_neighbours(self, served):
        def sample(seed, prompt=TEXTS[0], steers=()):
            return ids_of(generate(served, prompt, steers, temperature=1.5, top_p=0.95, top_k=100, seed=seed))

        alone = sample(7)
        neighbours = [partial(sample, None, TEXTS[1] * 2, [GATED]), partial(sample, 1, TEXTS[2])]
        *_, other_seed, among_neighbours = together([*neighbours, partial(sample, 8), partial(sample, 7)])
        assert among_neighbours == alone
        assert other_seed != alone
