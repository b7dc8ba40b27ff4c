"""The shapes in which researchers keep vectors: each row reaches its own layer, or the file is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import steerline as sl
from steerline_cli.main import app

USER_FILES = Path(__file__).parents[1] / "fixtures" / "user_files"
ROWS = torch.tensor(np.random.default_rng(0).normal(size=(5, 64)), dtype=torch.float32)


@pytest.fixture
def converted(tmp_path):
    """Returns the set that `steerline vectors convert` makes of a file."""

    def convert(file, *flags):
        out = tmp_path / "out.safetensors"
        result = CliRunner().invoke(app, ["vectors", "convert", str(file), str(out), *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return sl.Vectors.load(out)

    return convert


@pytest.fixture
def saved(tmp_path):
    """Saves with torch, and returns the path."""

    def save(content, name="v.pt"):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    return save


def by_number(rows):
    return {int(key.removeprefix("layer_")): row for key, row in rows.items()}


@pytest.mark.parametrize(
    ("file", "name", "rows"),
    [
        ("bf16.safetensors", "calm", lambda path: safetensors.torch.load_file(path)["calm"].float()),
        ("layers.npz", "layers", lambda path: by_number(np.load(path))),
        ("calm.svec", "calm", lambda path: by_number(json.loads(path.read_text())["directions"])),
        ("layer_dict.bin", "layer_dict", lambda path: {key: row.float() for key, row in torch.load(path).items()}),
        ("layers_1_hidden.pt", "layers_1_hidden", lambda path: torch.load(path)[:, 0]),
        ("list_of_rows.pt", "list_of_rows", lambda path: torch.stack(torch.load(path))),
        ("tensor_with_metadata.pt", "vector", lambda path: torch.load(path)["vector"]),
        ("string_layer_keys.pt", "string_layer_keys", lambda path: by_number(torch.load(path))),
    ],
)
def test_an_ordinary_file_is_read_with_its_own_layers(converted, file, name, rows):
    path = USER_FILES / file
    expected = sl.Vectors({name: rows(path)})
    assert converted(path) == expected
    assert sl.Vectors.load(path) == expected


def test_one_row_goes_where_it_is_told_and_notes_become_metadata(converted):
    row = safetensors.torch.load_file(USER_FILES / "one_row.safetensors")["calm"]
    assert converted(USER_FILES / "one_row.safetensors", "--layers", "14") == sl.Vectors({"calm": {14: row}})
    with pytest.raises(sl.SteerlineError, match="--layers N"):
        converted(USER_FILES / "one_row.safetensors")
    assert converted(USER_FILES / "tensor_with_metadata.pt").metadata == {"model": "smol"}


def test_numpy_arrays_inside_a_torch_file_are_read(converted, saved):
    given = saved({"v": {3: ROWS[0].numpy(), 4: ROWS[1].double().numpy()}, "score": np.float32(0.5)})
    assert converted(given) == sl.Vectors({"v": {3: ROWS[0], 4: ROWS[1]}})
    first_number_in_file = np.frombuffer(b"\x1eD\xe7=", "<f4")
    assert converted(USER_FILES / "numpy_inside.pt", "--layers", "7")["dir"][7, 0] == first_number_in_file


@pytest.mark.parametrize(
    "content",
    [
        {"10": ROWS[0], "2": ROWS[1]},
        {"layer_10": ROWS[:1], "layer_2": ROWS[1:2], "model": "m"},
        {"model.layers.10": ROWS[0], "model.layers.2": ROWS[1]},
        {"blocks.10.hook_resid_post": ROWS[0], "blocks.2.hook_resid_post": ROWS[1]},
        {"v": {"10": ROWS[0], "2": ROWS[1]}, "config": {"seed": 3}},
        {"v": ROWS[:2], "layers": [10, 2], "num_layers": 30},
        {"v": ROWS[:2], "layer_indices": torch.tensor([10, 2])},
    ],
)
def test_layers_that_a_file_names_are_those_of_one_vector(converted, saved, content):
    assert converted(saved(content)) == sl.Vectors({"v": {10: ROWS[0], 2: ROWS[1]}})


def test_layers_in_a_file_are_never_overruled_or_taken_for_names(converted, saved, tmp_path):
    with pytest.raises(sl.SteerlineError, match="no row at layers 1-2; it has 10-11"):
        converted(USER_FILES / "string_layer_keys.pt", "--layers", "1,2")
    assert converted(saved({"v": ROWS[0], "layer": 3})) == sl.Vectors({"v": {3: ROWS[0]}})
    assert converted(saved({"v": ROWS, "layer": 3})) == sl.Vectors({"v": ROWS})
    safetensors.torch.save_file({"v": ROWS[:1]}, tmp_path / "v.safetensors", {"layer": "3"})
    assert converted(tmp_path / "v.safetensors") == sl.Vectors({"v": {3: ROWS[0]}})
    for content, message in [
        ({"h10": ROWS[0], "h11": ROWS[1]}, "numbered names"),
        ({"10": ROWS[0], "bias": ROWS[1]}, "'bias' is no layer"),
        ({-5: ROWS[0]}, "add the model's number of layers"),
        ({"10": ROWS[0], "layer_10": ROWS[1]}, "names a layer twice"),
    ]:
        with pytest.raises(sl.SteerlineError, match=message):
            converted(saved(content), "--layers", "10,11")


def test_positions_become_vectors_of_their_own(converted, saved, client, tmp_path):
    stacked = torch.stack([ROWS[:4], ROWS[1:]])
    expected = sl.Vectors({"v.0": ROWS[:4], "v.1": ROWS[1:]})
    np.save(tmp_path / "v.npy", stacked.numpy())
    safetensors.torch.save_file({"v": stacked}, tmp_path / "v.safetensors")
    for file in (saved(stacked), tmp_path / "v.npy", tmp_path / "v.safetensors"):
        assert sl.Vectors.load(file) == expected
    swept = client.sweep(["the cat"], ["1", "2"], expected, alphas=[1], layers=[1])
    assert swept["vector"].drop_nulls().to_list() == ["v.0", "v.1"]

    placed = sl.Vectors({"v.1": dict(zip(range(10, 14), ROWS[1:], strict=True))})
    assert converted(saved(stacked), "--name", "v.1", "--layers", "10-13") == placed
    assert converted(saved({"v": stacked, "layers": [10, 11, 12, 13]}), "--name", "v.1") == placed
    with pytest.raises(sl.SteerlineError, match="fit the first axis"):
        converted(saved({"v": stacked, "layers": [10, 11]}))
    with pytest.raises(sl.SteerlineError, match=r"two vectors would be named 'v\.1'"):
        converted(saved({"v": stacked, "v.1": ROWS}))


@pytest.mark.parametrize("name", ["set.safetensors", "v.gguf", "dict.pt", "noted.pt"])
def test_layers_are_kept_from_a_file_that_has_its_own(converted, saved, tmp_path, name):
    by_layer = {layer: ROWS[layer] for layer in range(1, 5)}
    others = {"dict.pt": by_layer, "noted.pt": {"v": ROWS[1:], "layers": list(by_layer)}}
    if name in others:
        saved(others[name], name)
    else:
        sl.Vectors({"v": by_layer}).save(tmp_path / name)
    kept = converted(tmp_path / name, "--layers", "3,1", "--name", "v")
    assert kept.layers("v") == [1, 3]
    np.testing.assert_array_equal(kept["v"][[1, 3]], ROWS[[1, 3]])


@pytest.mark.parametrize("array", [ROWS, torch.stack([ROWS, ROWS])])
def test_layers_do_not_pick_among_the_rows_of_a_bare_array(converted, saved, array):
    with pytest.raises(sl.SteerlineError, match=r"each of 3 layers; list a layer for each row.*without --layers"):
        converted(saved(array), "--layers", "2-4")


def test_an_array_whose_first_axis_is_the_layers_is_refused_with_advice_that_works(converted, saved, client):
    def score(vectors):
        client.score(["the cat"], ["1", "2"], steers=[sl.Steer("v.0", [1])], vectors=vectors)

    layers_first = torch.stack([ROWS[:4], ROWS[1:]], dim=1)
    with pytest.raises(sl.SteerlineError, match=r"shape \[4, 2, 64\].*has 4 layers; swap"):
        score(converted(saved(layers_first)))
    score(converted(saved(layers_first.transpose(0, 1))))
    score(converted(saved(layers_first), "--layers", "0-1"))
    with pytest.warns(match="has only 2 rows"):
        score(converted(saved(layers_first[:3])))


def test_layers_are_chosen_from_the_vector_that_is_named_and_any_that_it_lacks_are_pointed_out(converted, saved):
    file = saved({"v": {1: ROWS[0], 2: ROWS[1]}, "w": {3: ROWS[2]}})
    with pytest.warns(match="'v' has no row at layers 3; it has 1-2"):
        assert converted(file, "--name", "v", "--layers", "2-3") == sl.Vectors({"v": {2: ROWS[1]}})
    with pytest.raises(sl.SteerlineError, match="'w' has no row at layers 2"):
        converted(file, "--name", "w", "--layers", "2")


def test_a_set_with_the_embeddings_is_refused_with_advice_that_works(converted, saved, client):
    def score(vectors):
        return client.score(["the cat"], ["1", "2"], steers=[sl.Steer("v", [1])], vectors=vectors)["logprobs"].to_list()

    with pytest.raises(sl.SteerlineError, match="--drop-embeddings"):
        score(converted(saved(ROWS)))
    with pytest.raises(sl.SteerlineError, match="--drop-embeddings"):
        score(converted(saved(ROWS)).only_layers([1]))
    score(sl.Vectors({"v": {1: ROWS[2]}}))  # so that both below start from the prefix cache, and round alike
    assert score(converted(saved(ROWS), "--drop-embeddings")) == score(sl.Vectors({"v": {1: ROWS[2]}}))
    file = USER_FILES / "with_embedding_row.pt"
    assert converted(file, "--drop-embeddings") == sl.Vectors({file.stem: torch.load(file)[1:]})


def test_an_unknown_ending_lists_the_known_ones_and_a_set_opens_under_any(tmp_path):
    (tmp_path / "v.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(sl.SteerlineError, match=r"\.safetensors, \.gguf, \.npy, \.npz, \.svec, \.pt"):
        sl.Vectors.load(tmp_path / "v.h5")
    for name in ("v.h5", "v.bin", "v.gguf", "v"):  # as earlier releases saved a set under such names
        safetensors.torch.save_file({"10": ROWS[:1]}, tmp_path / name, {"format_version": "1"})
        assert sl.Vectors.load(tmp_path / name) == sl.Vectors({"10": ROWS[:1]})


def test_any_torch_tensor_of_real_numbers_is_a_vector():
    rounded = ROWS.bfloat16()
    trained = torch.nn.Parameter(rounded)
    for given in (rounded, trained, trained * 1, list(trained), dict(enumerate(trained))):
        assert sl.Vectors({"v": given}) == sl.Vectors({"v": rounded.float().numpy()})
    with pytest.raises(sl.SteerlineError, match="not real numbers"):
        sl.Vectors({"v": ROWS * 1j})
