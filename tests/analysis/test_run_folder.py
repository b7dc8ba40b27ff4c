"""A run's folder repeats only the work that a change affects, loses nothing, and never mixes old with new."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml

from steerline_analysis import analyze
from steerline_analysis.report.summary import gather
from steerline_analysis.run.folder import RunFolder
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.study.data import load_study
from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors
from support.planted import World, read_rows, run_on_disk, write_rows, write_study

QUESTIONS = ("hunger", "sleep", "calm")
TESTS = {f"test.{question}-{members}" for question in ("fire", *QUESTIONS) for members in ("low", "high")}


def pushes(*stages):
    return {f"{stage}-{push}" for stage in stages for push in ("amplify", "suppress")}


ON_DIRECTIONS = pushes("scan", "dose", *(f"control.{question}" for question in QUESTIONS)) | TESTS | {"scan-knockout"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_on_disk(World(), load_study(write_study(folder / "study", families=8)), folder / "run")
    return folder


@pytest.fixture
def here(finished, tmp_path):
    """A copy, so every test also shows that a run can be moved."""
    return shutil.copytree(finished, tmp_path / "here")


def rerun(here, world=None):
    return set(run_on_disk(world or World(), load_study(here / "study/study.yaml"), here / "run")[1])


def edit(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))


def stored_summary(here):
    return gather(Pipeline(RunFolder(here / "run"))).summary


def test_a_finished_run_needs_neither_more_work_nor_the_original_study(here):
    assert rerun(here) == set()
    assert not (here / "run/superseded").exists()
    shutil.rmtree(here / "study")
    assert stored_summary(here)["steering"]["best_layer"] == 2


def test_an_analysis_setting_repeats_no_model_work(here):
    edit(here / "study/study.yaml", bounds={"r2": 0.99}, settings={"folds": 4, "best_layer": "largest"})
    assert rerun(here) == set()


def test_a_new_dose_repeats_the_pushes_and_not_the_knockouts(here):
    edit(here / "study/study.yaml", settings={"dose": {"alpha": 0.3}})
    assert rerun(here) == ON_DIRECTIONS - {"scan-knockout"} | pushes("random", "matched", "null")


def test_a_reworded_control_question_repeats_that_question_alone(here):
    path = here / "study/study.yaml"
    path.write_text(path.read_text().replace("sleep: {text}", "sleep now: {text}"))
    assert rerun(here) == pushes("control.sleep") | {"sleep.rated", "test.sleep-low", "test.sleep-high"}


@pytest.mark.parametrize(
    ("concept", "sweeps"),
    [("fire", {"fire.story"}), ("fuel", ON_DIRECTIONS | {"fuel.story"}), ("age", pushes("matched") | TESTS)],
)
def test_new_pairs_repeat_their_concept_and_what_rests_on_it_and_the_old_work_comes_back(here, concept, sweeps):
    file = here / f"study/{concept}.csv"
    rows, before = read_rows(file), stored_summary(here)["findings"]
    write_rows(file, rows[:-1])
    assert rerun(here) == {concept, "lens"} | sweeps
    assert stored_summary(here)["findings"] != before
    assert (here / f"run/superseded/study/data/pairs/{concept}.jsonl").read_text().count("\n") == len(rows)
    write_rows(file, rows)
    assert rerun(here) == set()
    assert stored_summary(here)["findings"] == before


def test_new_directions_are_never_analysed_with_old_sweeps(here):
    edit(here / "run/study.yaml", settings={"filter": "strict"})
    with pytest.raises(SteerlineError, match=r"scan-amplify.*study run"):
        analyze(here / "run")


def test_edited_texts_are_never_analysed_with_old_activations(here):
    file = here / "run/data/pairs/hue.jsonl"
    file.write_text(file.read_text().replace("case 7", "case seven"))
    with pytest.raises(SteerlineError, match=r"directions: hue\. Use `study run`"):
        analyze(here / "run")


def test_directions_that_differ_in_their_last_bits_keep_their_sweeps(here):
    pipeline = Pipeline(RunFolder(here / "run"))
    swept = pipeline.scan["scan-amplify"].vectors
    rounded = Vectors({name: np.nextafter(rows, np.float32(1)) for name, rows in swept.items()})
    moved = Vectors({name: rows + np.float32(1e-4) for name, rows in swept.items()})
    assert pipeline.run.settle(rounded).hash == swept.hash != rounded.hash
    assert pipeline.run.settle(moved).hash == moved.hash


def test_a_lost_shard_is_noticed_and_made_again(here):
    next((here / "run/activations/spark").glob("*.parquet")).unlink()
    with pytest.raises(SteerlineError, match="lacks model work"):
        analyze(here / "run")
    assert rerun(here) == {"spark"}


def test_a_damaged_lens_is_named(here):
    next((here / "run/lens").iterdir()).write_bytes(b"half a file")
    with pytest.raises(SteerlineError, match=r"lens.*is damaged; delete it"):
        analyze(here / "run")


def test_another_model_and_a_folder_of_other_things_are_refused(here):
    with pytest.raises(SteerlineError, match="holds a run of made-up/world"):
        rerun(here, replace(World(), name="another"))
    with pytest.raises(SteerlineError, match="is not a study's run"):
        run_on_disk(World(), load_study(here / "study/study.yaml"), here / "study")


def test_a_run_from_a_newer_release_is_refused(here):
    path = here / "run/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(SteerlineError, match="format version 3"):
        analyze(here / "run")
