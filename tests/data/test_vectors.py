import numpy as np
import pytest
import safetensors.numpy

from steerline import SteerlineError, Vectors


def test_a_set_survives_a_file_with_its_metadata_and_hash(tmp_path):
    vectors = Vectors({"b": {2: [1e5, -1e-9]}, "a": np.eye(2)}, {"model": "m"})
    vectors.save(tmp_path / "v.safetensors")
    loaded = Vectors.load(tmp_path / "v.safetensors")
    assert (loaded.hash, loaded.metadata, loaded.layers("b")) == (vectors.hash, {"model": "m"}, [2])
    assert loaded["b"].tolist() == np.float32([[0, 0], [0, 0], [1e5, -1e-9]]).tolist()


def test_metadata_is_optional_and_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "v.safetensors"
    tensors = {"v": np.ones((1, 2), np.float32)}
    safetensors.numpy.save_file(tensors, path)
    assert Vectors.load(path) == Vectors(tensors)
    safetensors.numpy.save_file(tensors, path, {"format_version": "3"})
    with pytest.raises(SteerlineError, match="format version 3"):
        Vectors.load(path)


def test_the_hash_covers_names_shapes_and_bytes():
    sets = [{"a": np.ones((2, 2))}, {"b": np.ones((2, 2))}, {"a": np.ones((1, 4))}, {"a": np.eye(2)}]
    assert len({Vectors(given).hash for given in sets}) == 4


def test_a_set_does_not_change_with_the_array_that_it_came_from():
    rows = np.ones((1, 2), np.float32)
    vectors = Vectors({"v": rows})
    rows[:] = 5
    assert vectors["v"].tolist() == [[1, 1]]


def test_arithmetic_goes_name_by_name_and_layer_by_layer():
    a, b = Vectors({"v": {0: [1, 2]}}), Vectors({"v": {1: [4, 8]}})
    assert (np.float32(2) * a - b / 4)["v"].tolist() == [[2, 4], [-1, -2]]
    assert list(a | Vectors({"w": {0: [1, 1]}})) == ["v", "w"]
    with pytest.raises(SteerlineError, match="both sets have"):
        a | b
    with pytest.raises(SteerlineError, match="names and widths must match"):
        a + Vectors({"w": {0: [1, 1]}})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"v": [1, 2]}, "give \\[layers, hidden\\]"),
        ({"v": {-1: [1, 2]}}, "counted from 0"),
        ({"v": {0: [1], 1: [1, 2]}}, "one width"),
        ({"v": {0: [1], 3: [1e39]}}, "layer 3 holds NaN or infinity"),
        ({}, "one or more vectors"),
    ],
)
def test_a_bad_set_is_refused(given, message):
    with pytest.raises(SteerlineError, match=message):
        Vectors(given)
