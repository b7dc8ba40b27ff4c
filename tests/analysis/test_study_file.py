"""Reading a study: what it composes, and the faults and weaknesses that it names."""

import json
import shutil
from dataclasses import replace

import pytest

from steerline_analysis.run.jobs import rate_job, read_jobs
from steerline_analysis.study.data import find_study, load_study, read_study, shipped_studies
from steerline_analysis.study.lint import lint_study
from steerline_analysis.study.prompts import rating_prompt
from steerline_data.errors import SteerlineError
from support.planted import read_rows, write_rows, write_study


@pytest.fixture
def path(tmp_path):
    return write_study(tmp_path, pairs=12, families=4)


def change_rows(file, change):
    rows = read_rows(file)
    change(rows)
    write_rows(file, rows)


@pytest.mark.parametrize("name", shipped_studies())
def test_a_shipped_study_is_clean_and_so_is_its_quick_subset(name):
    study = load_study(find_study(name))
    assert lint_study(study) == lint_study(study.quick()) == []


def test_the_jealousy_study_has_the_papers_size_and_truth():
    study = load_study(find_study("jealousy"))
    assert {len(pairs) for pairs in study.pairs.values()} == {200}
    assert len(study.vignettes) == 40 * 8
    crossings = study.vignettes.unnest("levels")["superiority", "relevance", "truth"].unique()
    assert sorted(crossings.rows()) == [(0, 0, 1), (0, 1, 1), (1, 0, 2), (1, 1, 5)]


def test_missing_or_unlike_controls_are_named_with_what_to_add(path):
    study = load_study(path)
    [*unrelated, opposite] = study.spec.control_questions
    unlike = opposite.model_copy(update={"question": "Is it calm? Say {low} or else {high}. {text}"})
    for change, warning in (
        ({"control_questions": unrelated}, "add 1 of `kind: opposite` to `control_questions`."),
        ({"matched_placebos": study.spec.matched_placebos[:1]}, "add 2 with the labels yes/no to `matched_placebos`."),
        ({"control_questions": [*unrelated, unlike]}, "control question calm is worded unlike the rating"),
    ):
        assert warning in lint_study(replace(study, spec=study.spec.model_copy(update=change)))[0]


def test_vignettes_join_their_slots_and_are_put_in_the_targets_and_the_rating_question(path):
    study = load_study(path)
    assert study.vignettes.filter(id="f2:101")["text", "truth"].row(0) == ("scene 2 spark=1 fuel=0 hue=1", 2)
    assert read_jobs(study)["vignettes"].prompts[0].text == "fire? scene 0 spark=0 fuel=0 hue=0\nSay"
    assert rate_job(study).prompts[0].text == "From 1 to 5: scene 0 spark=0 fuel=0 hue=0\nRating: "
    chat = rating_prompt(study.spec.model_copy(update={"format": "chat"}), "x", "a {high} b", reverse=True)
    assert (chat.messages, chat.prefill) == (({"role": "user", "content": "From 5 to 1: a {high} b"},), "Rating: ")


def test_bare_yes_and_no_are_labels_and_json_lines_without_ids_are_pairs(path):
    path.write_text(path.read_text().replace("'Yes'", "Yes").replace("'No'", "no").replace("hue.csv", "hue.jsonl"))
    (path.parent / "hue.jsonl").write_text(
        "\n".join(json.dumps({"positive": f"a{i}", "negative": "b"}) for i in range(5))
    )
    study = load_study(path)
    assert study.spec.target.labels.model_dump() == {"positive": "Yes", "negative": "no"}
    assert [pair.id for pair in study.pairs["hue"]] == list("01234")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 2", "version: 3\nnovelty: 1", "format version 3"),
        ("version: 2", "", "no `version: 2`"),
        ("version: 2", "version: 1", "matched_placebos .*need `version: 2`"),
        ("name: sleep", "name: hunger", "two rating questions are named 'hunger'"),
        ("name: age", "name: fuel", "two concepts are named 'fuel'"),
        ("kind: opposite", "kind: reverse", r"control_questions\.2\.kind: .*'unrelated' or 'opposite'"),
        ("{high}, calm", "5, calm", r"control question calm: the question has no \{high\}"),
        ("{high}, calm:", "{high}:", "control question calm: its question and answer are those of the rating"),
        ("'Yes'\n  name: age", "Old\n  name: age", "'age' must have a factor's own labels.*yes/no"),
        ("title: Fire", "title: Fire\ntitle: Again", "'title' is given twice.*line"),
        ("title: Fire", "title: Fire\nsetings: {}", "setings: unknown field"),
        ("title: Fire", "title: Fire\nsettings: {dose: {positions: end}}", "settings.dose.positions: positions 'end'"),
        ("name: hue", "name: ../hue", r"placebos\.0\.name"),
        ("name: hue", "name: fuel", "two concepts are named 'fuel'"),
        ("  - hue\n", "", "slots must name 'hue' once"),
        ("  - scene\n", "  - family\n", "a slot cannot be named 'family'"),
        ("trigger: spark", "trigger: hue", "theory names 'hue', which is not a factor"),
        ("hue? {text}", "hue? {txt}", r"hue: the question has no \{text\}\n.*\{txt\} is not a placeholder"),
        ("From {low} to", "From 1 to", r"rating: the question has no \{low\}"),
        ("'Rating: '", "'Rating:'", "must end with a space"),
        ("  - value: 1\n", "", "no rule for"),
        ("  truth:\n", "  truth:\n  - value: 3\n", "truth is constant"),
        ("value: 5", "value: 4", "high set would be empty"),
        ("hue.csv", "gone.csv", "gone.csv"),
    ],
)
def test_a_fault_in_the_file_is_named(path, old, new, message):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SteerlineError, match=message):
        load_study(path)


def test_every_fault_in_the_data_is_named_with_its_file_and_line(path):
    def spoil_pairs(rows):
        rows[1]["negative"] = " "
        rows[2]["id"] = "p0"
        rows[3]["negative"] = rows[3]["positive"]

    def spoil_families(rows):
        rows[0]["fuel_0"] = ""
        rows[3]["scene"] = rows[2]["scene"]

    change_rows(path.parent / "spark.csv", spoil_pairs)
    change_rows(path.parent / "families.csv", spoil_families)
    _, faults = read_study(path)
    assert sorted(fault.replace(f"{path.parent}/", "") for fault in faults) == [
        "families.csv, line 2: missing text in fuel_0",
        "families.csv, line 5: duplicate of the family 'f2', which would count twice",
        "spark.csv, line 3: missing text in negative",
        "spark.csv, line 4: duplicate id 'p0', first used at spark.csv, line 2",
        "spark.csv, line 5: positive and negative are the same text",
    ]


@pytest.mark.parametrize(
    ("file", "rows", "column", "text", "warning"),
    [
        ("pairs/harm.csv", [3], "positive", "{} And then" + " some more" * 9, "line 5: lopsided lengths"),
        ("pairs/harm.csv", range(40), "negative", "{} {i}a {i}b {i}c", "harm.csv: lopsided lengths, negative is the"),
        ("pairs/harm.csv", range(2, 14), "positive", "{} Alas.", "line 4: 'alas' gives the label away"),
        ("pairs/harm.csv", [0], "negative", "{} Low.", "line 2: negative holds its own answer, 'low'"),
        ("pairs/guilt.csv", [6], "positive", "{} Guiltily.", "line 8: 'Guiltily' in positive names the concept"),
        ("families.csv", [1], "incident", "{} So guilty.", "line 3: 'guilty' in incident names the concept"),
        (
            "pairs/season.csv",
            [0, 9],
            "positive",
            "It was one spring like many we had, quiet and plain.",
            "line 11: dup",
        ),
    ],
)
def test_a_weakness_in_the_data_is_named(tmp_path, file, rows, column, text, warning):
    shipped = shipped_studies()["guilt"].parent
    shutil.copytree(shipped, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)

    def weaken(all_rows):
        for i in rows:
            all_rows[i][column] = text.format(all_rows[i][column], i=i)

    change_rows(tmp_path / file, weaken)
    assert any(warning in line for line in lint_study(load_study(tmp_path / "study.yaml")))
