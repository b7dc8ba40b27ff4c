"""What is the same on every engine: text, stops, limits, messages and calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steerline as sl
from steerline.calibration import calibrate
from steerline.v1 import steerline_pb2 as pb
from steerline_server.tokenization.text_stream import TextStream


def decode_bytes(ids):
    """Stands for a tokenizer whose tokens are single bytes."""
    return bytes(ids).decode(errors="replace")


@given(
    text=st.text("ab é😀中", max_size=12),
    stops=st.lists(st.text("ab😀", min_size=2, max_size=2), max_size=2),
    cut_bytes=st.integers(0, 3),
)
def test_the_text_comes_in_whole_characters_and_ends_before_a_stop_string(text, stops, cut_bytes):
    encoded = text.encode()
    generated = encoded[: len(encoded) - cut_bytes]
    stream = TextStream(decode_bytes, context="ééé".encode(), stops=stops, special_tokens={})
    pieces = []
    for byte in generated:
        if not stream.stopped:
            pieces.append(stream.add(byte))
    whole = generated.decode(errors="ignore")
    end = min((whole.find(stop) for stop in stops if stop in whole), default=len(whole))
    assert "".join(pieces) + stream.finish() == whole[:end]
    assert stream.stopped == (end < len(whole))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": 1024}, "over the limit of 1024"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"monitors": [sl.Monitor("held", 0)]}, "monitor 0: vector 'held' has no row at layer 0"),
        ({"steers": [sl.Steer("held", [1], alpha=3e38)]}, "NaN or infinity"),
    ],
)
def test_a_bad_generation_is_an_error(client, fields, message):
    with pytest.raises(sl.SteerlineError, match=message):
        list(client.generate("a", **fields))


def test_held_back_tokens_are_the_streamed_ones_in_few_messages(stub):
    def replies(**fields):
        monitors = [pb.Monitor(vector="held", layer=1)]
        settings = {"max_tokens": 300, "n": 2, "seed": 0, "ignore_eos": True, "logprobs": 0, "monitors": monitors}
        return list(stub.Generate(pb.GenerateRequest(prompt={"text": "the cat"}, **settings, **fields)))

    def by_sample(tokens):
        in_order = sorted(tokens, key=lambda token: token.sample)
        return [(token.sample, token.token_id, token.text, token.finish_reason) for token in in_order]

    streamed = replies()
    held = replies(hold_back=True)
    assert len(streamed) == 600
    assert 1 < len(held) < 10
    assert by_sample(token for reply in held for token in (*reply.earlier_tokens, reply)) == by_sample(streamed)
    assert held[-1].usage.tokens == streamed[-1].usage.tokens > 600


def test_a_calibrated_threshold_keeps_its_rate_and_auroc_is_the_known_one():
    rng = np.random.default_rng(0)
    texts = np.arange(156)
    positive = texts % 2 == 0
    held_out = texts >= len(texts) // 2
    means = np.where(positive, 1, 0)
    results = []
    for _ in range(1000):
        readings = means + rng.normal(size=len(texts))  # one for each text, so both its lowest and its highest
        results.append(calibrate(sl.Monitor("v", 0), readings, readings, positive, held_out, 0.05))
    assert np.mean([result.false_alarm_rate for result in results]) == pytest.approx(0.05, abs=0.005)
    known_auroc = 0.760  # the normal CDF at 1/sqrt(2)
    assert np.mean([result.auroc for result in results]) == pytest.approx(known_auroc, abs=0.005)


def test_calibration_scores_a_text_by_its_top_reading(client, reference):
    texts = [[0, 5, 10 + number, 7] for number in range(60)]
    monitor = sl.Monitor("held", 2)
    direction = np.full(64, 1 / 8)  # of `held` at that layer
    top_readings = np.array([(reference.states(text)[2, 2:] @ direction).max() for text in texts])
    positive = top_readings > np.median(top_readings)

    result = client.calibrate(texts, positive, monitor, positions="2:", false_alarm_rate=0.2)
    assert (result.auroc, result.hit_rate, result.positives + result.negatives) == (1, 1, 30)
    assert abs(top_readings[~positive] - result.monitor.above).min() < 1e-3
    with pytest.raises(sl.SteerlineError, match="needs 99 negative texts"):
        client.calibrate(texts, positive, monitor, positions="2:", false_alarm_rate=0.01)
