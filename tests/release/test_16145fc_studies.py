"""A vector set, a study and two runs that release 16145fc wrote, in `studies/`. They are never written again.

The runs are of `studies/model`, loaded as the hub model tests/tiny. The finished one has a relative dose at `all`, and
lacks its figures and report. The unfinished one has the default dose, and was stopped in its second sweep.
"""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

import steerline as sl
from release.jobs import fill_hub_cache
from release.stored import assert_same_tables, contents, study_command
from steerline_analysis import analyze
from steerline_analysis.study.data import load_study
from support.serving import serve

STORED = Path(__file__).parents[1] / "fixtures/releases/16145fc/studies"
COMMIT = "1" * 40
THINKING_COMMIT = "2" * 40
THINKING = "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Sets up a hub's cache in which tests/tiny has moved on from the runs' commit, to one with a thinking mode."""
    cache = tmp_path_factory.mktemp("hub")
    snapshots = fill_hub_cache(cache, [COMMIT, THINKING_COMMIT])
    edit(snapshots / THINKING_COMMIT / "chat_template.jinja", "[assistant]\n", f"[assistant]\n{THINKING}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="module")
def thinking(hub):
    """Gives the address of a server of the later commit."""
    with serve("tests/tiny", "--dtype", "float32", stderr=subprocess.DEVNULL) as server:
        yield server.address


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(STORED / "finished-run", tmp_path / "finished")


@pytest.fixture
def unfinished(tmp_path):
    return shutil.copytree(STORED / "unfinished-run", tmp_path / "unfinished")


def test_the_vector_set_opens():
    vectors = sl.Vectors.load(STORED / "vectors.safetensors")
    rows = np.arange(12).reshape(3, 4) / 4
    assert vectors == sl.Vectors({"calm": rows, "narrow": {2: [1, -2, 3, -4]}, "10": rows[:1] + 1})
    assert vectors.metadata == {"model": "tests/tiny", "method": "made up"}
    for path in STORED.glob("*-run/vectors/*"):  # a run finds its sweeps by this hash
        assert sl.Vectors.load(path).hash[:16] == path.stem


def test_the_study_opens_as_the_release_read_it():
    study = load_study(STORED / "study/study.yaml")
    assert (study.spec.title, study.spec.placebos[0].labels.positive) == ("Guilt, in small", "Yes")
    assert len(study.families) == 6
    assert [len(pairs) for pairs in study.pairs.values()] == [6, 6, 6]
    for name, text in study.files().items():
        assert text == (STORED / "finished-run" / name).read_text()


def test_the_study_is_told_which_controls_to_add():
    result = study_command("check", STORED / "study")
    assert result.exit_code == 0
    assert "3 with the labels high/low to `matched_placebos`" in result.stdout


def test_the_finished_run_is_analysed_to_the_same_numbers_and_says_what_its_dose_meant(finished):
    then = json.loads((finished / "summary.json").read_bytes())
    shutil.rmtree(finished / "tables")
    now = analyze(finished)
    assert_same_tables(finished, STORED / "finished-run")
    assert (now["sweeps"], now["study_hash"]) == (then["sweeps"], then["study_hash"])
    assert [claim["verdict"] for claim in now["claims"]] == [claim["verdict"] for claim in then["claims"]]
    report = (finished / "report.html").read_text()
    assert "steered position 0 too" in report
    assert "set `version: 2`, and add 2 of `kind: unrelated` to `control_questions`" in report
    assert pl.read_parquet(finished / "tables/specificity.parquet")["kind"].unique().to_list() == ["target"]
    assert "rating" in pl.read_parquet(finished / "tables/manipulation.parquet")["measure"]
    directions = sl.Vectors.load(finished / "directions.safetensors")
    stored = sl.Vectors.load(STORED / "finished-run/directions.safetensors")
    assert list(directions) == list(stored)
    assert all(np.allclose(directions[name], stored[name], atol=1e-5) for name in stored)


def test_no_run_goes_on_and_each_is_left_as_it_is(thinking, finished, unfinished):
    with pytest.raises(sl.SteerlineError, match=r"lacks model work.*scan-suppress"):
        analyze(unfinished)
    for run in (finished, unfinished):
        before = contents(run)
        with pytest.raises(sl.SteerlineError, match=r"earlier Steerline.*choose another --out"):
            study_command("run", STORED / "study", "--server", thinking, "--out", run)
        assert contents(run) == before


def test_naming_position_0_gives_the_release_s_numbers_in_a_new_run(hub, tmp_path):
    study = shutil.copytree(STORED / "study", tmp_path / "study")
    edit(study / "study.yaml", "positions: all", 'positions: "0,all"')
    study_command("run", study, "--model", "tests/tiny", "--revision", COMMIT, "--out", tmp_path / "run")
    assert_same_tables(tmp_path / "run", STORED / "finished-run")


def test_template_options_reach_every_table_and_another_run_s_are_refused(thinking, tmp_path):
    command = ["run", STORED / "unfinished-run", "--server", thinking, "--out", tmp_path / "run"]
    study_command(*command, "--template-option", "enable_thinking=true")
    tables = [json.loads(path.read_bytes()) for path in tmp_path.rglob("_manifest.json")]
    assert len(tables) >= 14
    assert all(table["request"]["template_options"] == {"enable_thinking": True} for table in tables)
    assert "enable_thinking" in (tmp_path / "run/report.html").read_text()

    before = contents(tmp_path)
    with pytest.raises(sl.SteerlineError, match=r'template options \{"enable_thinking": true\}, not \{\}'):
        study_command(*command)
    assert contents(tmp_path) == before
    spec = yaml.safe_load((tmp_path / "run/study.yaml").read_text())
    spec["settings"]["dose"]["alpha"] = 0.3
    (tmp_path / "run/study.yaml").write_text(yaml.safe_dump(spec))
    with pytest.raises(sl.SteerlineError, match="--template-option enable_thinking=true"):
        analyze(tmp_path / "run")
