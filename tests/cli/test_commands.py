"""The commands as processes of their own, as a user runs them."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import steerline as sl
from conformance.scores import TEXTS
from steerline.extraction import Contrast
from steerline_cli.flags.capture import CaptureFlags
from steerline_cli.flags.contrast import read_contrast
from steerline_cli.flags.prompts import PromptFlags
from steerline_cli.flags.sampling import SamplingFlags
from steerline_data.generating import Sampling
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.specs import CaptureSpec
from support.reference import assert_scores_equal, assert_states_equal
from support.serving import metric


@pytest.fixture
def run(steerline, server):
    """Runs the real command on the tests' server, and returns the process, which must succeed."""

    def succeeding(*args):
        result = steerline(*args, "--server", server.address)
        assert result.returncode == 0, result.stderr
        return result

    return succeeding


@pytest.fixture
def prompts(tmp_path):
    """The arguments that read TEXTS from a CSV file."""
    frame = pl.DataFrame({"id": ["007", "b", "c"], "statement": TEXTS, "label": [1, 0, 1]})
    frame.write_csv(tmp_path / "p.csv", line_terminator="\r\n")
    return [tmp_path / "p.csv", "--text-column", "statement"]


def test_score_steers_prints_and_writes(run, prompts, reference, vectors, tmp_path):
    vectors.save(tmp_path / "v.safetensors")
    steer = {"vector": "a", "layers": "0,2-3", "alpha": 0.5, "positions": "-2"}
    flags = ["--choices", " Yes, No", "--vectors", tmp_path / "v.safetensors", "--steer", json.dumps(steer)]
    run("score", *prompts, *flags, "--keep", "label", "--out", tmp_path / "s.parquet")
    row = pl.read_parquet(tmp_path / "s.parquet").row(0, named=True)
    assert (row["id"], row["label"]) == ("007", 1)
    assert_scores_equal(row, reference.logprobs(TEXTS[0], [" Yes", " No"], [sl.Steer(**steer)], vectors))
    printed = run("score", *prompts, *flags, "--show-tokens").stdout
    assert f"{row['probs'][0]:.4f}" in printed
    [starred] = [line for line in printed.splitlines() if line.startswith("*")]
    assert starred.split()[-1] == "Answer'"


def test_rows_may_bring_their_own_messages_choices_and_values(run, reference, tmp_path):
    rows = [
        {"text": "Is it so?", "prefill": "(", "choices": ["A", "B"], "values": [1, 0]},
        {
            "messages": [{"role": "user", "content": "Is it so?"}],
            "prefill": "(",
            "choices": ["A", "B"],
            "values": [0, 1],
        },
        {"token_ids": [5, 6]},
    ]
    (tmp_path / "ab.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("score", tmp_path / "ab.jsonl", "--chat", "--choices", "1,2", "--out", tmp_path / "s.parquet")
    first, second, third = pl.read_parquet(tmp_path / "s.parquet").to_dicts()
    assert first["expected"] == pytest.approx(1 - second["expected"]) == first["probs"][0]
    assert_scores_equal(third, reference.logprobs([5, 6], ["1", "2"]))


def test_sweep_says_its_size_and_has_a_steers_defaults(run, prompts, tmp_path):
    result = run("sweep", *prompts, "--choices", "1,2", "--alphas=-1,1", "--out", tmp_path / "out")
    assert "= 15 scores" in result.stderr
    results = sl.load(tmp_path / "out")
    assert [results.manifest.request[key] for key in ("op", "scale", "positions")] == ["add", "absolute", "all"]
    columns = "row id vector layer op scale alpha probs expected logprobs mass case site kl".split()  # noqa: SIM905
    table = results.scan().collect()
    assert table.columns == columns
    assert len(table) == 15


def test_a_sweep_without_logprobs_has_them_only_on_its_baseline(run, prompts, tmp_path):
    run("sweep", *prompts, "--choices", "1,2", "--alphas=1", "--no-logprobs", "--out", tmp_path / "out")
    rows = sl.load(tmp_path / "out").scan().collect()
    assert rows["mass"].is_null().to_list() == rows["logprobs"].is_null().to_list()
    assert rows["mass"].is_null().to_list() == rows["vector"].is_not_null().to_list()


def test_dump_defaults_to_the_last_token_of_every_layer_and_can_stop_at_a_total(
    run, prompts, reference, server, tmp_path
):
    run("dump", *prompts, "--out", tmp_path / "out")
    assert_states_equal(sl.load(tmp_path / "out").to_numpy()[1], reference.states(TEXTS[1])[:, -1])
    just_past_the_first = len(reference.encode(TEXTS[0])) + 1
    run("dump", *prompts, "--limit-tokens", just_past_the_first, "--keep", "label", "--server-out", "two")
    assert sl.load(server.data_dir / "two").scan().collect()["label"].to_list() == [1] * 4 + [0] * 4


def held_out_accuracy(contrast, states):
    return np.array([of_layer.score for of_layer in contrast.held_out_scores(states)])


def test_extract_writes_the_mean_difference_from_pairs_labels_or_two_files(run, steerline, last_states, tmp_path):
    cats = [f"{number} the cat" for number in range(10)]
    dogs = [f"{number} the dog" for number in range(10)]
    pl.DataFrame({"positive": cats, "negative": dogs}).write_csv(tmp_path / "pairs.csv")
    pl.DataFrame({"text": dogs + cats, "side": [False] * 10 + [True] * 10}).write_parquet(tmp_path / "sides.parquet")
    (tmp_path / "cats.json").write_text(json.dumps(cats))
    (tmp_path / "dogs.txt").write_text("\n".join(dogs))
    difference = (last_states(cats) - last_states(dogs)).mean(axis=0)
    unit_difference = difference / np.linalg.norm(difference, axis=1, keepdims=True)
    out = tmp_path / "pet.safetensors"
    for inputs, expected in (
        ([tmp_path / "pairs.csv"], difference),
        ([tmp_path / "sides.parquet", "--label-column", "side"], difference),
        ([tmp_path / "cats.json", tmp_path / "dogs.txt", "--unit"], unit_difference),
    ):
        _, *table, _ = run("vectors", "extract", *inputs, "--out", out).stdout.splitlines()
        assert [line.split()[0] for line in table] == ["layer", "0", "1", "2", "3"]
        assert_states_equal(sl.Vectors.load(out)["pet"], expected)
    assert "pet: layers 0-3, norm 1 to 1" in steerline("vectors", "show", out).stdout


def test_twins_on_opposite_sides_stay_in_one_fold_by_their_texts_or_by_their_group(tmp_path):
    rows = np.arange(200)
    path = tmp_path / "twins.csv"
    rng = np.random.default_rng(0)
    shared_by_twins = rng.normal(size=(100, 8, 400)).repeat(2, axis=0)  # [prompts, layers, hidden]
    states = (shared_by_twins + rng.normal(size=(200, 8, 400)) / 3).astype(np.float32)
    subjects = [rng.bytes(8).hex() for _ in range(100)]
    texts = [f"{subject} is {answer}" for subject in subjects for answer in ("hot", "cold")]
    pl.DataFrame({"text": texts, "side": rows % 2, "pair": rows // 2, "alone": rows}).write_csv(path)

    def accuracy(group_column):
        contrast = read_contrast(path, None, PromptFormat(), label_column="side", group_column=group_column)
        return held_out_accuracy(contrast, states)

    together = accuracy("pair")
    assert accuracy("alone").mean() < 0.3
    assert 0.45 < together.mean() < 0.55
    np.testing.assert_equal(accuracy(None), together)
    with pytest.raises(sl.SteerlineError, match="--group-column goes with --label-column"):
        read_contrast(path, path, PromptFormat(), group_column="pair")


def test_held_out_accuracy_finds_a_planted_direction_and_is_chance_on_noise_even_when_texts_repeat():
    noise = np.random.default_rng(0).normal(size=(100, 8, 400)).astype(np.float32)  # [prompts, layers, hidden]
    states = np.concatenate([noise, noise])
    prompts = [sl.Prompt(str(row % 100)) for row in range(200)]
    for paired in (True, False):
        contrast = Contrast(prompts, np.arange(200) % 2 == 0, paired)
        assert 0.4 < held_out_accuracy(contrast, states).mean() < 0.6
        planted = states + 50 + contrast.positive[:, None, None]
        assert (held_out_accuracy(contrast, planted) == 1).all()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["score", "missing.csv"], "missing.csv: no such file"),
        (["score", "{csv}"], "name the one that holds the prompts with --text-column"),
        (["score", "{txt}"], "give either --model MODEL or --server"),
        (["score", "{txt}", "--steer", '{"vector": "v", "layers": [1], "aplha": 2}'], "no field 'aplha'"),
        (["score", "{txt}", "--choices", "1,2", "--server", "127.0.0.1:{closed}"], "cannot reach a server"),
        (["sweep", "{txt}", "--alphas", "big", "--out", "x"], "--alphas takes numbers"),
        (["dump", "{txt}", "--layers", "9-3", "--out", "x"], "layers '9-3' is not understood"),
        (["serve", "any", "--port", "{taken}"], "choose another --port"),
    ],
)
@pytest.mark.usefixtures("prompts")
def test_a_mistake_gets_one_clear_line(steerline, server, closed_port, tmp_path, args, message):
    (tmp_path / "p.txt").write_text("a")
    _, taken_port = server.address.split(":")
    placeholders = {
        "{csv}": tmp_path / "p.csv",
        "{txt}": tmp_path / "p.txt",
        "{taken}": taken_port,
        "{closed}": closed_port,
    }
    for name, value in placeholders.items():
        args = [arg.replace(name, str(value)) for arg in args]
    result = steerline(*args)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert message in line


def test_help_loads_no_heavy_library():
    script = "import sys, steerline_cli.main; assert not {'numpy', 'pyarrow', 'grpc', 'pydantic'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_flags_of_sampling_and_capture_have_the_sdks_names_and_defaults():
    settings = {field.name for field in dataclasses.fields(Sampling)}
    assert {field.name for field in dataclasses.fields(SamplingFlags)} == settings - {"logprobs"}
    assert SamplingFlags().read() == Sampling()
    assert CaptureFlags().spec(PromptFlags()) == CaptureSpec()


def test_generate_writes_prints_and_compares(run, client, prompts, tmp_path):
    steer = {"vector": "held", "layers": [2], "alpha": 3}
    monitor = {"vector": "held", "layer": 1}
    flags = ["--steer", json.dumps(steer), "--monitor", json.dumps(monitor), "--seed", 5, "--max-tokens", 8]
    run("generate", *prompts, *flags, "--keep", "label", "--out", tmp_path / "g.parquet")
    table = pl.read_parquet(tmp_path / "g.parquet")
    of_the_prompt = ["question", "prompt_ids", "prefill_tokens"]
    assert table.columns == ["row", "id", "text", "token_ids", "finish_reason", "readings", *of_the_prompt, "label"]
    seed = Sampling(seed=5).seed_of("row", 1)
    tokens = list(client.generate(TEXTS[1], steers=[sl.Steer(**steer)], seed=seed, max_tokens=8))
    assert table["token_ids"][1].to_list() == [token.token_id for token in tokens]
    assert table["text"][1] == "".join(token.text for token in tokens)
    printed = run("generate", *prompts, *flags, "--compare").stdout
    assert printed.count("steered") == printed.count("held at layer 1") == 3
    assert "\x1b" not in printed
    idle = json.dumps(steer | {"alpha": 0})
    plain = steered = ""
    for line in run("generate", *prompts, "--steer", idle, "--compare").stdout.splitlines():
        if "│" in line:
            _, left, right, _ = line.split("│")
            plain += "".join(left.split())
            steered += "".join(right.split())
    assert plain == steered != ""


def test_calibrate_prints_a_monitor_that_generate_accepts(run, tmp_path):
    texts = [f"{number} the {word}" for number in range(30) for word in ("cat", "dog")]
    pl.DataFrame({"text": texts, "cat": [1, 0] * 30}).write_csv(tmp_path / "texts.csv")
    flags = ["--label-column", "cat", "--positions", "last", "--false-alarm-rate", 0.2]
    result = run("calibrate", tmp_path / "texts.csv", "--monitor", '{"vector": "held", "layer": 1}', *flags)
    assert "AUROC" in result.stderr
    assert sl.Monitor.from_json(result.stdout).above is not None


@pytest.mark.parametrize(("call", "flags"), [("Score", ["--concurrency", 4]), ("Generate", ["--rate", 20])])
def test_bench_reports_the_calls_that_the_server_counted(run, server, call, flags):
    before = metric(server, "requests_total", method=call, outcome="OK")
    printed = run("bench", "--call", call.lower(), *flags, "--seconds", 1, "--max-tokens", 2, "--json").stdout
    figures = json.loads(printed)
    counted = metric(server, "requests_total", method=call, outcome="OK") - before
    assert figures["calls"] == counted - 1  # the call that warms the server is not reported
    assert 0 < figures["p50"] <= figures["p95"] <= figures["p99"] <= figures["seconds"]
