"""A run's folder repeats only the work that a change affects, loses nothing, and never mixes old with new."""

import json
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import yaml

from steerline_analysis import analyze
from steerline_analysis.phases.interchange import WAYS
from steerline_analysis.report.summary import gather
from steerline_analysis.run.folder import RunFolder
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.study.data import load_study
from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors
from support.planted import World, read_rows, run_on_disk, write_rows, write_study

QUESTIONS = ("hunger", "sleep", "calm")
FACTORS = ("spark", "fuel")
AT_TESTED_LAYER = {f"test.{question}-{side}" for question in ("fire", *QUESTIONS) for side in ("low", "high")}


def pushes(*purposes):
    return {f"{purpose}-{push}" for purpose in purposes for push in ("amplify", "suppress")}


def on_sentences(half, factors, questions):
    return {
        f"interchange.{half}.{factor}.{question}-{way}" for factor, question, way in product(factors, questions, WAYS)
    }


ON_FUELS_STORIES = (
    {"fuel.story"}
    | on_sentences("choose", ["fuel"], ["fire"])
    | on_sentences("test", ["fuel"], ["fire", *QUESTIONS, "spark.asked", "fuel.asked"])
    | on_sentences("test", ["spark"], ["fire", "spark.asked"])
)
ON_DIRECTIONS = (
    pushes("scan", "dose", *(f"control.{question}" for question in QUESTIONS)) | AT_TESTED_LAYER | {"scan-knockout"}
)
"""The sweeps that use the terms' directions."""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_on_disk(World(), load_study(write_study(folder / "study", families=8)), folder / "run")
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    """Returns a copy, so every test also shows that a run can be moved."""
    return shutil.copytree(finished, tmp_path / "copy")


def rerun(folder, world=None):
    """Returns the names of the jobs that had to be done."""
    return set(run_on_disk(world or World(), load_study(folder / "study/study.yaml"), folder / "run"))


def edit(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))


def stored_summary(folder):
    return gather(Pipeline(RunFolder(folder / "run"))).summary


def test_a_finished_run_needs_neither_more_work_nor_the_original_study(folder):
    assert rerun(folder) == set()
    assert not (folder / "run/superseded").exists()
    shutil.rmtree(folder / "study")
    assert stored_summary(folder)["steering"]["best_layer"] == 2


def test_an_analysis_setting_repeats_no_model_work(folder):
    edit(folder / "study/study.yaml", bounds={"r2": 0.99}, settings={"folds": 4, "best_layer": "largest"})
    assert rerun(folder) == set()


def test_a_new_dose_repeats_the_pushes_and_not_the_knockouts(folder):
    edit(folder / "study/study.yaml", settings={"dose": {"alpha": 0.3}})
    assert rerun(folder) == (ON_DIRECTIONS - {"scan-knockout"}) | pushes("random", "matched", "null")


def test_a_reworded_control_question_repeats_that_question_alone(folder):
    path = folder / "study/study.yaml"
    path.write_text(path.read_text().replace("sleep: {text}", "sleep now: {text}"))
    at_tested_layer = {"sleep.rated", "test.sleep-low", "test.sleep-high"}
    assert rerun(folder) == pushes("control.sleep") | at_tested_layer | on_sentences("test", FACTORS, ["sleep"])


@pytest.mark.parametrize(
    ("concept", "sweeps"),
    [
        ("fire", {"fire.story"}),
        ("fuel", ON_DIRECTIONS | ON_FUELS_STORIES),
        ("age", pushes("matched") | AT_TESTED_LAYER | {"age.story"} | on_sentences("test", FACTORS, ["fire"])),
    ],
)
def test_new_pairs_repeat_their_concept_and_what_rests_on_it_and_the_old_work_comes_back(folder, concept, sweeps):
    file = folder / f"study/{concept}.csv"
    rows = read_rows(file)
    before = stored_summary(folder)["findings"]
    write_rows(file, rows[:-1])
    assert rerun(folder) == {concept, "lens"} | sweeps
    assert stored_summary(folder)["findings"] != before
    assert (folder / f"run/superseded/study/data/pairs/{concept}.jsonl").read_text().count("\n") == len(rows)
    write_rows(file, rows)
    assert rerun(folder) == set()
    assert stored_summary(folder)["findings"] == before


def test_new_directions_are_never_analysed_with_old_sweeps(folder):
    edit(folder / "run/study.yaml", settings={"filter": "strict"})
    with pytest.raises(SteerlineError, match=r"scan-amplify.*study run"):
        analyze(folder / "run")


def test_edited_texts_are_never_analysed_with_old_activations(folder):
    file = folder / "run/data/pairs/hue.jsonl"
    file.write_text(file.read_text().replace("case 7", "case seven"))
    with pytest.raises(SteerlineError, match=r"directions: hue\. Use `study run`"):
        analyze(folder / "run")


def test_directions_that_differ_in_their_last_bits_keep_their_sweeps(folder):
    pipeline = Pipeline(RunFolder(folder / "run"))
    swept = pipeline.scan["scan-amplify"].vectors
    rounded = Vectors({name: np.nextafter(rows, np.float32(1)) for name, rows in swept.items()})
    moved = Vectors({name: rows + np.float32(1e-4) for name, rows in swept.items()})
    assert pipeline.run.settle(rounded).hash == swept.hash != rounded.hash
    assert pipeline.run.settle(moved).hash == moved.hash


def test_a_lost_shard_is_noticed_and_made_again(folder):
    next((folder / "run/activations/spark").glob("*.parquet")).unlink()
    with pytest.raises(SteerlineError, match="lacks model work"):
        analyze(folder / "run")
    assert rerun(folder) == {"spark"}


def test_a_damaged_lens_is_named(folder):
    next((folder / "run/lens").iterdir()).write_bytes(b"half a file")
    with pytest.raises(SteerlineError, match=r"lens.*is damaged; delete it"):
        analyze(folder / "run")


def test_another_model_and_a_folder_of_other_things_are_refused(folder):
    with pytest.raises(SteerlineError, match="holds a run of made-up/world"):
        rerun(folder, replace(World(), name="another"))
    with pytest.raises(SteerlineError, match="is not a study's run"):
        run_on_disk(World(), load_study(folder / "study/study.yaml"), folder / "study")


def test_a_run_from_a_newer_release_is_refused(folder):
    path = folder / "run/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(SteerlineError, match="format version 4"):
        analyze(folder / "run")
