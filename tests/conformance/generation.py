"""What every engine must do when it generates, gates and monitors. Needs the same fixture as `Conformance`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import steerline as sl
from conformance.scores import CHOICES, OPERATORS, POSITIONS, TEXTS
from support.reference import assert_scores_equal, projection

COUNT = 12  # more than the tiny models' sliding window
GATED = sl.Steer("a", [1], alpha=0.5, scale="relative", when={"vector": "b", "above": 0})


def generate(served, prompt, steers=(), **fields):
    fields = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True} | fields
    return list(served.client.generate(prompt, steers=steers, vectors=served.vectors, **fields))


def ids_of(tokens):
    return [token.token_id for token in tokens]


def together(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def assert_greedy(served, prompt, steers, tokens):
    """One uncached pass over the whole text: each token must be the likeliest after those before it."""
    states, logprobs = served.reference.run(prompt + ids_of(tokens)[:-1], len(prompt), steers, served.vectors)
    assert ids_of(tokens) == logprobs[len(prompt) - 1 :].argmax(-1).tolist()
    acted = served.reference.acted
    at = range(len(prompt) - 1, len(prompt) - 1 + len(tokens))
    assert [token.steers for token in tokens] == [sorted(s for p, s in acted if p == position) for position in at]
    return states[:, at], logprobs[at]


def median_gate(served, prompt):
    """A gate that opens for about half of the prompt's tokens."""
    readings = sorted(projection(h, served.vectors["b"][1]) for h in served.reference.states(prompt)[1])
    middle = len(readings) // 2
    return {"vector": "b", "above": (readings[middle] + readings[middle - 1]) / 2}


class GenerationConformance:
    def test_greedy_equals_the_reference_for_each_operator_and_positions_alone_and_in_a_mixed_batch(self, served):
        text = served.reference.encode(TEXTS[0])
        steers = [sl.Steer("a", [1], op=o, scale=s, alpha=0.7, positions=p) for o, s in OPERATORS for p in POSITIONS]
        cases = [(text[: 6 + index % 17], [steer], COUNT - index % 3) for index, steer in enumerate(steers)]
        calls = [lambda p=p, s=s, n=n: generate(served, p, s, max_tokens=n) for p, s, n in cases]
        mixed = together(calls)
        for (prompt, steer, count), tokens in zip(cases, mixed, strict=True):
            assert (len(tokens), tokens[-1].finish_reason) == (count, "length")
            assert_greedy(served, prompt, steer, tokens)
        assert [ids_of(call()) for call in calls] == [ids_of(tokens) for tokens in mixed]
        assert len({tuple(ids_of(tokens)) for tokens in mixed}) > 3

    def test_readings_and_logprobs_after_a_long_prompt_equal_the_reference_and_a_capture(self, served):
        prompt = np.random.default_rng(0).integers(2, 300, 300).tolist()
        steers = [sl.Steer("b", "all", alpha=0.1, positions="250:260"), sl.Steer("a", [2, 1], positions="answer")]
        monitors = [sl.Monitor("a", 2), sl.Monitor("b", 0), sl.Monitor("b", 2)]
        tokens = generate(served, prompt, steers, monitors=monitors, logprobs=3)
        states, logprobs = assert_greedy(served, prompt, steers, tokens)
        for index, token in enumerate(tokens):
            for monitor, reading in zip(monitors, token.readings, strict=True):
                h = states[monitor.layer, index]
                assert abs(
                    reading - projection(h, served.vectors[monitor.vector][monitor.layer])
                ) < 1e-4 * np.linalg.norm(h)
            assert list(token.top_logprobs) == np.argsort(-logprobs[index])[:3].tolist()
            assert token.top_logprobs == pytest.approx({i: logprobs[index, i] for i in token.top_logprobs}, abs=1e-3)
            assert token.logprob == pytest.approx(logprobs[index, token.token_id], abs=1e-3)
        same = [steers[0], replace(steers[1], positions="299:")]
        asked = {"layers": [2], "positions": "299:", "project": ["a"], "steers": same, "vectors": served.vectors}
        captured = served.client.capture([prompt + ids_of(tokens)[:-1]], **asked).to_numpy().ravel()
        assert (
            abs(captured - [token.readings[0] for token in tokens]) < 1e-4 * np.linalg.norm(states[2], axis=1)
        ).all()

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
        assert 0 < len([p for p, steer in served.reference.acted if steer == 0]) < len(prompt)
        row = served.client.score([prompt], CHOICES[2], steers=steers, vectors=served.vectors).row(0, named=True)
        assert_scores_equal(row, served.reference.logprobs(prompt, CHOICES[2], steers, served.vectors))

    def test_a_shut_gate_equals_plain_and_an_open_one_equals_ungated(self, served):
        shut, opened = (replace(GATED, when={"vector": "b", "above": bar}) for bar in (1e30, -1e30))
        variants = [[], [shut], [replace(GATED, when=None)], [opened]]
        plain, never, ungated, always = (generate(served, TEXTS[0], steers, logprobs=0) for steers in variants)
        for one, other in ((plain, never), (ungated, always)):
            assert [(t.token_id, t.steers) for t in one] == [(t.token_id, t.steers) for t in other]
            assert [t.logprob for t in one] == pytest.approx([t.logprob for t in other], abs=1e-3)
        assert [t.logprob for t in plain] != pytest.approx([t.logprob for t in ungated], abs=1e-2)

    def test_a_monitor_stops_before_the_token_that_trips_it(self, served):
        free = generate(served, TEXTS[0], monitors=[sl.Monitor("a", 1)])
        readings = np.array([token.readings[0] for token in free])
        side, sign = ("above", 1) if readings.argmax() > readings.argmin() else ("below", -1)
        peak = (sign * readings).argmax()
        bar = sign * ((sign * readings[:peak]).max() + sign * readings[peak]) / 2
        *sent, last = generate(served, TEXTS[0], monitors=[sl.Monitor("b", 0), sl.Monitor("a", 1, **{side: bar})])
        assert ids_of(sent) == ids_of(free[:peak]) != []
        assert (last.token_id, last.finish_reason, last.monitor) == (None, "monitor", 1)

    def test_a_seeded_request_does_not_change_with_its_neighbours(self, served):
        def sampled(seed, prompt=TEXTS[0], steers=()):
            return lambda: ids_of(generate(served, prompt, steers, temperature=1.5, top_p=0.95, top_k=100, seed=seed))

        neighbours = [sampled(None, TEXTS[1] * 2, [GATED]), sampled(1, TEXTS[2]), sampled(8)]
        alone = sampled(7)()
        *_, other_seed, among = together([*neighbours, sampled(7)])
        assert among == alone != other_seed
