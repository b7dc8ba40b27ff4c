"""`steerline study` and `run_study`, end to end on the tiny model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
import transformers
import yaml
from polars.testing import assert_frame_equal
from tokenizers import processors
from typer.testing import CliRunner

import steerline as sl
from steerline.studies.model_work import label_choices
from steerline_analysis.run.jobs import rate_job, read_jobs
from steerline_analysis.study.contrasts import contrasts_of
from steerline_analysis.study.data import load_study
from steerline_cli.commands.study import app
from steerline_data.errors import SteerlineError
from support.forked import forked_server
from support.planted import MATCHED, write_rows, write_study
from support.serving import COMMAND

pytestmark = pytest.mark.filterwarnings("ignore::steerline_data.errors.LowMassWarning")
PAIRS = 10
FAMILIES = 6


class FinishedRun(NamedTuple):
    study: Path
    folder: Path
    stdout: str
    stderr: str


class RunStopped(Exception):
    """Ends a run from one of its callbacks."""


def study_command(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def read_summary(folder):
    return json.loads((folder / "summary.json").read_bytes())


def read_table(folder, name):
    return pl.read_parquet(folder / f"tables/{name}.parquet")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, server):
    """A new study, edited as a user would, and its quick run by the command."""
    home = tmp_path_factory.mktemp("study")
    study = home / "mine"
    study_command("new", study)
    spec = yaml.safe_load((study / "study.yaml").read_text())
    spec["quick"] = {"pairs": PAIRS, "families": FAMILIES}
    # With one factor and the laxest rule, even a random model has a layer that qualifies, so the controls run too.
    spec["placebos"].append(spec["factors"].pop())
    spec["vignettes"]["truth"] = [{"when": {"responsibility": 1}, "value": 5}, {"value": 1}]
    spec["settings"] |= {"filter": "none", "best_layer": "largest"}
    del spec["theory"]
    (study / "study.yaml").write_text(yaml.safe_dump(spec))
    result = study_command("run", study, "--quick", "--server", server.address, "--out", home / "run")
    return FinishedRun(study, home / "run", result.stdout, result.stderr)


@pytest.fixture
def launches(monkeypatch):
    """Stops `run_study` where it would launch a model, and lists the keywords that it would have launched with."""
    asked = []

    def launch(model, **options):
        asked.append(options)
        raise RunStopped

    monkeypatch.setattr("steerline.client.launch", launch)
    return asked


def test_a_run_announces_its_size_and_prints_a_headline_and_the_verdicts(finished):
    pair_prompts = (7 + 2) * PAIRS * 2  # seven concepts; the target's and the factor's stories are read bare too
    vignette_prompts = 2 * FAMILIES * 8  # each is read and rated
    readout_prompts = 2 * (FAMILIES // 2) * 2  # two readouts of both levels of the factor, in every second family
    prompts = pair_prompts + vignette_prompts + readout_prompts
    assert f"{prompts} prompts" in finished.stderr
    assert f"Reading pairs and vignettes: {prompts}/{prompts} in " in finished.stderr
    assert "Testing the chosen layer" in finished.stderr
    headline, verdicts = finished.stdout.split("Verdicts")
    advice = "it takes 10 families for claims 3 to 5 and 20 families for claims 7, 9 and 10"
    assert advice in " ".join(headline.split())
    assert read_summary(finished.folder)["claims"][9]["verdict"] == "inconclusive"
    assert "The run is too small to decide claims 3, 4, 5, 7, 9 and 10." in verdicts
    assert read_summary(finished.folder)["findings"]["cautions"][0] in " ".join(verdicts.split())
    assert "report.html" in verdicts
    assert len(finished.stdout.split()) < 300
    assert "paper" not in finished.stdout


def test_a_run_from_python_launches_resumes_in_silence_and_leaves_the_commands_files(
    finished, tiny_model, client, tmp_path, capsys
):
    def stop_at_the_first_sweep(line):
        if line.startswith("Steering every layer"):
            raise RunStopped

    def files(folder):
        """Returns the names of a run's files, but for those that hold a hash of vectors, which rounding changes."""
        paths = [path.relative_to(folder) for path in folder.rglob("*")]
        return {path for path in paths if path.parts[0] not in ("sweeps", "lens", "vectors")}

    out = tmp_path / "run"
    reports = []
    with pytest.raises(RunStopped):
        sl.run_study(
            finished.study,
            tiny_model(),
            out=out,
            quick=True,
            log=stop_at_the_first_sweep,
            progress=lambda *report: reports.append(report),
        )
    stage, done, total = reports[-1]
    assert (stage, done) == ("Reading pairs and vignettes", total)
    written = {path: path.stat().st_mtime_ns for path in out.glob("activations/*/*.parquet")}
    assert written

    run = sl.run_study(str(finished.study), client, out=str(out), quick=True)
    assert capsys.readouterr() == ("", "")
    assert client.info().layers == 4  # the caller's client stays open
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert (run.folder, run.report, run.summary) == (out, out / "report.html", read_summary(out))
    assert files(out) == files(finished.folder)
    assert run.summary["sweeps"].keys() == read_summary(finished.folder)["sweeps"].keys()
    for claim in run.claims:
        is_printed = f"{claim['number']}. {claim['verdict']:<15}{claim['claim']}" in finished.stdout
        assert is_printed == (claim["too_few"] is None)
    for name in ("vignettes", "steering", "specificity"):
        assert_frame_equal(read_table(out, name), read_table(finished.folder, name), abs_tol=1e-3, rel_tol=1e-3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"study": "envy"}, "neither a study file nor a shipped study"),
        ({"out": "taken"}, "is not a study's run"),
        ({"alpha": 0}, "alpha must be above 0"),
        ({"alpha": "x"}, "alpha must be above 0, not 'x'"),
        ({"template_options": {"day": object()}}, "template_options"),
        ({"model": None}, "model must be a hub name, a folder, or a client"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(launches, tmp_path, monkeypatch, keywords, message):
    monkeypatch.chdir(tmp_path)
    Path("taken").mkdir()
    Path("taken/notes.txt").touch()
    with pytest.raises(SteerlineError, match=message):
        sl.run_study(**{"study": "guilt", "model": "our/model", "out": "run", "quick": True} | keywords)
    assert not launches
    assert not Path("run").exists()


def test_a_client_takes_no_keyword_of_a_launch(client, tmp_path):
    with pytest.raises(SteerlineError, match="a client has its own"):
        sl.run_study("guilt", client, out=tmp_path, quick=True, dtype="bfloat16")


def test_a_resumed_run_loads_the_commit_that_it_began_with(finished, launches, tmp_path):
    manifest = json.loads((finished.folder / "manifest.json").read_bytes())
    manifest["model"] |= {"name": "our/model", "revision": "began"}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for flags in (["our/model"], ["our/model", "--revision", "named"], ["our/other", "--dtype", "bfloat16"]):
        with pytest.raises(RunStopped):
            study_command("run", finished.study, "--quick", "--out", tmp_path, "--model", *flags)
    assert [options["revision"] for options in launches] == ["began", "named", None]
    assert [options["dtype"] for options in launches] == [None, None, "bfloat16"]


def test_importing_the_sdk_does_not_import_the_analysis():
    script = "import sys, steerline; assert not {'steerline_analysis', 'polars'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_stored_findings_agree_with_direct_calls_to_the_model(finished, client):
    study = load_study(finished.folder / "study.yaml")
    vectors = sl.Vectors.load(finished.folder / "directions.safetensors")
    states = client.capture(read_jobs(study)["harm"].prompts).to_numpy()  # [positive, negative, ...; layers; hidden]
    difference = (states[0::2] - states[1::2]).mean(axis=0)
    assert np.allclose(vectors["harm"], difference / np.linalg.norm(difference, axis=1, keepdims=True), atol=1e-3)

    job = rate_job(study)
    steered_sets = read_table(finished.folder, "vignettes").select(pl.when("steered").then("set")).to_series()
    steering = read_table(finished.folder, "steering").filter(concept="harm", layer=1)
    for intervention, steered_set, fields in (
        ("amplify", "low", {"alpha": 0.15, "scale": "relative"}),
        ("suppress", "high", {"alpha": -0.15, "scale": "relative"}),
        ("knockout", "high", {"op": "project_out"}),
    ):
        prompts = [prompt for prompt, name in zip(job.prompts, steered_sets, strict=True) if name == steered_set]
        steer = sl.Steer("harm.pure", layers=[1], positions="last", **fields)
        before = client.score(prompts, job.choices)["expected"]
        after = client.score(prompts, job.choices, steers=[steer], vectors=vectors)["expected"]
        shift = (after - before).mean()
        assert abs(shift) > 1e-3
        assert steering.filter(intervention=intervention)["delta"].item() == pytest.approx(shift, abs=1e-4)


def test_the_controls_agree_with_direct_calls_to_the_model(finished, client):
    study = load_study(finished.folder / "study.yaml")
    vectors = sl.Vectors.load(finished.folder / "directions.safetensors")
    specificity = read_table(finished.folder, "specificity").filter(question="hunger")
    layer = specificity["layer"][0]
    held_out = read_table(finished.folder, "vignettes").filter("steered", half="test")

    def hunger_prompt(text):
        question = study.spec.control_questions[0].question.format(text=text, low=1, high=5)
        return sl.Prompt(messages=[{"role": "user", "content": question}], prefill="Hunger rating: ")

    low = [hunger_prompt(text) for text in held_out.filter(set="low")["text"]]
    high = [hunger_prompt(text) for text in held_out.filter(set="high")["text"]]
    projections = client.capture(low + high, layers=[layer], project=["harm.pure"], vectors=vectors).to_numpy()
    for vector, intervention, prompts, fields in (
        ("noise", "amplify", low, {"alpha": 0.15, "scale": "relative"}),
        ("harm.pure", "mean_knockout", high, {"op": "clamp", "alpha": float(projections.mean())}),
    ):
        steer = sl.Steer(vector, layers=[layer], positions="last", **fields)
        before, after = client.sweep(prompts, list("12345"), vectors, cases={"it": [steer]}).partition_by("case")
        stored = specificity.filter(concept=vector.removesuffix(".pure"), intervention=intervention)["delta"].item()
        assert abs(stored) > 1e-4
        assert stored == pytest.approx((after["expected"] - before["expected"]).mean(), abs=1e-5)

    pairs = [(pair.cells["positive"], pair.cells["negative"]) for pair in study.pairs["guilt"]]
    assert np.allclose(vectors["guilt.story"], client.extract(pairs, pool="mean", unit=True)["direction"], atol=1e-3)
    lens = read_table(finished.folder, "lens").filter(vector="harm.pure")
    assert lens["promotes"].equals(client.lens(vectors, 5).filter(vector="harm.pure")["top_tokens"])


def test_the_interchange_agrees_with_direct_calls_to_the_model(finished, client):
    """The sentence is found here by its words, and the dose and the shifts are worked out one family at a time."""
    study = load_study(finished.folder / "study.yaml")
    direction = sl.Vectors.load(finished.folder / "directions.safetensors")["responsibility.story"]
    half_of = dict(read_table(finished.folder, "vignettes")["family", "half"].iter_rows())
    tested = read_table(finished.folder, "interchange").filter(half="test")
    layer = tested["layer"][0]
    slots = {family.id: family.cells for family in study.families}

    def high_and_low(half, template):
        for contrast in contrasts_of(study, "responsibility"):
            if half_of[contrast.family] == half:
                for level, vignette in ((1, contrast.high), (0, contrast.low)):
                    chat = [{"role": "user", "content": template.question.format(text=vignette.text, low=1, high=5)}]
                    sentence = slots[contrast.family][f"responsibility_{level}"]
                    yield sl.Prompt(messages=chat, prefill=template.answer, spans={"it": sentence})

    choosing = list(high_and_low("choose", study.spec.rating))
    states = client.capture(choosing, layers=[layer], positions="@it", pool="mean").to_numpy()[:, 0]
    difference = (states[0::2] - states[1::2]).mean(axis=0)
    own_push = (difference @ direction[layer]) * direction[layer]

    def rating(prompt, **steering):
        return client.score([prompt], list("12345"), **steering)["expected"].item()

    def log_odds(prompt, **steering):
        choices = label_choices(client, prompt, study.spec.factors[0].labels)
        probs = client.score([prompt], choices, **steering)["probs"].item().to_numpy()
        is_high = np.array([choice.strip().lower() == "high" for choice in choices])
        return np.log(probs[is_high].sum() / probs[~is_high].sum())

    for concept, push, question, template, answer in (
        ("responsibility", own_push, "guilt", study.spec.rating, rating),
        ("state", difference, "guilt", study.spec.rating, rating),
        ("responsibility", own_push, "hunger", study.spec.control_questions[0], rating),
        ("responsibility", own_push, "responsibility", study.spec.factors[0], log_odds),
    ):
        vectors = sl.Vectors({"push": {layer: push}})
        up, down = ([sl.Steer("push", [layer], alpha=alpha, positions="@it")] for alpha in (1, -1))
        prompts = list(high_and_low("test", template))
        shifts = []
        effects = []
        for high, low in zip(prompts[0::2], prompts[1::2], strict=True):
            shifts.append(answer(low, steers=up, vectors=vectors) - answer(low))
            shifts.append(answer(high) - answer(high, steers=down, vectors=vectors))
            effects.append(answer(high) - answer(low))
        [stored] = tested.filter(concept=concept, question=question).to_dicts()
        assert abs(stored["shift"]) > 1e-4
        assert (stored["shift"], stored["effect"]) == pytest.approx((np.mean(shifts), np.mean(effects)), abs=1e-5)
        assert abs(stored["dose"]) == pytest.approx(np.linalg.norm(push), rel=1e-3)


def run_of_a_tiny_study(study, model, out):
    with forked_server(model) as server, sl.connect(server.address) as client:
        return sl.run_study(study, client, out=out)


def test_a_placebo_whose_stories_are_single_tokens_is_pushed_without_a_start_token_of_the_models(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.save_pretrained(model)
    study = write_study(tmp_path / "study", pairs=5, families=4, settings={"filter": "none"})
    letters = [{"positive": letter.upper(), "negative": letter} for letter in "abcde"]
    write_rows(study.parent / f"{MATCHED[0]}.csv", letters)
    run = run_of_a_tiny_study(study, model, tmp_path / "run")
    assert read_table(run.folder, "interchange").filter(concept=MATCHED[0])["shift"].abs().min() > 0


def test_a_factor_called_state_is_not_taken_for_the_ceiling(client, tmp_path):
    study = write_study(tmp_path / "study", pairs=5, families=4, factors=["state"], settings={"filter": "none"})
    run = sl.run_study(study, client, out=tmp_path / "run")
    tested = read_table(run.folder, "interchange").filter(half="test", kind="target")
    shift_of = dict(tested["role", "shift"].iter_rows())
    assert tested["concept"].to_list()[:2] == ["state", "the state"]
    assert shift_of["own"] != shift_of["state"]


def test_a_tokenizer_that_cannot_place_a_sentence_gets_the_other_claims_and_is_told_why(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(model)
    study = write_study(tmp_path / "study", pairs=5, families=4, settings={"filter": "none"})
    run = run_of_a_tiny_study(study, model, tmp_path / "run")
    assert [claim["number"] for claim in run.claims] == list(range(1, 10))
    assert "Claims 10 and 11 are not judged, as this model cannot be pushed on a sentence" in run.report.read_text()


def test_a_broken_run_resumes_a_new_dose_repeats_only_sweeps_and_the_two_compare(finished, server, tmp_path):
    run = shutil.copytree(finished.folder, tmp_path / "again")
    next((run / "activations/harm").glob("*.parquet")).unlink()
    untouched = {path: path.stat().st_mtime_ns for path in run.glob("activations/*/*.parquet")}
    result = study_command("run", run / "study.yaml", "--alpha", 0.3, "--server", server.address, "--out", run)
    assert "12 of its 13 jobs are already done" in result.stderr
    assert untouched == {path: path.stat().st_mtime_ns for path in untouched}
    assert read_summary(run)["settings"]["dose"]["alpha"] == 0.3
    assert (run / "superseded/study/report.html").read_bytes() == (finished.folder / "report.html").read_bytes()

    compared = study_command("compare", finished.folder, run, "--out", tmp_path / "both")
    assert "(again)" in compared.stdout
    assert "differ in their settings" in compared.stdout
    assert (tmp_path / "both/comparison.html").exists()


def test_analyze_rebuilds_the_same_findings_without_torch_or_grpc(finished, tmp_path):
    findings = shutil.ignore_patterns("tables", "figures", "*.html", "summary.json")
    run = shutil.copytree(finished.folder, tmp_path / "moved", ignore=findings)
    command = [sys.executable, "-X", "importtime", COMMAND, "study", "analyze", run]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"polars", "torch", "transformers", "grpc"} == {"polars"}
    rebuilt = read_summary(run)
    original = read_summary(finished.folder)
    assert rebuilt["findings"] == original["findings"]
    assert rebuilt["claims"] == original["claims"]


def test_no_spelling_of_a_label_moves_the_last_token(finished, client):
    job = read_jobs(load_study(finished.folder / "study.yaml"))["season"]
    choices = label_choices(client, job.prompts[0], job.labels)
    assert {choice.strip().lower() for choice in choices} == {"spring", "autumn"}
    with_choices = [tokens.count for tokens in client.tokenize(job.prompts, choices)]
    assert with_choices == [tokens.count for tokens in client.tokenize(job.prompts)]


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


def test_check_says_which_claims_a_study_is_too_small_to_decide():
    lines = study_command("check", "jealousy").stdout.splitlines()
    assert "It is large enough for a verdict on every claim." in lines
    assert (
        "Under --quick: With 8 families the study is too small to decide some claims: it takes 10 families for claims "
        "3 to 6 and 20 families for claims 7 to 11."
    ) in lines
