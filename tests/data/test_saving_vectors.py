"""A saved set has the format that its ending names, and still knows its model and how it got its layers."""

import warnings
from itertools import permutations

import gguf
import numpy as np
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline_cli.main import app
from steerline_data.model_records import same_family

ROWS = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)


def run(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def directions(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def warnings_of(client, vectors):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        client.score(["the cat"], ["1", "2"], steers=[sl.Steer(next(iter(vectors)), [0])], vectors=vectors)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def test_a_set_saved_as_gguf_is_a_control_vector(tmp_path):
    with pytest.warns(match="layer 0 is left out"):
        sl.Vectors({"v": ROWS[:3]}).save(tmp_path / "one.GGUF")
    np.testing.assert_equal(directions(tmp_path / "one.GGUF"), {"direction.1": ROWS[1], "direction.2": ROWS[2]})


@pytest.mark.parametrize(
    ("vectors", "name", "message"),
    [
        (sl.Vectors({"v": ROWS}), "v.pt", r"must end in \.safetensors or \.gguf"),
        (sl.Vectors({"v": ROWS}), "v", r"must end in \.safetensors or \.gguf"),
        (sl.Vectors({"v": ROWS, "w": ROWS}), "v.gguf", "holds one vector"),
        (sl.Vectors({"v": ROWS}, site="heads"), "v.gguf", "this set is of"),
        (sl.Vectors({"v": {0: ROWS[0]}}), "v.gguf", "no row above layer 0"),
    ],
)
def test_what_the_ending_cannot_hold_is_refused_and_nothing_is_written(tmp_path, vectors, name, message):
    with pytest.raises(sl.SteerlineError, match=message):
        vectors.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "v.npz"], "must end in"),
        (["--out", "v.gguf", "--site", "heads"], "this set is of"),
        (["--out", "v.gguf", "--layers", "0"], "no row above layer 0"),
    ],
)
def test_extract_refuses_before_it_reads_a_prompt_or_loads_a_model(flags, message):
    with pytest.raises(sl.SteerlineError, match=message):
        run("vectors", "extract", "no-such-file.csv", *flags)


def test_extract_and_fit_write_gguf(server, client, tmp_path):
    cats = [f"{number} the cat" for number in range(10)]
    dogs = [f"{number} the dog" for number in range(10)]
    (tmp_path / "cats.txt").write_text("\n".join(cats))
    (tmp_path / "dogs.txt").write_text("\n".join(dogs))
    files = [tmp_path / "cats.txt", tmp_path / "dogs.txt"]
    run("vectors", "extract", *files, "--layers", 2, "--server", server.address, "--out", tmp_path / "extracted.gguf")
    states = client.dump(cats + dogs, tmp_path / "dump", layers=[2], labels={"cat": [1] * 10 + [0] * 10}).to_numpy()
    run("vectors", "fit", tmp_path / "dump", "--target", "cat", "--out", tmp_path / "fitted.gguf")
    for name in ("extracted.gguf", "fitted.gguf"):
        direction = directions(tmp_path / name)["direction.2"]
        np.testing.assert_allclose(direction, (states[:10] - states[10:]).mean(axis=(0, 1)), atol=1e-4)
    with pytest.raises(sl.SteerlineError, match="must end in"):
        run("vectors", "fit", tmp_path / "dump", "--target", "no such column", "--out", tmp_path / "v.pt")


def test_a_gguf_file_keeps_the_record_of_its_model(client, tmp_path):
    record = {"model": "other", "architecture": "qwen2", "model_layers": "4"}
    sl.Vectors({"v": {1: ROWS[1]}}, record).save(tmp_path / "v.gguf")
    with pytest.raises(sl.SteerlineError, match="was made on other"):
        client.lens(sl.Vectors.load(tmp_path / "v.gguf"))


def test_a_hint_of_another_family_is_pointed_out(client):
    other = sl.Vectors({"v": ROWS}, {"model_hint": "qwen2.5"})
    [warning] = warnings_of(client, other)
    assert "it is for qwen2.5" in warning
    assert not warnings_of(client, other.for_any_model())
    assert not warnings_of(client, sl.Vectors({"v": ROWS}, {"model_hint": "Llama-3"}))


@pytest.mark.parametrize(("given", "warned"), [({0: ROWS[0], 1: ROWS[1]}, False), (ROWS[:2], True)])
def test_only_a_bare_array_is_said_to_have_too_few_rows(client, tmp_path, given, warned):
    vectors = sl.Vectors({"v": given})
    vectors.save(tmp_path / "v.safetensors")
    run("vectors", "convert", tmp_path / "v.safetensors", tmp_path / "w.safetensors", "--name", "w", "--layers", 0)
    for made in (
        vectors,
        sl.Vectors.load(tmp_path / "v.safetensors"),
        sl.Vectors.load(tmp_path / "w.safetensors"),
        -(2 * vectors + vectors) / 4,
        (vectors | sl.Vectors({"whole": ROWS})).only(["v"]).for_any_model(),
    ):
        assert any("has only 2 rows" in warning for warning in warnings_of(client, made)) == warned
        assert made.metadata == {}
    assert vectors.hash == sl.Vectors({"v": ROWS[:2]}).hash


def test_a_family_is_known_however_a_tool_spells_it():
    assert same_family("gptoss", "gpt_oss")
    assert same_family("Gemma-3", "gemma3_text")
    assert not same_family("gpt2", "gpt_neox")


@pytest.mark.parametrize("record", [{"model": "other"}, {"model_hint": "other"}])
def test_what_is_computed_from_another_model_s_set_gets_its_warning(client, record):
    other = sl.Vectors({"v": ROWS}, record)
    silent = sl.Vectors({"w": ROWS}, {"model_hint": "unknown"})
    for made in (other * 2, other + other, other | silent, silent | other):
        [warning] = warnings_of(client, made)
        assert "other" in warning


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"model": "a"}, {"model": "b"}),
        ({"model": "a", "architecture": "llama", "model_layers": "4"}, {"model": "b"}),
        ({"model": "a", "architecture": "llama", "model_layers": "4"}, {"model_hint": "qwen2"}),
        ({"model_hint": "llama"}, {"model_hint": "qwen2"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_joining_the_sets_of_two_models_warns(first, second):
    sets = [sl.Vectors({"v": ROWS}, first), sl.Vectors({"w": ROWS}, second)]
    for left, right in permutations(sets):
        with pytest.warns(match="one set was made on"):
            left | right
        assert (left + left).metadata == left.metadata


def test_gguf_keeps_the_start_token_and_the_hint_until_it_is_for_any_model(tmp_path):
    first, second = tmp_path / "a.gguf", tmp_path / "b.gguf"
    doubled = 2 * sl.Vectors({"v": {1: ROWS[1]}}, {"bos": "true", "model_hint": "llama"})
    doubled.save(first, model_hint="qwen2")
    for flags, hint in (([], "qwen2"), (["--any-model"], "unknown")):
        run("vectors", "convert", first, second, *flags)
        assert sl.Vectors.load(second).metadata == {"bos": "true", "model_hint": hint}
