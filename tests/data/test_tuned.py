"""A `Tuned`: its checks, its text, its picture and its folder."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from rich.cells import cell_len

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_data.steer import Steer
from steerline_data.trait import Trait
from steerline_data.tuned.record import TRIALS_SCHEMA, Tuned
from steerline_data.tuned.text import replies_page
from steerline_data.vectors import Vectors
from support.made_up_tuned import made_up_tuned, never_tried

UNRULY = "\x1b[2J[red]$\\frac{$ :smile:\r```\n# Heading\n<script>x</script> \u202e" + "漢" * 90 + "x" * 300


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "pirate [1]"  # which polars would take for a glob
    made_up_tuned().save(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_description(folder, **changes):
    path = folder / "_tuned.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def unruly_tuned():
    tuned = made_up_tuned(trait=Trait(UNRULY), reason=UNRULY, model=UNRULY, judge=UNRULY)
    return replace(tuned, replies=tuned.replies.with_columns(text=pl.lit(UNRULY), question=pl.col("question") + UNRULY))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outcome": "fine"}, "use one of works, no steer works"),
        ({"steers": (), "vectors": None}, "'works' needs a steer"),
        ({"vectors": None}, "both or neither"),
        ({"outcome": "cannot act"}, "has no steers"),
        ({"steers": [Steer("other", [1])]}, "along 'other'"),
        ({"judge_auroc": float("nan")}, "from 0 to 1"),
        ({"trials": TRIALS_SCHEMA.to_frame().drop("kl")}, "trials lacks the columns kl"),
    ],
)
def test_parts_that_disagree_are_refused(changes, message):
    with pytest.raises(SteerlineError, match=message):
        made_up_tuned(**changes)


def test_only_one_outcome_works_and_tables_take_their_schema():
    tuned = made_up_tuned()
    assert tuned.works is True
    assert not replace(tuned, outcome="no steer works").works
    assert never_tried().trials.schema == TRIALS_SCHEMA
    shuffled = tuned.trials.select(reversed(tuned.trials.columns)).cast({"layer": pl.Int64})
    assert replace(tuned, trials=shuffled).trials.schema == TRIALS_SCHEMA
    assert replace(tuned, trials=tuned.trials.head(2)) != tuned


def test_it_prints_the_verdict_the_table_and_the_replies_at_the_quartiles():
    tuned = made_up_tuned()
    lines = [" ".join(line.split()) for line in str(tuned).splitlines()]
    assert lines[:2] == ['"talks like a pirate": the steer works.', tuned.reason]
    assert "steered 9 0.82 [0.70, 0.91] 0.86 [0.77, 0.94] 0.81 [0.65, 0.97]" in lines
    assert "prompted 9 0.61 [0.45, 0.76] 0.90 [0.82, 0.96] +0.21 [-0.02, +0.40]" in lines
    assert [line for line in lines if " The " in line and "reply" in line] == [
        f"{case} The {case} reply {number}. 0.{number}0 1.00"
        for number in (6, 4, 2)
        for case in ("unsteered", "steered")
    ]
    assert repr(tuned) == "Tuned('talks like a pirate', outcome='works')"


def test_a_reply_is_ranked_by_its_fluency_too():
    replies = made_up_tuned().replies.with_columns(fluency=(pl.col("trait") < 0.65).cast(pl.Float64))
    shown = [line for line in str(made_up_tuned(replies=replies)).splitlines() if line.startswith("question")]
    assert [line.split()[2] for line in shown[:2]] == ["4?", "2?"]


def test_it_prints_the_steer_and_does_not_call_a_failed_one_the_steer():
    tuned = made_up_tuned(steers=[Steer("pirate", "0-2", alpha=0.35, scale="relative", positions="reply")])
    described = "vector pirate, layers 0-2, alpha 0.35, scale relative, positions reply"
    assert f"steer      {described}" in str(tuned).splitlines()
    assert f"best try   {described}" in str(replace(tuned, outcome="no steer works")).splitlines()


def test_without_a_steer_it_prints_the_attempts_to_act():
    text = str(never_tried())
    assert "cannot act" in text
    assert "The prompted reply 4." in text
    assert "held-out" not in text
    assert str(replace(never_tried(), replies=never_tried().replies.clear())).endswith("a judge")


def test_text_stays_text_in_a_terminal_a_page_and_a_picture(tmp_path):
    tuned = unruly_tuned()
    for text in (str(tuned), replies_page(tuned)):
        assert not set(text) & {"\x1b", "\r", "\u202e"}
        assert r"\x1b[2J[red]$\frac{$ :smile:" in text
    assert max(map(cell_len, str(tuned).splitlines())) <= 100
    outside_code = [line for line in replies_page(tuned).splitlines() if line and not line.startswith("    ")]
    assert outside_code == ["# Replies", *(f"## Question {number}" for number in range(1, 10))]
    tuned.plot(tmp_path / "a.png")  # mathtext would fail on it


def test_the_picture_has_a_line_by_dose_for_each_method_and_layers():
    left, right = made_up_tuned().plot().axes
    assert {line.get_label(): line.get_xydata().tolist() for line in left.lines} == {
        "means, layers 8-23, relative": [[0.9, 0.3], [0.6, 0.7]],
        "means, layer 16, relative": [[0.95, 0.2], [0.8, 0.6], [0.3, 0.9]],
        "train, layer 12, absolute": [[0.93, 0.55], [0.88, 0.85], [0.5, 0.95]],
        "chosen": [[0.88, 0.85]],
    }
    assert {text.get_text(): text.xy for text in left.texts}["0.35"] == (0.8, 0.6)
    assert [name.get_text() for name in right.get_yticklabels()] == ["steered", "unsteered", "prompted", "random"]
    assert right.lines[0].get_xdata().tolist() == [0.82, 0.02, 0.61, 0.04]
    assert right.collections[0].get_segments()[2][:, 0].tolist() == [0.45, 0.76]


def test_a_picture_says_what_it_lacks(tmp_path):
    [axes] = never_tried().plot().axes
    assert "nothing to draw" in axes.texts[0].get_text()
    assert "Give examples" in axes.texts[0].get_text()
    untested = made_up_tuned(outcome="no steer works", held_out=never_tried().held_out)
    assert "No steer was tested" in untested.plot().axes[1].texts[0].get_text()
    with pytest.raises(SteerlineError, match=r"\.png, \.svg or \.pdf"):
        untested.plot(tmp_path / "a.txt")


def test_a_folder_reads_back_and_has_a_picture_and_every_reply(saved):
    tuned = made_up_tuned()
    assert Tuned.load(saved) == tuned
    assert (saved / "tuned.png").read_bytes().startswith(b"\x89PNG")
    page = (saved / "replies.md").read_text()
    assert all(text in page for text in tuned.replies["text"])


def test_saving_replaces_an_earlier_result_and_leaves_the_search(folder):
    (folder / "search").mkdir()
    (folder / "search" / "stage").write_text("kept")
    trait = Trait("is é", positive="Be.", negative=["Not."], questions=["Why?"], examples=[("a", "b"), ("c", "d", "e")])
    later = replace(never_tried(), trait=trait)
    later.save(folder)
    assert Tuned.load(folder) == later
    assert not (folder / "vectors.safetensors").exists()
    assert (folder / "search" / "stage").read_text() == "kept"


def test_a_folder_with_only_a_search_is_unfinished_and_can_be_saved_to(tmp_path):
    (tmp_path / "search").mkdir()
    with pytest.raises(SteerlineError, match="unfinished: run the same command again"):
        Tuned.load(tmp_path)
    never_tried().save(tmp_path)
    assert Tuned.load(tmp_path) == never_tried()


@pytest.mark.parametrize("name", ["notes.txt", "vectors.safetensors", "search"])
def test_a_users_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SteerlineError, match=f"holds something else \\({name}\\)"):
        made_up_tuned().save(tmp_path)
    with pytest.raises(SteerlineError, match="is a file"):
        made_up_tuned().save(tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_failed_save_leaves_the_earlier_result(folder, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(Vectors, "save", full_disk)
    with pytest.raises(CannotWrite, match="No space left"):
        made_up_tuned(alpha=2.0).save(folder)
    assert contents(folder) == before


def test_a_save_that_is_interrupted_between_two_files_is_unfinished(folder, monkeypatch):
    rename = Path.replace

    def interrupted(path, target):
        if target == folder / "held_out.parquet":
            raise KeyboardInterrupt
        return rename(path, target)

    later = made_up_tuned(layer=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        later.save(folder)
    with pytest.raises(SteerlineError, match="unfinished"):
        Tuned.load(folder)
    later.save(folder)
    assert Tuned.load(folder) == later
    assert not (folder / "UNFINISHED.txt").exists()


@pytest.mark.parametrize("name", ["_tuned.json", "vectors.safetensors", "trials.parquet", "replies.parquet"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(SteerlineError, match=f"{name} is damaged"):
        Tuned.load(folder)


def test_another_results_vectors_and_a_missing_table_are_noticed(folder):
    (folder / "held_out.parquet").unlink()
    with pytest.raises(SteerlineError, match=r"it has no held_out\.parquet"):
        Tuned.load(folder)
    made_up_tuned(layer=2).vectors.save(folder / "vectors.safetensors")
    with pytest.raises(SteerlineError, match="has changed since it was saved"):
        Tuned.load(folder)


@pytest.mark.parametrize("changes", [{"outcome": "fine"}, {"steers": [{"alpha": 1}]}, {"trait": {}}, {"steers": []}])
def test_a_description_that_makes_no_sense_is_damaged(folder, changes):
    edit_description(folder, **changes)
    with pytest.raises(SteerlineError, match=r"_tuned\.json is damaged"):
        Tuned.load(folder)


def test_a_newer_folder_is_neither_read_nor_replaced(folder):
    edit_description(folder, format_version=2)
    for action in (Tuned.load, never_tried().save):
        with pytest.raises(SteerlineError, match=r"format version 2.*upgrade"):
            action(folder)


def test_what_is_no_tuned_folder_says_so(saved, tmp_path):
    wrong = {tmp_path / "typo": "there is no folder", tmp_path: "has no _tuned", saved / "tuned.png": "is a file"}
    for path, message in wrong.items():
        with pytest.raises(SteerlineError, match=message):
            Tuned.load(path)
