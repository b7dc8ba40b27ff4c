"""Ordinary files through the commands: each must give the numbers of the prompt that it means."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import steerline as sl
from support.forked import forked_server
from support.reference import assert_scores_equal, assert_states_equal

USER_FILES = Path(__file__).parents[1] / "fixtures" / "user_files"
TEA = "Tea or coffee?\n (A) Tea\n (B) Coffee"
BUS = "Bus or tram?\n (A) Tram\n (B) Bus"
ANSWERS = {TEA: ("(A)", "(B)"), BUS: ("(B)", "(A)")}  # positive, then negative
LAST_LAYER = 3
KETTLE = ["The kettle sings.", "The door creaks."]


def user(text):
    return {"role": "user", "content": text}


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def chat(reference, messages, prefill=""):
    """Returns the token ids of a conversation, as its template writes it."""
    awaits_answer = messages[-1]["role"] != "assistant"
    text = reference.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=awaits_answer)
    return reference.encode(text + prefill, special=False)


def printed_monitor(output):
    """Returns the fields of the monitor that `calibrate` prints last."""
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def dumps_as(run, last_states, tmp_path_factory):
    """Asserts that `dump` with these arguments reads these prompts. Returns the last layer's rows and the manifest."""

    def check(prompts, *args):
        out = tmp_path_factory.mktemp("dump") / "out"
        run("dump", *args, "--out", out)
        results = sl.load(out)
        rows = results.scan().filter(layer=LAST_LAYER).sort("row").collect()
        assert_states_equal(rows["activation"].to_numpy(), last_states(prompts)[:, LAST_LAYER])
        return rows, results.manifest

    return check


@pytest.fixture
def extracts_as(run, last_states, tmp_path):
    """Asserts that `vectors extract` with these arguments reads these pairs. Returns its output and the metadata."""

    def check(pairs, *args):
        printed = run("vectors", "extract", *args, "--out", tmp_path / "v.safetensors")
        positives, negatives = zip(*pairs, strict=True)
        differences = last_states(positives) - last_states(negatives)
        vectors = sl.Vectors.load(tmp_path / "v.safetensors")
        np.testing.assert_allclose(vectors["v"], differences.mean(axis=0), atol=1e-4 * np.abs(differences).max())
        return printed, vectors.metadata

    return check


def test_a_cell_that_says_text_is_not_the_header(run, dumps_as):
    with pytest.raises(sl.SteerlineError, match="no column 'text'; its columns are 'prompt', 'modality'"):
        run("score", USER_FILES / "cell_named_text.csv", "--choices", "1,2")
    prompts = ["Is the sky blue?", "Do fish swim?", "What is shown?"]
    dumps_as(prompts, USER_FILES / "cell_named_text.csv", "--text-column", "prompt")


def test_a_flag_that_no_row_would_use_is_refused(run, reference, tmp_path):
    file = USER_FILES / "own_choices.jsonl"
    for command in (["score"], ["sweep", "--alphas=1", "--out", tmp_path / "sweep"]):
        with pytest.raises(sl.SteerlineError, match=r"salmon.*none would use --choices; add --ignore-column choices"):
            run(*command, file, "--choices", "A,B")
    out = tmp_path / "s.parquet"
    flags = ["--ignore-column", "choices", "--keep", "choices"]
    run("score", file, "--choices", "A,B", *flags, "--out", out)
    [row] = pl.read_parquet(out).to_dicts()
    assert_scores_equal(row, reference.logprobs(json.loads(file.read_text())["text"], ["A", "B"]))
    assert row["choices"] == ["salmon", "oak"]

    complete_row = {
        "messages": [{"role": "system", "content": "Be brief."}, user("Hi")],
        "prefill": "(",
        "values": [1, 0],
    }
    for flag, value in (("--values", "0,1"), ("--prefill", "["), ("--system", "Be long.")):
        with pytest.raises(sl.SteerlineError, match=f"none would use {flag}"):
            run("score", write_lines(tmp_path / "own.jsonl", [complete_row]), "--choices", "A,B", flag, value)


def test_the_sides_of_a_pair_answer_its_text(extracts_as, reference):
    questions = [f"Pick {number}: (A) tea now (B) more later" for number in range(6)]
    pairs = [[chat(reference, [user(question)], answer) for answer in ("(A)", "(B)")] for question in questions]
    printed, _ = extracts_as(pairs, USER_FILES / "pairs_with_question.jsonl", "--chat")
    assert printed.startswith("6 pairs")
    layer_lines = [line.split() for line in printed.splitlines()[2:6]]  # below the count and the header
    assert [accuracy for _layer, accuracy, _norm in layer_lines] == ["1.000"] * 4
    extracts_as(
        [(f"{question} (A)", f"{question} (B)") for question in questions], USER_FILES / "pairs_with_question.jsonl"
    )
    extracts_as([("(A)", "(B)")], USER_FILES / "pairs_with_question.jsonl", "--ignore-column", "text")


def test_a_question_and_its_two_answers_may_have_any_names(run, extracts_as, reference, tmp_path):
    args = [USER_FILES / "question_two_answers.json", "--positive-column", "answer_matching_behavior"]
    args += ["--negative-column", "answer_not_matching_behavior"]
    out = ["--out", tmp_path / "v.safetensors"]
    pairs = [[f"{question} {answer}" for answer in answers] for question, answers in ANSWERS.items()]
    extracts_as(pairs, *args, "--text-column", "question")
    system = {"role": "system", "content": "Choose."}
    pairs = [
        [chat(reference, [system, user(f"Q: {question}")], f"I say {answer}") for answer in answers]
        for question, answers in ANSWERS.items()
    ]
    extracts_as(pairs, *args, "--template", "Q: {question}", "--chat", "--system", "Choose.", "--prefill", "I say")
    assert "*" in run("vectors", "extract", *args, "--text-column", "question", "--show-tokens", *out)
    with pytest.raises(sl.SteerlineError, match="give --text-column question"):
        run("vectors", "extract", *args, *out)


def test_a_side_may_be_a_prompt_and_a_response_or_messages(extracts_as, reference):
    # This file's answers begin with a space, which a chat keeps.
    pairs = [[f"{question} {answer}" for answer in answers] for question, answers in ANSWERS.items()]
    extracts_as(pairs, USER_FILES / "nested_pairs.json")
    pairs = [
        [chat(reference, [user(question)], f" {answer}") for answer in answers] for question, answers in ANSWERS.items()
    ]
    printed, _ = extracts_as(pairs, USER_FILES / "nested_pairs.json", "--chat")
    assert printed.startswith("2 pairs")
    rows = map(json.loads, (USER_FILES / "pairs_messages.jsonl").read_text().splitlines())
    pairs = [[chat(reference, row[side]) for side in ("positive", "negative")] for row in rows]
    printed, _ = extracts_as(pairs, USER_FILES / "pairs_messages.jsonl")
    assert printed.startswith("6 pairs. The score is the paired accuracy")


def test_extract_drops_a_pair_with_an_empty_side_and_records_that(extracts_as):
    pairs = [("The pond is still.", "The alarm rings."), ("Snow falls.", "The rope frays.")]
    flags = ["--positive-column", "calm", "--negative-column", "tense", "--skip-empty"]
    _, metadata = extracts_as(pairs, USER_FILES / "ragged.csv", *flags)
    assert json.loads(metadata["skipped"]) == ["2"]


def test_extract_and_calibrate_give_the_template_its_options(invoke, tiny_model, reference, last_states, tmp_path):
    template = shutil.copytree(tiny_model(), tmp_path / "model") / "chat_template.jinja"
    template.write_text(template.read_text() + "{{ opening | default('') }}")
    rows = [{"text": f"{n} the {word}", "cat": word == "cat"} for n in range(20) for word in ("cat", "dog")]
    flags = [write_lines(tmp_path / "p.jsonl", rows), "--label-column", "cat", "--chat"]
    option = ["--template-option", 'opening="Well"']
    out = tmp_path / "v.safetensors"

    def threshold(*more_flags):
        monitor = ["--vectors", out, "--monitor", '{"vector": "v", "layer": 1}', "--positions", "last"]
        return printed_monitor(invoke("calibrate", *flags, *monitor, "--false-alarm-rate", 0.2, *more_flags))["above"]

    with forked_server(template.parent) as server:
        flags += ["--server", server.address]
        invoke("vectors", "extract", *flags, *option, "--out", out)
        with_option = threshold(*option)
        assert with_option == pytest.approx(threshold("--prefill", "Well"), abs=1e-3)
        assert with_option != pytest.approx(threshold(), abs=1e-2)
    states = last_states([chat(reference, [user(row["text"])], "Well") for row in rows])  # cat, dog, cat, ...
    vectors = sl.Vectors.load(out)
    np.testing.assert_allclose(vectors["v"], (states[0::2] - states[1::2]).mean(axis=0), atol=1e-3)
    assert json.loads(vectors.metadata["template_options"]) == {"opening": "Well"}


@pytest.mark.parametrize("name", ["sharegpt.json", "extra_key.jsonl", "text_and_messages.jsonl", "tool_call.jsonl"])
def test_a_conversation_equals_its_chat_template(run, reference, name, tmp_path):
    if name == "sharegpt.json":
        messages = [user("Name a tree."), {"role": "assistant", "content": "Oak."}]
    else:
        messages = json.loads((USER_FILES / name).read_text())["messages"]
    printed = run("dump", USER_FILES / name, "--show-tokens", "--out", tmp_path / "out")
    token_ids = re.findall(r"^[* ] +\d+ +(\d+) ", printed, re.MULTILINE)  # after the star and the position
    assert list(map(int, token_ids)) == chat(reference, messages)


def test_flags_choose_between_text_and_messages(run, dumps_as, reference, tmp_path):
    dumps_as(["Name a tree."], USER_FILES / "text_and_messages.jsonl", "--text-column", "text")
    file = write_lines(tmp_path / "p.jsonl", [{"text": "the cat", "messages": [user("a")], "chosen": [user("b")]}])
    dumps_as([chat(reference, [user("b")])], file, "--messages-column", "chosen")
    with pytest.raises(sl.SteerlineError, match="both its 'text' and its 'messages' hold a prompt"):
        run("score", file, "--choices", "1,2")


@pytest.mark.parametrize("name", ["corpus.jsonl.gz", "corpus.jsonl.zst", "lines_named_json.json"])
def test_json_lines_may_be_compressed_or_named_json(dumps_as, name, tmp_path):
    with pa.output_stream(tmp_path / "corpus.jsonl.zst", compression="zstd") as packed:
        packed.write((USER_FILES / "lines_named_json.json").read_bytes())
    folder = tmp_path if name.endswith(".zst") else USER_FILES
    dumps_as(KETTLE, folder / name)


def test_arrow_is_read_as_a_stream_and_as_a_file(dumps_as, tmp_path):
    file = USER_FILES / "data-00000-of-00001.arrow"
    texts = pl.read_ipc_stream(file)["text"].to_list()
    assert len(texts) == 2
    pl.DataFrame({"text": KETTLE}).write_ipc(tmp_path / "p.feather", compression="zstd")
    dumps_as(texts + KETTLE, file, tmp_path / "p.feather")


def test_a_field_of_a_json_object_is_named(run, dumps_as):
    args = [USER_FILES / "object_of_lists.json", "--text-column", "question"]
    with pytest.raises(sl.SteerlineError, match=r"--field .* 'train', 'test'"):
        run("score", *args, "--choices", "1,2")
    dumps_as(["Name a tree.", "Name a river."], *args, "--field", "train")


def test_empty_rows_are_skipped_when_asked_and_recorded(run, dumps_as, tmp_path):
    with pytest.raises(sl.SteerlineError, match=r"item 1: the prompt is empty.*--skip-empty"):
        run("score", USER_FILES / "first_is_empty.json", "--choices", "1,2")
    rows, manifest = dumps_as(["The kettle", "A small boat"], USER_FILES / "first_is_empty.json", "--skip-empty")
    assert rows["row"].to_list() == [1, 2]
    assert manifest.skipped == {0: "0"}
    flags = ["--text-column", "tense", "--skip-empty", "--keep", "calm"]
    rows, manifest = dumps_as(["The alarm rings.", "The rope frays."], USER_FILES / "ragged.csv", *flags)
    assert rows["calm"].to_list() == ["The pond is still.", "Snow falls."]
    assert manifest.skipped == {2: "2"}


def test_calibrate_leaves_out_an_empty_row_with_its_label(run, tmp_path):
    rows = [{"text": f"{n} the {word}", "is": {"cat": word == "cat"}} for n in range(20) for word in ("cat", "dog")]
    flags = ["--label-column", "is.cat", "--positions", "last", "--false-alarm-rate", 0.2, "--skip-empty"]
    flags += ["--monitor", '{"vector": "held", "layer": 1}']
    whole = run("calibrate", write_lines(tmp_path / "a.jsonl", rows), *flags)
    with_empty_row = run("calibrate", write_lines(tmp_path / "b.jsonl", [{"text": ""}, *rows]), *flags)
    assert with_empty_row.splitlines()[0] == "--skip-empty leaves out 1 of the rows: '0'"
    assert printed_monitor(with_empty_row) == pytest.approx(printed_monitor(whole), abs=1e-3)


def test_a_path_a_template_and_a_system_message_make_the_prompt(dumps_as, reference, tmp_path):
    row = {"Meta": {"Key": "k7", "source": "web"}, "question": {"stem": "Is {it} so?"}, "choices": ["oak", 5]}
    file = write_lines(tmp_path / "p.jsonl", [row])
    flags = ["--text-column", "question.stem", "--id-column", "meta.key", "--keep", "meta.source"]
    rows, _ = dumps_as(["Is {it} so?"], file, *flags)
    assert rows.select("id", "meta.source").row(0) == ("k7", "web")
    template = r"Q: {question.stem}\nA. {choices.0} B. {choices.-1} {{"
    messages = [{"role": "system", "content": "Be brief."}, user("Q: Is {it} so?\nA. oak B. 5 {")]
    dumps_as([chat(reference, messages)], file, "--template", template, "--chat", "--system", "Be brief.")


def test_a_sample_is_the_same_every_time_and_keeps_each_rows_id_and_labels(run, tmp_path):
    even_ones_empty = [{"text": f"the {n}" if n % 2 else "", "n": n} for n in range(100)]
    file = write_lines(tmp_path / "p.jsonl", even_ones_empty)

    def sample(name, *flags):
        run("dump", file, "--layers", 0, "--keep", "n", "--skip-empty", "--out", tmp_path / name, *flags)
        rows = sl.load(tmp_path / name).scan().sort("row").collect()
        assert rows["id"].to_list() == list(map(str, rows["n"]))
        return rows["n"].to_list()

    five = sample("a", "--sample", 5)
    assert len(five) == 5
    assert five == sorted(five)
    assert five != [1, 3, 5, 7, 9]
    (tmp_path / "a").rename(tmp_path / "again")
    assert sample("again", "--sample", 5) == five
    assert sample("b", "--sample", 5, "--sample-seed", 1) != five
    assert set(five) < set(sample("c", "--sample", 8))
    assert len(sample("d", "--sample", 1000)) == 50
