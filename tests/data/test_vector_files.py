"""Other tools' vector files, through `Vectors.load` and the command."""

import struct
from pathlib import Path

import gguf
import numpy as np
import polars as pl
import pytest
import torch

import steerline as sl
from conformance.scores import TEXTS
from steerline_cli.commands.convert import convert
from support.reference import assert_scores_equal

ROWS = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)


def control_vector(path, tensors, architecture="controlvector"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "qwen2.5")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_array(path, array):
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        torch.save(torch.tensor(array), path)


def test_direction_n_is_layer_n_exactly_with_layer_0_and_gaps(tmp_path):
    tensors = {"direction.10": ROWS[3], "direction.0": ROWS[0], "direction.2": ROWS[2].astype(np.float16)}
    loaded = sl.Vectors.load(control_vector(tmp_path / "happy.gguf", tensors))
    assert loaded == sl.Vectors({"happy": {0: ROWS[0], 2: tensors["direction.2"], 10: ROWS[3]}})
    assert loaded.metadata == {"model_hint": "qwen2.5"}


@pytest.mark.parametrize(
    ("tensors", "architecture", "message"),
    [
        ({"direction.1": ROWS[0]}, "llama", "architecture is 'llama'"),
        ({"direction.1": ROWS[0], "mean.1": ROWS[0]}, "controlvector", "tensor 'mean.1'"),
        ({"direction.-1": ROWS[0]}, "controlvector", "tensor 'direction.-1'"),
        ({"direction.1": ROWS}, "controlvector", "one F32 row"),
        ({"direction.1": np.arange(64, dtype=np.int8)}, "controlvector", "is I8"),
        ({"direction.1": ROWS[0], "direction.2": ROWS[0, :8]}, "controlvector", "one width"),
        ({"direction.1": ROWS[0] * np.nan}, "controlvector", "layer 1 holds NaN"),
        ({}, "controlvector", "no directions"),
    ],
)
def test_a_gguf_file_that_is_no_control_vector_is_refused(tmp_path, tensors, architecture, message):
    with pytest.raises(sl.SteerlineError, match=f"v.gguf: .*{message}"):
        sl.Vectors.load(control_vector(tmp_path / "v.gguf", tensors, architecture))


@pytest.mark.parametrize("suffix", [".gguf", ".npy", ".pt"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"v{suffix}"
    if suffix == ".gguf":
        control_vector(path, {"direction.1": ROWS[0]})
    else:
        save_array(path, ROWS)
    whole = path.read_bytes()
    for length in (0, 3, 10, 30, 70, 130, len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(sl.SteerlineError, match=path.name):
            sl.Vectors.load(path)


def test_the_gguf_that_we_write_has_what_llama_cpp_and_repeng_need_and_no_layer_0(steerline, tmp_path):
    sl.Vectors({"v": {0: ROWS[0], 1: ROWS[1], 3: ROWS[3]}, "w": ROWS}).save(tmp_path / "set.safetensors")
    out = tmp_path / "out.gguf"
    command = ["vectors", "convert", tmp_path / "set.safetensors", out]
    assert "choose one with --name: v, w" in steerline(*command).stderr
    result = steerline(*command, "--name", "v", "--model-hint", "llama")
    assert "layer 0 is left out" in result.stderr
    assert "layers 1,3" in result.stdout
    assert out.read_bytes().startswith(b"GGUF" + struct.pack("<IQ", 3, 2))  # version 3, and two tensors
    reader = gguf.GGUFReader(out)
    keys = ("general.architecture", "controlvector.model_hint", "controlvector.layer_count")
    assert [reader.fields[key].contents() for key in keys] == ["controlvector", "llama", 2]
    assert {tensor.name: tensor.data.tobytes() for tensor in reader.tensors} == {
        f"direction.{layer}": ROWS[layer].tobytes() for layer in (1, 3)
    }


@pytest.mark.parametrize(
    ("content", "layers", "expected"),
    [
        (ROWS, None, {"v": ROWS}),
        (ROWS[1], "2", {"v": {2: ROWS[1]}}),
        (ROWS[1:2], "2-3", {"v": {2: ROWS[1], 3: ROWS[1]}}),
        (ROWS[:2], "7,5", {"v": {7: ROWS[0], 5: ROWS[1]}}),
    ],
)
@pytest.mark.parametrize("suffix", [".npy", ".pt"])
def test_a_bare_array_s_rows_go_to_their_layers(tmp_path, suffix, content, layers, expected):
    path = tmp_path / f"v{suffix}"
    save_array(path, content)
    convert(path, tmp_path / "out.safetensors", layers=layers)
    assert sl.Vectors.load(tmp_path / "out.safetensors") == sl.Vectors(expected)


def test_a_pt_file_may_name_its_layers_and_vectors_in_any_float_type(tmp_path):
    rows = torch.tensor(ROWS).bfloat16()
    torch.save({3: torch.nn.Parameter(rows[0])}, tmp_path / "v.pt")
    assert sl.Vectors.load(tmp_path / "v.pt") == sl.Vectors({"v": {3: rows[0].float()}})
    torch.save({"x": rows, "y": {1: rows[2]}}, tmp_path / "v.pt")
    assert sl.Vectors.load(tmp_path / "v.pt") == sl.Vectors({"x": rows.float(), "y": {1: rows[2].float()}})


def test_layers_are_never_guessed(tmp_path):
    out = tmp_path / "out.safetensors"
    for content, layers, message in [
        (ROWS[0], None, "--layers N"),
        (ROWS[:1], None, "--layers N"),
        (ROWS, "1-3", "each of 3 layers"),
        (ROWS, "4", "each of 1 layers"),
        (ROWS[None, None], None, "its shape is"),
    ]:
        np.save(tmp_path / "v.npy", content)
        with pytest.raises(sl.SteerlineError, match=message):
            convert(tmp_path / "v.npy", out, layers=layers)
    with pytest.raises(sl.SteerlineError, match="no row at layers 2; it has 1"):
        convert(control_vector(tmp_path / "v.gguf", {"direction.1": ROWS[0]}), out, layers="2")
    assert not out.exists()


class Touches:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_file_is_run(tmp_path):
    torch.save(Touches(tmp_path / "ran"), tmp_path / "v.pt")
    np.save(tmp_path / "v.npy", np.array([Touches(tmp_path / "ran")]), allow_pickle=True)
    for name, message in (("v.pt", "weights_only"), ("v.npy", "not a .npy file of numbers")):
        with pytest.raises(sl.SteerlineError, match=message):
            sl.Vectors.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_the_vectors_flag_takes_them_as_they_are_and_checks_their_width(steerline, server, reference, tmp_path):
    (tmp_path / "p.txt").write_text(TEXTS[2])
    control_vector(tmp_path / "g.gguf", {"direction.1": ROWS[1]})
    torch.save(torch.tensor(ROWS), tmp_path / "t.pt")
    score = ["score", tmp_path / "p.txt", "--choices=1,2", "--server", server.address, "--out", tmp_path / "s.parquet"]
    gguf_steer = '--steer={"vector": "g", "layers": [1]}'
    torch_steer = '--steer={"vector": "t", "layers": [2]}'
    steerline(*score, "--vectors", tmp_path / "g.gguf", "--vectors", tmp_path / "t.pt", gguf_steer, torch_steer)
    expected = reference.logprobs(TEXTS[2], ["1", "2"], [sl.Steer("v", [1, 2])], {"v": ROWS})
    assert_scores_equal(pl.read_parquet(tmp_path / "s.parquet").row(0, named=True), expected)
    control_vector(tmp_path / "g.gguf", {"direction.1": ROWS[1, :48]})
    assert "was it made for another model?" in steerline(*score, "--vectors", tmp_path / "g.gguf", gguf_steer).stderr
