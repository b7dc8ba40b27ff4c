"""`steerline study`, end to end on the tiny model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import yaml
from typer.testing import CliRunner

import steerline as sl
from steerline.studies.model_work import label_choices
from steerline_analysis.run.jobs import rate_job, read_jobs
from steerline_analysis.study.data import load_study
from steerline_cli.commands.study import app
from steerline_data.errors import SteerlineError
from support.serving import COMMAND

pytestmark = pytest.mark.filterwarnings("ignore::steerline_data.errors.LowMassWarning")


def study_command(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, server):
    """A new study, edited as a user would, and its quick run."""
    folder = tmp_path_factory.mktemp("study")
    study_command("new", folder / "mine")
    spec = yaml.safe_load((folder / "mine/study.yaml").read_text())
    spec["quick"] = {"pairs": 10, "families": 6}
    # With one factor and the laxest rule, even a random model has a layer that qualifies, so the controls run too.
    spec["placebos"].append(spec["factors"].pop())
    spec["vignettes"]["truth"] = [{"when": {"responsibility": 1}, "value": 5}, {"value": 1}]
    spec["settings"] |= {"filter": "none", "best_layer": "largest"}
    del spec["theory"]
    (folder / "mine/study.yaml").write_text(yaml.safe_dump(spec))
    result = study_command("run", folder / "mine", "--quick", "--server", server.address, "--out", folder / "run")
    return folder / "run", result


def test_a_run_announces_its_size_and_prints_all_four_phases(finished):
    _, result = finished
    assert f"{(7 + 2) * 10 * 2 + 2 * 6 * 8 + 2 * 3 * 2} prompts" in result.stderr
    assert "Testing the chosen layer" in result.stderr
    for heading in (
        "What cannot",
        "Manipulation checks",
        "Phase I:",
        "Phase II:",
        "Phase III:",
        "Phase IV:",
        "9. inconclusive",
        "report.html",
    ):
        assert heading in result.stdout


def test_the_stored_findings_agree_with_direct_calls_to_the_model(finished, client):
    run, _ = finished
    study, vectors = load_study(run / "study.yaml"), sl.Vectors.load(run / "directions.safetensors")
    states = client.capture(read_jobs(study)["harm"].prompts).to_numpy()
    mean = (states[0::2] - states[1::2]).mean(axis=0)
    assert np.allclose(vectors["harm"], mean / np.linalg.norm(mean, axis=1, keepdims=True), atol=1e-3)

    job, vignettes = rate_job(study), pl.read_parquet(run / "tables/vignettes.parquet")
    sets = vignettes.select(pl.when("steered").then("set")).to_series()
    steering = pl.read_parquet(run / "tables/steering.parquet").filter(concept="harm", layer=1)
    for kind, members, fields in (
        ("amplify", "low", {"alpha": 0.15, "scale": "relative"}),
        ("suppress", "high", {"alpha": -0.15, "scale": "relative"}),
        ("knockout", "high", {"op": "project_out"}),
    ):
        prompts = [prompt for prompt, name in zip(job.prompts, sets, strict=True) if name == members]
        steer = sl.Steer("harm.pure", layers=[1], positions="last", **fields)
        after = client.score(prompts, job.choices, steers=[steer], vectors=vectors)["expected"]
        shift = (after - client.score(prompts, job.choices)["expected"]).mean()
        assert abs(shift) > 1e-3
        assert steering.filter(intervention=kind)["delta"].item() == pytest.approx(shift, abs=1e-4)


def test_the_controls_agree_with_direct_calls_to_the_model(finished, client):
    run, _ = finished
    study, vectors = load_study(run / "study.yaml"), sl.Vectors.load(run / "directions.safetensors")
    table = pl.read_parquet(run / "tables/specificity.parquet").filter(question="hunger")
    layer, held_out = (
        table["layer"][0],
        pl.read_parquet(run / "tables/vignettes.parquet").filter("steered", half="test"),
    )
    question = study.spec.control_questions[0].question
    sets = {
        name: [
            sl.Prompt(
                messages=[{"role": "user", "content": question.format(text=text, low=1, high=5)}],
                prefill="Hunger rating: ",
            )
            for text in held_out.filter(set=name)["text"]
        ]
        for name in ("low", "high")
    }
    mean = client.capture(sets["low"] + sets["high"], layers=[layer], project=["harm.pure"], vectors=vectors).to_numpy()
    for vector, kind, members, fields in (
        ("noise", "amplify", "low", {"alpha": 0.15, "scale": "relative"}),
        ("harm.pure", "mean_knockout", "high", {"op": "clamp", "alpha": float(mean.mean())}),
    ):
        steer = sl.Steer(vector, layers=[layer], positions="last", **fields)
        before, after = client.sweep(sets[members], list("12345"), vectors, cases={"it": [steer]}).partition_by("case")
        stored = table.filter(concept=vector.removesuffix(".pure"), intervention=kind)["delta"].item()
        assert abs(stored) > 1e-4
        assert stored == pytest.approx((after["expected"] - before["expected"]).mean(), abs=1e-5)

    pairs = [(pair.cells["positive"], pair.cells["negative"]) for pair in study.pairs["guilt"]]
    assert np.allclose(vectors["guilt.story"], client.extract(pairs, pool="mean", unit=True)["direction"], atol=1e-3)
    lens = pl.read_parquet(run / "tables/lens.parquet").filter(vector="harm.pure")
    assert lens["promotes"].equals(client.lens(vectors, 5).filter(vector="harm.pure")["top_tokens"])


def test_a_broken_run_resumes_a_new_dose_repeats_only_sweeps_and_the_two_compare(finished, server, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "again")
    next((run / "activations/harm").glob("*.parquet")).unlink()
    untouched = {path: path.stat().st_mtime_ns for path in run.glob("activations/*/*.parquet")}
    result = study_command("run", run / "study.yaml", "--alpha", 0.3, "--server", server.address, "--out", run)
    assert "12 of its 13 jobs are already done" in result.stderr
    assert untouched == {path: path.stat().st_mtime_ns for path in untouched}
    assert json.loads((run / "summary.json").read_bytes())["settings"]["dose"]["alpha"] == 0.3
    assert (run / "superseded/study/report.html").read_bytes() == (finished[0] / "report.html").read_bytes()

    compared = study_command("compare", finished[0], run, "--out", tmp_path / "both")
    assert "(again)" in compared.stdout
    assert "differ in their settings" in compared.stdout
    assert (tmp_path / "both/comparison.html").exists()


def test_analyze_rebuilds_the_same_findings_without_torch_or_grpc(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "moved", ignore=shutil.ignore_patterns("tables", "figures", "*.html"))
    (run / "summary.json").unlink()
    command = [sys.executable, "-X", "importtime", COMMAND, "study", "analyze", run]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"polars", "torch", "transformers", "grpc"} == {"polars"}
    rebuilt, original = (json.loads((folder / "summary.json").read_bytes()) for folder in (run, finished[0]))
    assert (rebuilt["findings"], rebuilt["claims"]) == (original["findings"], original["claims"])


def test_no_spelling_of_a_label_moves_the_last_token(finished, client):
    job = read_jobs(load_study(finished[0] / "study.yaml"))["season"]
    choices = label_choices(client, job)
    assert {choice.strip().lower() for choice in choices} == {"spring", "autumn"}
    assert [t.count for t in client.tokenize(job.prompts, choices)] == [t.count for t in client.tokenize(job.prompts)]


def test_check_passes_a_new_study_and_fails_a_broken_one_and_new_overwrites_nothing(tmp_path):
    study_command("new", tmp_path)
    assert study_command("check", tmp_path, "--strict").exit_code == 0
    with (tmp_path / "pairs/harm.csv").open("a") as file:
        file.write("extra,home,Only one side.,\n")
    result = study_command("check", tmp_path)
    assert result.exit_code == 1
    assert "harm.csv, line 42: missing text in negative" in result.stdout
    with pytest.raises(SteerlineError, match="not empty"):
        study_command("new", tmp_path)
