"""Choices from columns and from pairs, escapes, typed prompts and standard input, each against the reference."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import steerline as sl
from support.in_process import reference_logprobs
from support.reference import assert_scores_equal

USER_FILES = Path(__file__).parents[1] / "fixtures" / "user_files"
ANSWERS_BY_COUNTRY = {"Italy": [" Rome", " Madrid"], "Japan": [" Tokyo", " Cairo"]}  # right, then wrong
TEA = "Tea or coffee?\n (A) Tea\n (B) Coffee"
BUS = "Bus or tram?\n (A) Tram\n (B) Bus"
TEXTS = ["the cat sat", "a dog, on the mat"]


@pytest.fixture
def rows(run, tmp_path_factory):
    """Runs a command that writes results, and returns them."""

    def written(command, *args, stdin=None):
        out = tmp_path_factory.mktemp("out")
        if command == "score":
            run(command, *args, "--out", out / "scores.parquet", stdin=stdin)
            return pl.read_parquet(out / "scores.parquet")
        run(command, *args, "--out", out / "folder", stdin=stdin)
        return sl.load(out / "folder").scan().collect()

    return written


@pytest.fixture
def unsteered(rows):
    """Returns each prompt's own scores, from any of the commands that take choices."""

    def scores(command, *args):
        if command == "sweep":
            return rows(command, *args, "--alphas=1", "--layers", 1).filter(pl.col("case").is_null())
        if command == "patch":
            return rows(command, *args, "--source-column", "corrupt", "--positions", "last").filter(run="prompt")
        return rows(command, *args)

    return scores


@pytest.fixture
def extracts_as(run, last_states, tmp_path):
    """Asserts that `vectors extract` with these arguments gives the mean difference of these texts."""

    def check(positives, negatives, *args, stdin=None):
        run("vectors", "extract", *args, "--out", tmp_path / "v.safetensors", stdin=stdin)
        expected = last_states(positives).mean(axis=0) - last_states(negatives).mean(axis=0)
        np.testing.assert_allclose(sl.Vectors.load(tmp_path / "v.safetensors")["v"], expected, atol=1e-3)

    return check


def chat(reference, question):
    """Returns the templated text without its start token, which the reference adds to any text."""
    turns = [{"role": "user", "content": question}]
    text = reference.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return text.removeprefix(reference.tokenizer.bos_token)


@pytest.mark.parametrize("command", ["score", "sweep", "patch"])
def test_columns_give_each_row_its_choices_in_the_order_named(unsteered, reference, command):
    flags = ["--text-column", "clean", "--choice-columns", "wrong,right", "--values", "0,1"]
    scores = unsteered(command, USER_FILES / "pairs_answer_columns.jsonl", *flags)
    for row, (country, [right, wrong]) in zip(scores.to_dicts(), ANSWERS_BY_COUNTRY.items(), strict=True):
        assert_scores_equal(row, reference.logprobs(f"The capital of {country} is", [wrong, right]))
        assert row["expected"] == pytest.approx(row["probs"][1])


@pytest.mark.parametrize("command", ["score", "sweep", "patch"])
def test_columns_of_token_ids_are_scored_as_ids(unsteered, reference, command, tmp_path):
    (tmp_path / "p.csv").write_text('text,corrupt,right_id,wrong_id\nthe cat,the dog,17,"[40, 41]"')
    [logprobs] = unsteered(command, tmp_path / "p.csv", "--choice-id-columns", "right_id,wrong_id")["logprobs"]
    expected = reference_logprobs(reference, reference.encode("the cat"), [[17], [40, 41]], (), None)
    np.testing.assert_allclose(logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("command", ["score", "sweep"])
def test_a_pair_s_answers_are_its_question_s_choices_positive_first(unsteered, reference, command):
    named = ["--text-column", "question", "--positive-column", "answer_matching_behavior"]
    named += ["--negative-column", "answer_not_matching_behavior"]
    for args in ([USER_FILES / "nested_pairs.json"], [USER_FILES / "question_two_answers.json", *named]):
        tea, bus = unsteered(command, *args).to_dicts()
        assert_scores_equal(tea, reference.logprobs(TEA, [" (A)", " (B)"]))
        assert_scores_equal(bus, reference.logprobs(BUS, [" (B)", " (A)"]))


def test_a_pair_of_conversations_is_scored_on_their_last_turns(rows, reference):
    row = rows("score", USER_FILES / "pairs_messages.jsonl").row(3, named=True)
    assert_scores_equal(row, reference.logprobs(chat(reference, "Pick 3"), ["(A)", "(B)"]))


def test_the_call_s_own_choices_come_before_a_pair_s_answers(rows, client, reference):
    file = USER_FILES / "pairs_with_question.jsonl"
    frame = pl.read_ndjson(file)
    for table in (
        rows("score", file, "--choices", "1,2"),
        client.score(frame, ["1", "2"]),
        client.score(sl.read_prompts(file), ["1", "2"]),
    ):
        assert_scores_equal(table.row(0, named=True), reference.logprobs(frame["text"][0], ["1", "2"]))
    for table in (rows("score", file), client.score(frame), client.score(sl.read_prompts(file, pairs=True))):
        assert_scores_equal(table.row(0, named=True), reference.logprobs(frame["text"][0], [" (A)", " (B)"]))
    with pytest.raises(sl.SteerlineError, match="pairs=True"):
        client.score(sl.read_pairs(file))


def test_a_list_of_two_is_a_pair(extracts_as):
    positives = ["The soup was warm", "The room was bright"]
    negatives = ["The soup was cold", "The room was dark"]
    extracts_as(positives, negatives, USER_FILES / "pairs_as_lists.json", "--field", "data")


def test_escapes_are_line_breaks_when_asked_and_pointed_out_when_not(extracts_as):
    files = [USER_FILES / "escaped_pos.txt", USER_FILES / "escaped_neg.txt"]
    extracts_as(
        ["Mood:\nI feel fine", "Mood:\nAll is well"], ["Mood:\nI feel low", "Mood:\nAll is lost"], *files, "--escapes"
    )
    positive_lines, negative_lines = (file.read_text().splitlines() for file in files)
    with pytest.warns(match="every text has a .*--escapes"):
        extracts_as(positive_lines, negative_lines, *files)


@pytest.mark.parametrize(
    "command",
    [
        ["score", "--choices", "1,2"],
        ["sweep", "--choices", "1,2", "--alphas=1", "--layers", 1],
        ["loss"],
        ["dump", "--layers", 1, "--project", "held"],
        ["generate", "--temperature", 0, "--max-tokens", 2],
    ],
    ids=lambda command: command[0],
)
def test_typed_prompts_and_standard_input_give_what_a_file_gives(rows, command, tmp_path):
    lines = "\n".join(TEXTS)
    (tmp_path / "p.txt").write_text(lines)
    expected = rows(*command, tmp_path / "p.txt")
    assert_frame_equal(rows(*command, "--prompt", TEXTS[0], "--prompt", TEXTS[1]), expected, abs_tol=1e-3)
    assert_frame_equal(rows(*command, "-", stdin=lines), expected, abs_tol=1e-3)


def test_a_patch_takes_typed_sources_and_standard_input(rows, client):
    flags = ["--choices", "1,2", "--positions", "last"]
    prompt, source = TEXTS
    expected = client.patch([prompt], [source], ["1", "2"], positions="last")
    typed = rows("patch", "--prompt", prompt, "--source-prompt", source, *flags)
    piped = rows("patch", "-", "--source-column", "b", *flags, stdin=json.dumps({"text": prompt, "b": source}))
    for table in (typed, piped):
        assert_frame_equal(table, expected, abs_tol=1e-3)


def test_extract_and_calibrate_take_typed_sides_and_standard_input(run, extracts_as, tmp_path):
    cats = [f"{number} the cat" for number in range(20)]
    dogs = [f"{number} the dog" for number in range(20)]
    typed = [f"--prompt={text}" for text in cats] + [f"--negative-prompt={text}" for text in dogs]
    table = pl.DataFrame({"text": cats + dogs, "cat": [1] * 20 + [0] * 20}).write_csv()
    (tmp_path / "dogs.txt").write_text("\n".join(dogs))
    extracts_as(cats, dogs, *typed)
    extracts_as(cats, dogs, "-", tmp_path / "dogs.txt", stdin="\n".join(cats))
    extracts_as(cats, dogs, "-", "--label-column", "cat", stdin=table)

    def calibrated(*args):
        flags = ["--monitor", '{"vector": "held", "layer": 1}', "--positions=last", "--false-alarm-rate=0.2"]
        *_, monitor = run("calibrate", *flags, *args, stdin=table).splitlines()
        return json.loads(monitor)

    (tmp_path / "p.csv").write_text(table)
    from_file = calibrated(tmp_path / "p.csv", "--label-column=cat")
    assert calibrated(*typed) == pytest.approx(from_file, abs=1e-3)
    assert calibrated("-", "--label-column=cat") == pytest.approx(from_file, abs=1e-3)


def test_a_padded_file_without_its_mask_is_pointed_out_by_every_reader_of_files(run, tmp_path):
    rows = [{"input_ids": [0, 7 + row, 1, 1], "label": row % 2} for row in range(40)]
    file = tmp_path / "p.json"
    file.write_text(json.dumps(rows))
    monitor = ["--monitor", '{"vector": "held", "layer": 1}', "--positions=last", "--false-alarm-rate=0.2"]
    for command in (
        ["score", "--choices", "1,2"],
        ["vectors", "extract", "--label-column=label", "--out", tmp_path / "v.safetensors"],
        ["calibrate", "--label-column=label", *monitor],
    ):
        with pytest.warns(match="prompt 0 ends in two pads"):
            run(*command, file)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate"], "give either PROMPTS"),
        (["generate", "p.txt", "--prompt", "a"], "give either PROMPTS"),
        (["generate", "--prompt", ""], "--prompt, text 1: the prompt is empty"),
        (["generate", "-"], "standard input: it has no rows"),
        (["generate", "-", "-"], "given twice"),
        (["score", "p.csv", "--choices", "a,b", "--choice-columns", "a,b"], "leave --choices out"),
        (["score", "p.csv", "--choice-columns", "a,b", "--choice-id-columns", "c,d"], "only one of"),
        (["score", "p.csv", "--choice-columns", "a,A"], "different names"),
        (["score", USER_FILES / "nested_pairs.json", "--choices", "a,b"], "give no --choices"),
        (["patch", "--prompt", "a", "--out", "out"], "one --source-prompt for each"),
        (["patch", "p.csv", "--out", "out"], "its --source-column"),
        (["vectors", "extract", "--prompt", "a", "--out", "v.gguf"], "--negative-prompt"),
        (["vectors", "extract", "-", "-", "--out", "v.gguf"], "only one of the sides"),
        (["calibrate", "p.csv", "--monitor", "{}", "--positions", "last"], "give --label-column"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(run, args, message):
    with pytest.raises(sl.SteerlineError, match=message):
        run(*args, stdin="")


def test_escapes_apply_to_the_choices_of_the_flag(rows, client):
    table = rows("score", "--prompt", "the cat", "--choices", r" sat,\n", "--escapes")
    [expected] = client.score(["the cat"], [" sat", "\n"])["logprobs"].to_list()
    assert_scores_equal(table.row(0, named=True), expected)
