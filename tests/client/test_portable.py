"""`export` and `bake` from end to end, on the tiny Llama."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import steerline as sl
from steerline.portable import baking
from steerline.portable.new_folder import new_folder
from support.forked import forked_client
from support.random_saes import random_sae
from support.reference import Reference

PROMPTS = ["the cat sat on the", "Is it so? Yes or No", "rating"]
IDS = [0, 40, 41, 42, 300, 7, 99]
SAE = random_sae("resid_post", 1, 64, name="sae")
NEURONS = sl.Vectors({"n": np.random.default_rng(1).normal(size=(4, 96))})


@pytest.fixture(autouse=True)
def quick_launches(monkeypatch):
    """tests/cli/test_take_away_commands.py launches the baked model in the usual way."""
    monkeypatch.setattr(baking, "launch", lambda folder, **options: forked_client(folder))


@pytest.fixture
def export(client, vectors, tmp_path):
    def export_steers(*steers, out=tmp_path / "control.gguf", **options):
        return sl.export(client, steers, out=out, **{"vectors": vectors, "prompts": PROMPTS} | options)

    return export_steers


@pytest.fixture
def bake(client, vectors, tmp_path):
    def bake_steers(*steers, out=tmp_path / "baked", **options):
        return sl.bake(client, steers, out=out, **{"vectors": [vectors, NEURONS], "prompts": PROMPTS} | options)

    return bake_steers


def rows_in(result):
    return sl.Vectors.load(result.path)["control"]


def replies_of(client, steers, vectors, prompts=PROMPTS):
    """Returns the rows of the replies that are measured."""
    sampling = {"max_tokens": 40, "temperature": 0.7, "seed": 0}
    return client.complete(prompts, cases={"steered": steers}, vectors=vectors, **sampling).to_dicts()


def reference_pass(reference, reply, steers, vectors):
    return reference.run(reply["prompt_ids"] + reply["token_ids"], len(reply["prompt_ids"]), steers, vectors)


def reference_logprobs(reference, replies, steers=(), vectors=None):
    logprobs = []
    for reply in replies:
        predictions = reference_pass(reference, reply, steers, vectors).logprobs[len(reply["prompt_ids"]) - 1 :]
        logprobs += [predictions[place, token] for place, token in enumerate(reply["token_ids"])]
    return np.array(logprobs)


def test_a_control_vector_has_only_the_steered_layers_with_their_doses(export, vectors):
    steers = [
        sl.Steer("a", [1], alpha=0.5),
        sl.Steer("b", [1], alpha=-2, from_layer=0, site="mlp_out"),
        sl.Steer("a", [3], alpha=0.25, site="resid_pre"),
        sl.Steer(sae=SAE, feature=3, alpha=4),
    ]
    result = export(*steers)
    expected = np.zeros((3, 64))
    expected[1] = 0.5 * vectors["a"][1] - 2 * vectors["b"][0] + 4 * SAE.weights["w_dec"][3]
    expected[2] = 0.25 * vectors["a"][3]
    np.testing.assert_allclose(rows_in(result), expected, atol=1e-6)
    assert result.kept == pytest.approx(1, abs=1e-4)
    assert result.differences == []
    metadata = sl.Vectors.load(result.path).metadata
    assert (metadata["model_hint"], metadata["architecture"]) == ("llama", "llama")
    assert json.loads(metadata["export"])["kept"] == result.kept


def test_a_relative_dose_becomes_absolute_by_the_norms_that_the_live_steer_meets(export, client, reference, vectors):
    steer = sl.Steer("a", [1, 2], alpha=0.8, scale="relative")
    result = export(steer, min_kept=0)
    steered = [reply for reply in replies_of(client, [steer], vectors) if reply["case"]]
    for layer, earlier in {1: [], 2: [replace(steer, layers=[1])]}.items():
        states = [
            reference_pass(reference, reply, earlier, vectors).states[layer, len(reply["prompt_ids"]) :]
            for reply in steered
        ]
        norm = np.median(np.linalg.norm(np.concatenate(states), axis=1))
        unit = vectors["a"][layer] / np.linalg.norm(vectors["a"][layer])
        np.testing.assert_allclose(rows_in(result)[layer], 0.8 * norm * unit, rtol=1e-3)
    assert "Its dose is absolute" in str(result)


@pytest.mark.parametrize("positions", ["answer", "-3:,answer"])
def test_the_share_kept_is_that_of_the_steer_as_it_generates(positions, export, client, reference, vectors):
    steer = sl.Steer("a", [1], alpha=0.5, positions=positions)
    result = export(steer, min_kept=0)
    replies = replies_of(client, [steer], vectors)
    unsteered = reference_logprobs(reference, replies)
    live = reference_logprobs(reference, replies, [steer], vectors)
    everywhere = reference_logprobs(reference, replies, [replace(steer, positions="all")], vectors)
    kept = 1 - np.abs(everywhere - live).sum() / np.abs(unsteered - live).sum()
    assert 0 < kept < 0.99
    assert result.kept == pytest.approx(kept, abs=1e-3)
    assert result.kept_low < result.kept < result.kept_high
    assert result.effect == pytest.approx(np.abs(unsteered - live).mean(), abs=1e-3)
    assert f"keeps {result.kept:.1%}" in str(result)
    assert f"at every position, and the live steer at {positions!r}" in str(result)


def test_a_steer_at_the_reply_is_measured_from_the_prefill_on(export):
    prompts = [sl.Prompt(messages=[{"role": "user", "content": "Is it so?"}], prefill="Yes the cat sat on the mat")]
    kept = {}
    for positions in ("reply", "answer"):
        result = export(sl.Steer("a", [1], alpha=0.5, positions=positions), prompts=prompts, min_kept=0)
        kept[positions] = result.kept
        result.path.unlink()
    assert kept["reply"] > kept["answer"] + 0.01


def test_an_addition_at_layer_0_moves_up_and_says_so(export, vectors):
    result = export(sl.Steer("b", [0, 1]), min_kept=0)
    np.testing.assert_allclose(rows_in(result)[1], vectors["b"][0] + vectors["b"][1], atol=1e-6)
    assert result.kept < 0.99
    assert "below layer 1" in str(result)


def test_a_baked_model_equals_the_hooks_for_every_op_that_is_exact(bake, tiny_model, reference, vectors):
    steers = [
        sl.Steer(("a", "b"), [0], op="project_out", site="resid_pre"),
        sl.Steer("b", [0, 2], alpha=2),
        sl.Steer("b", [2], site="resid_pre"),
        sl.Steer("b", [3], site="resid_mid"),
        sl.Steer(None, [1], op="zero", site="heads", heads=[0]),
        sl.Steer("b", [1], site="heads", heads=[0, 3], alpha=3),
        sl.Steer("a", [1], op="project_out", site="heads", heads=[2, 3], alpha=0.7),
        sl.Steer("b", [2], op="replace", site="heads", heads=[1]),
        sl.Steer("a", [2], op="clamp", alpha=2, site="attn_out"),
        sl.Steer("n", [1], op="clamp", alpha=1, site="neurons"),
        sl.Steer("a", [1], op="project_out", site="mlp_out", from_layer=0),
        sl.Steer("b", [3], op="replace", site="mlp_out"),
    ]
    result = bake(*steers)
    expected = reference.run(IDS, len(IDS), steers, {**vectors, **NEURONS}).logprobs
    np.testing.assert_allclose(Reference(result.path).run(IDS, len(IDS)).logprobs, expected, atol=1e-3, rtol=0)
    assert result.kept == pytest.approx(1, abs=1e-4)
    assert result.differences == []

    record = json.loads((result.path / "steerline_bake.json").read_text())
    assert record["model"] == str(tiny_model())
    assert [steer["op"] for steer in record["steers"]] == [steer.op for steer in steers]
    assert record["config_changes"] == {"mlp_bias": True, "attention_bias": True}
    assert record["kept"] == result.kept
    assert [path.name for path in result.path.parent.iterdir()] == ["baked"]


def test_a_bake_that_keeps_too_little_is_refused_and_leaves_nothing(bake, tmp_path):
    (tmp_path / "baked").mkdir()
    with pytest.raises(sl.SteerlineError, match=r"(?s)would keep .* 99% is needed.*not out of the whole stream"):
        bake(sl.Steer("a", [2], op="project_out"), min_kept=0.99)
    assert list(tmp_path.rglob("*")) == [tmp_path / "baked"]


def test_an_export_that_keeps_too_little_is_refused_by_default(export, tmp_path):
    with pytest.raises(sl.SteerlineError, match="is needed, so nothing is written"):
        export(sl.Steer("a", [0], alpha=0.1, site="resid_pre"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", [sl.export, sl.bake])
@pytest.mark.parametrize(
    ("steers", "options", "reason"),
    [
        ([sl.Steer("a", [1], when={"vector": "a", "above": 0})], {}, "it has a gate"),
        ([sl.Steer("a", [1], positions="@subject,answer")], {}, "the span @subject"),
        ([sl.Steer("a", [1]), sl.Steer("a", [1], positions="last")], {}, "steer 1 .* 'last', end with the prompt"),
        ([sl.Steer(sae=SAE, feature=1, op="clamp")], {}, "runs the SAE on every token"),
        ([], {}, "there is no steer"),
        ([sl.Steer("a", [1])], {"min_kept": 80}, "a share of at most 1"),
        ([sl.Steer("a", [1])], {"prompts": [sl.Prompt("a", steers=[sl.Steer("a", [1])])]}, "steers of its own"),
    ],
)
def test_what_no_model_could_express_is_refused_before_one_loads(function, steers, options, reason, tmp_path):
    with pytest.raises(sl.SteerlineError, match=reason):
        function(tmp_path / "no model", steers, out=tmp_path / "out.gguf", **options)


@pytest.mark.parametrize(
    ("steer", "reason"),
    [
        (sl.Steer("a", [1], op="project_out"), "can only add"),
        (sl.Steer("a", [1], site="heads"), "acts on the heads"),
        (sl.Steer("a", [1], site="q"), "at the site 'q' can be neither exported nor baked; serve it"),
        (sl.Steer("a", [1], alpha=0), "too little to measure"),
        (sl.Steer("missing", [1]), "vector 'missing' is unknown"),
        (sl.Steer("held", [1]), "only the server has the vector 'held'"),
    ],
)
def test_export_refuses_with_the_reason(steer, reason, export):
    with pytest.raises(sl.SteerlineError, match=reason):
        export(steer)


def test_bake_refuses_before_it_generates(bake):
    with pytest.raises(sl.SteerlineError, match="at the site 'v' can be neither exported nor baked"):
        bake(sl.Steer(layers=[1], site="v", heads=[1], op="zero"))
    stages = []
    refused = {"zero or replace the whole stream": sl.Steer(None, [1], op="zero")}
    refused["the embeddings have no bias"] = sl.Steer("a", [0], site="resid_pre")
    for reason, steer in refused.items():
        with pytest.raises(sl.SteerlineError, match=reason):
            bake(steer, progress=lambda stage, done, total: stages.append(stage))
    assert not stages


def test_nothing_is_written_over_or_into_the_source(bake, export, tiny_model, tmp_path):
    steer = sl.Steer("a", [1])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/.notes").write_text("mine")
    (tmp_path / "model.gguf").write_text("mine")
    (tmp_path / "link").symlink_to(tiny_model())
    source_files = set(tiny_model().iterdir())
    reasons = {
        tmp_path / "mine": r"holds something \(.notes\)",
        tmp_path / "mine/.notes": "is a file; choose",
        tmp_path / "mine/.notes/baked": r"cannot write .*\.notes is a file",
        tmp_path / "new.gguf": "for a control vector, export",
        tiny_model(): "holds something",
        tmp_path / "link/steered": "lies in the model's own folder",
    }
    for out, reason in reasons.items():
        with pytest.raises(sl.SteerlineError, match=reason):
            bake(steer, out=out)
    with pytest.raises(sl.SteerlineError, match="exists; delete it"):
        export(steer, out=tmp_path / "model.gguf")
    with pytest.raises(sl.SteerlineError, match=r"\.notes is a file"):
        export(steer, out=tmp_path / "mine/.notes/control.gguf")
    assert set(tiny_model().iterdir()) == source_files
    assert (tmp_path / "mine/.notes").read_text() == (tmp_path / "model.gguf").read_text() == "mine"


def test_a_killed_writer_leaves_no_folder_and_the_next_clears_up_after_it(tmp_path):
    program = (
        "import os, pathlib, signal\n"
        "from steerline.portable.new_folder import new_folder\n"
        "with new_folder(pathlib.Path('baked')) as unfinished:\n"
        "    (unfinished / 'half').touch()\n"
        "    os.kill(os.getpid(), signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGKILL
    assert not (tmp_path / "baked").exists()
    with new_folder(tmp_path / "baked") as unfinished:
        (unfinished / "whole").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "baked", tmp_path / "baked/whole"]


def test_a_folder_that_is_filled_meanwhile_is_kept(tmp_path):
    with pytest.raises(sl.SteerlineError, match="cannot write"), new_folder(tmp_path / "baked"):
        (tmp_path / "baked").mkdir()
        (tmp_path / "baked/mine").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "baked", tmp_path / "baked/mine"]
