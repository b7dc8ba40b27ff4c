"""The commands for attention, direct effects and estimated patches, each against the SDK."""

import json
from pathlib import Path

import polars as pl
import polars.testing
import pytest

import steerline as sl
from support.forked import forked_server

PETS = ["cat", "dog", "mat"]
TEXTS = [f"the {pet} sat on" for pet in PETS]
SOURCES = ["the ran sat on"] * len(PETS)
PROMPTS = [sl.Prompt(text, spans={"pet": pet}) for text, pet in zip(TEXTS, PETS, strict=True)]
STEER = {"vector": "held", "layers": [1], "alpha": 0.1}
PATCH = "patch rows.csv --source-column other --choices 1,2 --out out"


@pytest.fixture
def offline(invoke, tmp_path, monkeypatch):
    """Runs a line, and any further arguments, in a folder that holds rows.csv."""
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"text": TEXTS, "other": SOURCES, "pet": PETS}).write_csv("rows.csv")
    return lambda line, *more: invoke(*line.split(), *more)


@pytest.fixture
def run(offline, server):
    return lambda line, *more: offline(line, *more, "--server", server.address)


def assert_out_is(frame):
    pl.testing.assert_frame_equal(sl.load("out").scan().collect(), frame, abs_tol=1e-4)


def test_attention_to_a_span_under_a_steer(run, offline, client):
    line = "attention rows.csv --layers 2-3 --heads 1,3 --span pet --keys @pet --keep pet --show-tokens --out out"
    printed = run(line, "--steer", json.dumps(STEER))
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("*")] == ["2", "4"]
    options = {"steers": [sl.Steer(**STEER)], "labels": {"pet": PETS}}
    expected = client.attention(PROMPTS, layers=[2, 3], heads=[1, 3], keys="@pet", **options)
    assert_out_is(expected)
    assert f"{sl.summary(expected)['weight'][0]:.4f}" in offline("show out --plot out.png")
    assert Path("out.png").exists()


def test_a_token_cannot_command_the_terminal_or_the_figure(run, offline):
    run("attention --positions all --layers 0 --out out --prompt", "\x1b\x1b$")
    shown = offline("show out --plot out.svg")
    assert "\x1b" not in shown
    assert r"\x1b" in shown
    assert r"1: \x1b" in Path("out.svg").read_text()


def test_logit_attribution_and_the_sum_that_show_prints(run, offline, client):
    run("logit-attribution rows.csv --choices 1,2 --out out --steer", json.dumps(STEER))
    expected = client.logit_attribution(TEXTS, ["1", "2"], steers=[sl.Steer(**STEER)])
    assert_out_is(expected)
    assert f"sum to {expected['effect'].sum() / len(TEXTS):.4f}" in offline("show out --plot out.png")


def test_an_estimated_patch_of_keys_on_two_replicas(offline, client, server, tiny_model, monkeypatch):
    monkeypatch.setattr("steerline.runner.shard_size._SHARD_ESTIMATES", 1)
    with forked_server(tiny_model(), "--vectors", server.log.with_name("held.safetensors")) as replica:
        servers = ["--server", server.address, "--server", replica.address]
        printed = offline(f"{PATCH} --site k --by layer,head --method integrated --verify 4", *servers)
    assert printed.index("Estimating: 3/3") < printed.index("Verifying: 3/3")
    assert_out_is(client.patch(TEXTS, SOURCES, ["1", "2"], site="k", by="layer,head", method="integrated", verify=4))
    assert str(sl.agreement(sl.load("out"))) in offline("show out --plot out.png")


def test_cells_are_typed_as_names_with_heads(run, client):
    run(f"{PATCH} --cells movers=1.0,2.3 --cells", "a=b=3.1, 0.2")
    cells = {"movers": [(1, 0), (2, 3)], "a=b": [(3, 1), (0, 2)]}
    assert_out_is(client.patch(TEXTS, SOURCES, ["1", "2"], cells=cells))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cells 1.0,2.3", "takes NAME=LAYER.HEAD"),
        ("--cells a=1.0,2", "takes NAME=LAYER.HEAD"),
        ("--cells a=1.0 --cells a=2.0", "two of --cells are named 'a'"),
        ("--verify 5", "the method 'exact' makes none"),
    ],
)
def test_a_mistake_is_refused_before_a_model_is_needed(offline, flags, message):
    with pytest.raises(sl.SteerlineError, match=message):
        offline(f"{PATCH} {flags}")
