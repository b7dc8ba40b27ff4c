"""`steerline circuit`, against the SDK."""

import pytest
from polars.testing import assert_frame_equal

import steerline as sl


def test_a_circuit_is_found_on_a_file_and_measured_on_typed_pairs(run, client, tmp_path):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("text,other,right,wrong\n1 2 3,1 4 3,1,2\n5 6,7 6,3,1\n")
    found = tmp_path / "found"
    flags = ["--source-column", "other", "--choice-columns", "right,wrong", "--method", "gradient", "--reverse"]
    printed = run("circuit", pairs, *flags, "--sizes", "5,20", "--out", found)

    prompts = [sl.Prompt("1 4 3", choices=["1", "2"]), sl.Prompt("7 6", choices=["3", "1"])]
    expected = client.circuit(prompts, ["1 2 3", "5 6"], method="gradient", sizes=[5, 20])
    saved = sl.Circuit.load(found)
    assert_frame_equal(saved.faithfulness, expected.faithfulness, abs_tol=1e-4)
    assert f"{saved.edges['score'][0]:.4f}" in printed
    assert f"{saved.faithfulness['faithfulness'][1]:.4f}" in printed
    assert "flatters" in printed

    printed = run("circuit", "--prompt", "8 9", "--source-prompt", "2 9", "--choices", "1,2", "--edges", found)
    held_out = client.circuit(["8 9"], ["2 9"], ["1", "2"], edges=saved)
    assert f"{held_out.faithfulness['faithfulness'][1]:.4f}" in printed
    assert "flatters" not in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sizes", "1%"], "--sizes takes numbers of edges"),
        (["--edges", "nowhere"], "is not a folder that `circuit` made"),
        (["--out", __file__], "is a file"),
    ],
)
def test_bad_flags_are_refused_before_a_model_loads(invoke, flags, message):
    with pytest.raises(sl.SteerlineError, match=message):
        invoke("circuit", "--prompt", "1", "--source-prompt", "2", "--choices", "1,2", *flags)
