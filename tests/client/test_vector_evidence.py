"""What a fitted vector says of itself: which model it is for, and whether it beat chance."""

import warnings

import grpc
import numpy as np
import pytest

import steerline as sl
from steerline.v1 import steerline_pb2 as pb

CATS = [f"{number} cat" for number in range(20)]
DOGS = [f"{number} dog" for number in range(20)]
NOISE_POSITIVES, NOISE_NEGATIVES = np.random.default_rng(0).integers(2, 300, (2, 40, 4)).tolist()


def score_under(client, vectors):
    return client.score(["the cat"], [" Yes", " No"], steers=[sl.Steer("v", [1])], vectors=vectors)


@pytest.fixture(scope="module")
def extracted(client):
    return client.extract(CATS, DOGS, name="v")


def with_metadata(vectors, **changes):
    return sl.Vectors(vectors, vectors.metadata | changes, site=vectors.site)


def test_extract_and_fit_record_the_architecture_and_depth(client, extracted):
    fitted = sl.fit(client.capture(CATS + DOGS, layers=[1]), [1] * 20 + [0] * 20)
    for made in (extracted, fitted):
        assert (made.metadata["architecture"], made.metadata["model_layers"]) == ("llama", "4")


@pytest.mark.parametrize("change", [{"architecture": "qwen2"}, {"model_layers": "6"}])
def test_a_set_of_another_kind_of_model_is_refused_until_the_user_says_so(client, extracted, change):
    expected = score_under(client, extracted)  # so the server holds these very numbers already
    other = with_metadata(extracted, **change)
    for vectors in (other, -other, other * 2 - other, other | sl.Vectors({"w": extracted["v"]})):
        with pytest.raises(sl.SteerlineError, match=r"was made on .*for_any_model"):
            score_under(client, vectors)
    with pytest.raises(sl.SteerlineError, match="was made on"):
        client.lens(other)
    with pytest.raises(sl.SteerlineError, match="was made on"):
        extracted + other
    np.testing.assert_allclose(score_under(client, other.for_any_model())["probs"][0], expected["probs"][0], atol=1e-5)


def test_the_server_and_the_command_refuse_it_too(steerline, server, stub, extracted, tmp_path):
    other = tmp_path / "other.safetensors"
    free = tmp_path / "free.safetensors"
    with_metadata(extracted, architecture="qwen2").save(other)
    with pytest.raises(grpc.RpcError, match="was made on"):
        stub.PutVectors(iter([pb.PutVectorsRequest(chunk=other.read_bytes())]))
    (tmp_path / "p.txt").write_text("the cat\n")
    sweep = ["sweep", tmp_path / "p.txt", "--server", server.address, "--choices", "1,2", "--alphas", 1]
    assert "--any-model" in steerline(*sweep, "--vectors", other, "--out", tmp_path / "out").stderr
    steerline("vectors", "convert", other, free, "--any-model")
    assert steerline(*sweep, "--vectors", free, "--out", tmp_path / "out").returncode == 0


def test_a_base_model_s_set_steers_its_fine_tune_and_one_that_cannot_say_warns(client, extracted):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "vector")
        score_under(client, with_metadata(extracted, model="its/base", revision="0"))
    with pytest.warns(match="was made on some/model"):
        score_under(client, sl.Vectors(extracted, {"model": "some/model"}))


def test_a_score_at_chance_warns_and_a_real_one_does_not(client, extracted):
    assert extracted.doubt == ""
    with pytest.warns(match="cannot be told from chance at any layer"):
        assert client.extract(NOISE_POSITIVES, NOISE_NEGATIVES).doubt
    dump = client.capture(NOISE_POSITIVES + NOISE_NEGATIVES)
    for method in ("mean", "ridge"):
        with pytest.warns(match="cannot be told from chance at any layer"):
            sl.fit(dump, [1, 0] * 40, method)


def test_the_command_says_so_last_and_names_the_column_as_python_does(steerline, server, extracted, tmp_path):
    rng = np.random.default_rng(1)
    (tmp_path / "p.csv").write_text("positive,negative\n" + "".join(f"{a},{b}\n" for a, b in rng.random((30, 2))))
    out = tmp_path / "v.safetensors"
    printed = steerline("vectors", "extract", tmp_path / "p.csv", "--server", server.address, "--out", out).stdout
    _, header, *_, last_line = printed.splitlines()
    assert "cannot be told from chance" in last_line
    assert set(header.split()) < set(extracted.scores.columns)
