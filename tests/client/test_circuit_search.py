"""`circuit` in the SDK: what it makes of the server's scores and runs, and its folder."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import steerline as sl
from support.forked import forked_client

PROMPTS = [[5, 6, 7, 8], [9, 10, 11], [5, 6, 12, 13, 14], [20, 21, 22], [30, 31, 32, 33]]
SOURCES = [[5, 40, 7, 8], [41, 10, 11], [5, 6, 12, 42, 14], [20, 21, 43], [44, 45, 32, 33]]
CHOICES = ["1", "2"]
EDGE = ["source", "target", "input"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("circuits") / "found"


@pytest.fixture(scope="module")
def found(client, folder):
    return client.circuit(PROMPTS, SOURCES, CHOICES, out=folder)


def test_calls_of_unequal_sizes_give_the_mean_over_the_pairs(client, tiny_model):
    alone = [
        client.circuit([prompt], [source], CHOICES, sizes=[1]).edges.sort(EDGE)["score"]
        for prompt, source in zip(PROMPTS, SOURCES, strict=True)
    ]
    with forked_client(tiny_model(), "--limit", "prompts=2") as in_three_calls:
        circuit = in_three_calls.circuit(PROMPTS, SOURCES, CHOICES, sizes=[1])
    np.testing.assert_allclose(circuit.edges.sort(EDGE)["score"], np.mean(alone, axis=0), atol=1e-5)
    assert circuit.edges["score"].abs().is_sorted(descending=True)
    assert circuit.pairs == len(PROMPTS)


def test_faithfulness_is_the_share_of_the_way_with_each_pair_turned_to_face_one_way(found, reference):
    def log_odds(texts):
        return np.array([np.subtract(*reference.logprobs(ids, CHOICES)) for ids in texts])

    gaps = log_odds(SOURCES) - log_odds(PROMPTS)
    assert gaps.min() < 0 < gaps.max()
    edges = len(found.edges)
    assert {round(edges / 100), round(edges / 10), 50} <= set(found.faithfulness["edges"])
    for size, share, low, high in found.faithfulness.iter_rows():
        changes = (found.runs.filter(edges=size)["circuit"].to_numpy() - log_odds(PROMPTS)) * np.sign(gaps)
        expected = changes.mean() / np.abs(gaps).mean()
        margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(changes - expected * np.abs(gaps)) / np.abs(gaps).mean()
        np.testing.assert_allclose([share, low, high], [expected, expected - margin, expected + margin], atol=1e-4)


def test_a_size_beyond_the_graph_is_the_whole_graph(client):
    with pytest.warns(UserWarning, match="there are only"):
        circuit = client.circuit(PROMPTS, SOURCES, CHOICES, values=[1, 3], method="gradient", sizes=[99_999, 0])
    assert circuit.measure == "expected"
    assert circuit.faithfulness["edges"].to_list() == [0, len(circuit.edges)]
    np.testing.assert_allclose(circuit.faithfulness["faithfulness"], [0, 1], atol=1e-4)


def test_given_edges_keep_their_order_and_are_measured_on_the_new_pairs(client, found):
    stages = set()
    again = client.circuit(PROMPTS[3:], SOURCES[3:], CHOICES, edges=found, progress=lambda name, *_: stages.add(name))
    assert stages == {"Running circuits"}
    assert found.is_scored_on_its_pairs
    assert not again.is_scored_on_its_pairs
    assert_frame_equal(again.edges, found.edges)
    np.testing.assert_allclose(again.runs["circuit"], found.runs.filter(pl.col("row") >= 3)["circuit"], atol=1e-5)

    backwards = found.edges.head(50).reverse().select(EDGE)
    of_frame = client.circuit(PROMPTS, SOURCES, CHOICES, edges=backwards)
    assert_frame_equal(of_frame.edges.select(EDGE), backwards)
    assert_frame_equal(of_frame.faithfulness.tail(1), found.faithfulness.filter(edges=50), abs_tol=1e-4)


def test_a_folder_opens_and_is_never_written_over(client, found, folder):
    loaded = sl.Circuit.load(folder)
    assert_frame_equal(loaded.edges, found.edges)
    assert_frame_equal(loaded.runs, found.runs)
    assert_frame_equal(pl.read_parquet(folder / "faithfulness.parquet"), found.faithfulness)
    assert loaded.description == found.description
    assert (folder / "circuit.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(sl.SteerlineError, match="holds something"):
        client.circuit(PROMPTS, SOURCES, CHOICES, out=folder, progress=lambda *_: pytest.fail("it began"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("_circuit.json", None, "is not a folder that `circuit` made"),
        ("_circuit.json", "[", "is damaged"),
        ("_circuit.json", json.dumps({"format_version": 2}), "upgrade Steerline"),
        ("edges.parquet", None, "it has no edges.parquet"),
        ("runs.parquet", "PAR1", "has changed since it was saved"),
    ],
)
def test_a_damaged_folder_is_refused(found, folder, tmp_path, name, content, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / name).unlink()
    if content:
        (copy / name).write_text(content)
    with pytest.raises(sl.SteerlineError, match=message):
        sl.Circuit.load(copy)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sizes": []}, "from 1 to 64 sizes"),
        ({"sizes": [0.01]}, "sizes must be a list of numbers of edges"),
        ({"sizes": [100_001]}, "up to 100000 edges"),
        ({"method": "exact"}, "use one of gradient, integrated"),
        ({"edges": [("input", "logits")]}, "edges must be a Circuit"),
        ({"edges": pl.DataFrame({"source": ["input"], "target": ["m0"]})}, "and lack input"),
        ({"edges": pl.DataFrame({"source": ["9.6"], "target": ["m0"], "input": [None]})}, "'9.6' is no node"),
        ({"edges": pl.DataFrame({"source": "input", "target": "m0", "input": [None, ""]})}, "is given twice"),
        ({"sources": [[1]] * len(PROMPTS)}, "it has 4 tokens and its source has 1"),
        (
            {"prompts": [sl.Prompt(token_ids=[1] * 4, choices=CHOICES, values=[0, 1]), *PROMPTS[1:]]},
            "an expected value",
        ),
        (
            {"prompts": [sl.Prompt(token_ids=[1] * 4, choices=["1"]), *PROMPTS[1:]]},
            "id '0' has a lone choice's logprob",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(client, keywords, message):
    arguments = {"prompts": PROMPTS, "sources": SOURCES, "choices": CHOICES} | keywords
    with pytest.raises(sl.SteerlineError, match=message):
        client.circuit(**arguments, progress=lambda *_: pytest.fail("it began"))


def test_another_models_edges_are_refused(client, found):
    elsewhere = replace(found, description=found.description.model_copy(update={"model": "other", "layers": 12}))
    with pytest.raises(sl.SteerlineError, match="were found on other"):
        client.circuit(PROMPTS, SOURCES, CHOICES, edges=elsewhere)


def test_pairs_that_do_not_differ_are_refused(client, tmp_path):
    with pytest.raises(sl.SteerlineError, match="the same measure as its source"):
        client.circuit(PROMPTS, PROMPTS, CHOICES, sizes=[1], out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
