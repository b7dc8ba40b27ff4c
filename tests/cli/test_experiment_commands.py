"""The commands for cases, loss, patching, probes, the lens, SAEs and summaries, each against the SDK."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import polars.testing
import pytest
import safetensors.numpy

import steerline as sl

ROWS = [
    {
        "text": f"the {pet} sat on {row}",
        "other": f"the mat ran on {row}",
        "pet": pet,
        "pair": row // 2,
        "cat": pet == "cat",
    }
    for row, pet in enumerate(["cat", "dog"] * 6)
]
PROMPTS = [sl.Prompt(row["text"], spans={"pet": row["pet"]}) for row in ROWS]
CASES = {
    "quiet": [{"op": "zero", "layers": [1], "site": "heads", "heads": [0, 2]}],
    "\x1b[2Jpet": [{"vector": "held", "layers": [2], "alpha": 0.1, "positions": "@pet"}],
}
STEERS = {name: [sl.Steer(**steer) for steer in steers] for name, steers in CASES.items()}
SMALLEST_PICTURE_BYTES = 5000


@pytest.fixture
def offline(invoke, tmp_path, monkeypatch):
    """Runs a line, and any further arguments, in a folder that holds rows.csv and cases.jsonl."""
    monkeypatch.chdir(tmp_path)
    pl.DataFrame(ROWS).write_csv("rows.csv")
    lines = [json.dumps({"case": name, "steers": steers}) for name, steers in CASES.items()]
    Path("cases.jsonl").write_text("\n".join(lines))
    return lambda line, *more: invoke(*line.split(), *more)


@pytest.fixture
def run(offline, server):
    """`offline`, with the tests' server."""
    return lambda line, *more: offline(line, *more, "--server", server.address)


def assert_folder_is(folder, frame):
    pl.testing.assert_frame_equal(sl.load(folder).scan().collect(), frame, abs_tol=1e-4)


def test_a_sweep_of_cases_over_a_background_and_its_summary(run, offline, client):
    background = {"vector": "held", "layers": [1], "alpha": 0.01}
    line = "sweep rows.csv --choices 1,2 --cases cases.jsonl --span pet --keep cat --out out"
    run(line, "--background", json.dumps(background))
    labels = {"cat": ["true", "false"] * 6}
    expected = client.sweep(PROMPTS, ["1", "2"], cases=STEERS, background=[sl.Steer(**background)], labels=labels)
    assert_folder_is("out", expected)

    shown = offline("show out --by cat --plot out.png")
    effect = sl.load("out").summary("cat")["effect"][1]
    assert f"{effect:.4f}" in shown
    assert "\x1b" not in shown
    assert "(baseline)" in shown
    assert Path("out.png").stat().st_size > SMALLEST_PICTURE_BYTES
    with pytest.raises(sl.SteerlineError, match="no column 'dog'"):
        offline("show out --by dog")
    with pytest.raises(sl.SteerlineError, match="either cases or a grid"):
        run("sweep rows.csv --cases cases.jsonl --alphas 1 --out other")


def test_loss_patch_and_generate_write_what_the_sdk_returns(run, client):
    run("loss rows.csv --cases cases.jsonl --span pet --on=-2: --per-token --out loss")
    assert_folder_is("loss", client.loss(PROMPTS, cases=STEERS, on="-2:", per_token=True))

    run("patch rows.csv --source-column other --choices 1,2 --site heads --by layer,head --reverse --out patch")
    texts = [row["text"] for row in ROWS]
    others = [row["other"] for row in ROWS]
    assert_folder_is("patch", client.patch(others, texts, ["1", "2"], site="heads", by="layer,head"))

    run("generate rows.csv --alphas=0.1,1 --layers 2 --seed 3 --max-tokens 3 --out texts")
    completed = client.complete(PROMPTS, vectors=["held"], alphas=[0.1, 1], layers=2, seed=3, max_tokens=3)
    assert_folder_is("texts", completed)
    assert "quiet" in run("generate rows.csv --cases cases.jsonl --span pet --sample 1")


def test_a_patch_takes_each_sides_span_from_its_own_column(run):
    Path("pairs.csv").write_text("text,who,other,whose\nthe cat sat,cat,Is the dog so,dog\n")
    run("patch pairs.csv --source-column other --span who --source-span who=whose --choices 1,2 --out out")
    assert sl.load("out").summary().select("span", "token").unique().rows() == [("@who[0]", " cat")]


def test_a_dump_is_fitted_and_its_directions_read_through_the_lens(run, offline, client):
    fit = "vectors fit --target pet --positive cat --out v.safetensors --plot v.svg"
    run("dump rows.csv --site mlp_out --span pet --positions @pet --keep pet,pair --out dump")
    # Every cat has the same state there.
    with pytest.raises(sl.SteerlineError, match="2 folds need 2 or more groups of distinct prompts"):
        offline(f"{fit} dump --method logistic --folds 2")
    run("dump rows.csv --site mlp_out --keep pet --keep pair --out last")
    offline(f"{fit} last --group-column pair")
    vectors = sl.Vectors.load("v.safetensors")
    expected = client.extract(PROMPTS[::2], PROMPTS[1::2], site="mlp_out")["direction"]
    np.testing.assert_allclose(vectors["v"], expected, atol=1e-4)
    shown = run("vectors show v.safetensors --lens 3")
    assert "site: mlp_out" in shown
    plain = [token for tokens in client.lens(vectors, 3)["top_tokens"] for token in tokens if token.isalnum()]
    assert plain
    assert all(f'"{token}"' in shown for token in plain)


def test_an_sae_from_a_file_is_dumped_and_clamped(run, offline, client):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "saes" / "topk", "sae")
    with pytest.raises(sl.SteerlineError, match="made for another model"):
        run("dump rows.csv --sae s=sae --encode s --out narrow")
    path = f"{folder}/sae_weights.safetensors"
    weights = safetensors.numpy.load_file(path)
    times_wider = 8  # to the tiny model's width
    weights["W_enc"] = np.tile(weights["W_enc"], (times_wider, 1))
    weights["W_dec"] = np.tile(weights["W_dec"], times_wider)
    weights["b_dec"] = np.tile(weights["b_dec"], times_wider)
    safetensors.numpy.save_file(weights, path)
    steer = {"sae": "s", "feature": 2, "op": "clamp", "alpha": 9}
    run("dump rows.csv --sae s=sae --encode s --out out --steer", json.dumps(steer))
    sae = sl.Sae.load("sae", "s")
    assert_folder_is("out", client.capture(PROMPTS, encode=sae, steers=[sl.Steer(**steer)]).scan().collect())
    assert "feature" in offline("show out")

    run("loss rows.csv --sae s=sae --feature 2 --feature 0 --alphas 3,9 --op clamp --out grid")
    assert_folder_is("grid", client.loss(PROMPTS, sae=sae, features=[2, 0], alphas=[3, 9], op="clamp"))
    run("sweep rows.csv --choices a,b --sae t=sae --sae s=sae --features-of s --feature 2 --alphas 3 --out swept")
    assert_folder_is("swept", client.sweep(PROMPTS, ["a", "b"], sae=sae, features=[2], alphas=[3]))
    for flags, cause in [("", "needs an SAE; give --sae"), ("--sae t=sae --sae s=sae", "t, s; give --features-of")]:
        with pytest.raises(sl.SteerlineError, match=cause):
            run(f"loss rows.csv --feature 2 --alphas 3 --out refused {flags}")

    calibrate = "calibrate rows.csv --sae s=sae --label-column cat --positions 1: --false-alarm-rate 0.5 --monitor"
    printed = run(calibrate, '{"sae": "s", "feature": 2}').splitlines()[-1]
    labels = [row["cat"] for row in ROWS]
    expected = client.calibrate(PROMPTS, labels, sl.Monitor(sae=sae, feature=2), positions="1:", false_alarm_rate=0.5)
    assert json.loads(printed) == {"sae": "s", "feature": 2, "above": pytest.approx(expected.monitor.above, abs=1e-4)}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('{"case": "a", "steers": []}\n{"case": "a", "steers": []}', "line 2: an earlier case is named 'a'"),
        ('{"case": "a", "steers": [{"vector": "v"}]}', "line 1: a steer is an object"),
        ('{"case": "a", "steers": [{"vector": "v", "layers": [1], "alhpa": 2}]}', "no field 'alhpa'"),
        ('{"case": "a", "steers": []}\n{"case": "b", "steer": []}', "line 2: steers must be a list"),
        ('{"name": "a", "steers": []}', "no column 'case'"),
        ('{"case": "a", "steers": [{"vector": "v", "layers": [1], "alpha": null}]}', "line 1: alpha must be a finite"),
    ],
)
def test_a_file_of_cases_that_is_wrong_is_refused_with_its_line(lines, cause, tmp_path):
    (tmp_path / "cases.jsonl").write_text(lines)
    with pytest.raises(sl.SteerlineError, match=cause):
        sl.read_cases(tmp_path / "cases.jsonl")


def test_cases_that_polars_wrote_have_only_their_own_fields(tmp_path):
    steers = [{"vector": "v", "layers": [1], "alpha": 2.0}, {"vector": "w", "layers": [2], "op": "project_out"}]
    table = pl.DataFrame([{"case": "a", "steers": [{"alpha": None, "op": None} | steer for steer in steers]}])
    table.write_ndjson(tmp_path / "cases.jsonl")
    table.write_parquet(tmp_path / "cases.parquet")
    for name in ("cases.jsonl", "cases.parquet"):
        assert sl.read_cases(tmp_path / name) == {"a": [sl.Steer(**steer) for steer in steers]}
