"""What is the same on every engine: text, stops, limits, sampling's arithmetic and calibration."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steerline as sl
from steerline.calibration import calibrate
from steerline_server.engines.generation import Sample
from steerline_server.engines.torch.readouts.sampling import sample
from steerline_server.tokenization.text_stream import TextStream


@given(
    st.text("ab é😀中", max_size=12), st.lists(st.text("ab😀", min_size=2, max_size=2), max_size=2), st.integers(0, 3)
)
def test_the_text_comes_in_whole_characters_and_ends_before_a_stop_string(text, stops, cut):
    data = text.encode()[: len(text.encode()) - cut]
    stream, pieces = TextStream(lambda ids: bytes(ids).decode(errors="replace"), "é".encode() * 3, stops, {}), []
    for byte in data:
        if not stream.stopped:
            pieces.append(stream.add(byte))
    whole = data.decode(errors="ignore")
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


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(fields, weights):
    settings = Sample(**{"temperature": 1} | fields)
    generator, logits = torch.Generator().manual_seed(0), torch.tensor([1.0, 4, 2, 3]).log()
    counts = np.bincount([sample(logits, settings, generator) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.divide(weights, sum(weights)), atol=0.03)


def test_a_calibrated_threshold_keeps_its_rate_and_auroc_is_the_known_one():
    rng, positive, held_out = np.random.default_rng(0), np.arange(156) % 2 == 0, np.arange(156) >= 78
    found = [
        calibrate(sl.Monitor("v", 0), *[rng.normal(size=156) + positive] * 2, positive, held_out, 0.05)
        for _ in range(1000)
    ]
    assert np.mean([one.false_alarm_rate for one in found]) == pytest.approx(0.05, abs=0.005)
    assert np.mean([one.auroc for one in found]) == pytest.approx(0.760, abs=0.005)  # the normal CDF at 1/sqrt(2)


def test_calibration_scores_a_text_by_its_top_reading(client, reference):
    texts = [[0, 5, 10 + number, 7] for number in range(60)]
    tops = np.array([(reference.states(text)[2, 2:] @ np.full(64, 1 / 8)).max() for text in texts])
    positive, monitor = tops > np.median(tops), sl.Monitor("held", 2)
    found = client.calibrate(texts, positive, monitor, positions="2:", false_alarm_rate=0.2)
    assert (found.auroc, found.hit_rate, found.positives + found.negatives) == (1, 1, 30)
    assert abs(tops[~positive] - found.monitor.above).min() < 1e-3
    with pytest.raises(sl.SteerlineError, match="needs 99 negative texts"):
        client.calibrate(texts, positive, monitor, positions="2:", false_alarm_rate=0.01)
