"""`steerline vectors train` writes what the SDK trains."""

import subprocess

import pytest

import steerline as sl
from support.serving import COMMAND

QUESTIONS = [f"Is it {number}?" for number in range(6)]
FILES = {
    "prompts": "text,prefill\n" + "".join(f"{question},the cat sat\n" for question in QUESTIONS),
    "pairs": "text,positive,negative\n" + "".join(f"{question},the cat sat,the dog ran\n" for question in QUESTIONS),
}


@pytest.mark.parametrize(("kind", "read"), [("prompts", sl.read_prompts), ("pairs", sl.read_pairs)])
def test_a_file_gives_the_vector_that_the_sdk_does(kind, read, steerline, server, client, tmp_path):
    file = tmp_path / "examples.csv"
    file.write_text(FILES[kind])
    out = tmp_path / "cat.safetensors"
    flags = ["--chat", "--layers", "1-2", "--steps", 3, "--seed", 4, "--server", server.address, "--out", out]
    printed = steerline("vectors", "train", file, *flags).stdout
    assert sl.Vectors.load(out) == client.train(read(file, chat=True), name="cat", layers=[1, 2], steps=3, seed=4)
    assert "6 examples, of which 2 were held out." in printed
    assert "at layers 1-2, with alpha 1 and positions reply" in printed


def test_pairs_come_through_a_pipe_when_a_side_is_named(server, client, tmp_path):
    file = tmp_path / "examples.csv"
    file.write_text(FILES["pairs"])
    out = tmp_path / "cat.safetensors"
    flags = ["--positive-column", "positive", "--chat", "--steps", "2", "--server", server.address, "--out", out]
    subprocess.run([COMMAND, "vectors", "train", "-", *flags], input=FILES["pairs"], text=True, check=True)
    assert sl.Vectors.load(out) == client.train(sl.read_pairs(file, chat=True), name="cat", steps=2)
