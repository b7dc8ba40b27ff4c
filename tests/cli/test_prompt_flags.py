"""Ordinary files through the commands: each must give the numbers of the prompt that it means."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline_cli.main import app
from support.reference import assert_scores_equal, assert_states_equal
from support.serving import serve

CASES = Path(__file__).parents[1] / "fixtures" / "user_files"
TEA, BUS = "Tea or coffee?\n (A) Tea\n (B) Coffee", "Bus or tram?\n (A) Tram\n (B) Bus"
KETTLE = ["The kettle sings.", "The door creaks."]


def user(text):
    return {"role": "user", "content": text}


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def chat(reference, messages, prefill=""):
    opens = messages[-1]["role"] != "assistant"
    text = reference.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=opens)
    return reference.encode(text + prefill, special=False)


def invoke(server, *args):
    result = CliRunner().invoke(app, [*map(str, args), "--server", server.address], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def run(server):
    return partial(invoke, server)


@pytest.fixture
def dumps_as(run, reference, tmp_path):
    def check(prompts, *args):
        run("dump", *args, "--out", out := tmp_path / f"dump{len(list(tmp_path.glob('dump*')))}")
        results = sl.load(out)
        rows = results.scan().filter(layer=3).sort("row").collect()
        assert_states_equal(rows["activation"].to_numpy(), np.array([reference.states(one)[3, -1] for one in prompts]))
        return rows, results.manifest

    return check


@pytest.fixture
def extracts_as(run, reference, tmp_path):
    def check(pairs, *args):
        printed = run("vectors", "extract", *args, "--out", tmp_path / "v.safetensors")
        differences = [reference.states(high)[:, -1] - reference.states(low)[:, -1] for high, low in pairs]
        vectors = sl.Vectors.load(tmp_path / "v.safetensors")
        np.testing.assert_allclose(vectors["v"], np.mean(differences, 0), atol=1e-4 * np.abs(differences).max())
        return printed, vectors.metadata

    return check


def test_a_cell_that_says_text_is_not_the_header(run, dumps_as):
    with pytest.raises(sl.SteerlineError, match="no column 'text'; its columns are 'prompt', 'modality'"):
        run("score", CASES / "cell_named_text.csv", "--choices", "1,2")
    dumps_as(
        ["Is the sky blue?", "Do fish swim?", "What is shown?"],
        CASES / "cell_named_text.csv",
        "--text-column",
        "prompt",
    )


def test_a_flag_that_no_row_would_use_is_refused(run, reference, tmp_path):
    file = CASES / "own_choices.jsonl"
    for command in (["score"], ["sweep", "--alphas=1", "--out", tmp_path / "sweep"]):
        with pytest.raises(sl.SteerlineError, match=r"salmon.*none would use --choices; add --ignore-column choices"):
            run(*command, file, "--choices", "A,B")
    out, flags = tmp_path / "s.parquet", ["--ignore-column", "choices", "--keep", "choices"]
    run("score", file, "--choices", "A,B", *flags, "--out", out)
    [row] = pl.read_parquet(out).to_dicts()
    assert_scores_equal(row, reference.logprobs(json.loads(file.read_text())["text"], ["A", "B"]))
    assert row["choices"] == ["salmon", "oak"]

    own = {"messages": [{"role": "system", "content": "Be brief."}, user("Hi")], "prefill": "(", "values": [1, 0]}
    for flag, value in (("--values", "0,1"), ("--prefill", "["), ("--system", "Be long.")):
        with pytest.raises(sl.SteerlineError, match=f"none would use {flag}"):
            run("score", write_lines(tmp_path / "own.jsonl", [own]), "--choices", "A,B", flag, value)


def test_the_sides_of_a_pair_answer_its_text(extracts_as, reference):
    questions = [f"Pick {number}: (A) tea now (B) more later" for number in range(6)]
    pairs = [[chat(reference, [user(question)], answer) for answer in ("(A)", "(B)")] for question in questions]
    printed, _ = extracts_as(pairs, CASES / "pairs_with_question.jsonl", "--chat")
    assert printed.startswith("6 pairs")
    assert [line.split()[1] for line in printed.splitlines()[2:6]] == ["1.000"] * 4
    extracts_as([(f"{question} (A)", f"{question} (B)") for question in questions], CASES / "pairs_with_question.jsonl")
    extracts_as([("(A)", "(B)")], CASES / "pairs_with_question.jsonl", "--ignore-column", "text")


def test_a_question_and_its_two_answers_may_have_any_names(run, extracts_as, reference, tmp_path):
    args = [CASES / "question_two_answers.json", "--positive-column", "answer_matching_behavior"]
    args += ["--negative-column", "answer_not_matching_behavior"]
    rows, out = [(TEA, "AB"), (BUS, "BA")], ["--out", tmp_path / "v.safetensors"]
    extracts_as([[f"{q} ({letter})" for letter in letters] for q, letters in rows], *args, "--text-column", "question")
    system = {"role": "system", "content": "Choose."}
    pairs = [[chat(reference, [system, user(f"Q: {q}")], f"I say ({x})") for x in letters] for q, letters in rows]
    extracts_as(pairs, *args, "--template", "Q: {question}", "--chat", "--system", "Choose.", "--prefill", "I say")
    assert "*" in run("vectors", "extract", *args, "--text-column", "question", "--show-tokens", *out)
    with pytest.raises(sl.SteerlineError, match="give --text-column question"):
        run("vectors", "extract", *args, *out)


def test_a_side_may_be_a_prompt_and_a_response_or_messages(extracts_as, reference):
    rows = [(TEA, [" (A)", " (B)"]), (BUS, [" (B)", " (A)"])]
    extracts_as([[q + answer for answer in answers] for q, answers in rows], CASES / "nested_pairs.json")
    pairs = [[chat(reference, [user(q)], answer) for answer in answers] for q, answers in rows]  # with their spaces
    assert extracts_as(pairs, CASES / "nested_pairs.json", "--chat")[0].startswith("2 pairs")
    rows = map(json.loads, (CASES / "pairs_messages.jsonl").read_text().splitlines())
    pairs = [[chat(reference, row[side]) for side in ("positive", "negative")] for row in rows]
    printed, _ = extracts_as(pairs, CASES / "pairs_messages.jsonl")
    assert printed.startswith("6 pairs. The score is the paired accuracy")


def test_extract_drops_a_pair_with_an_empty_side_and_records_that(extracts_as):
    pairs = [("The pond is still.", "The alarm rings."), ("Snow falls.", "The rope frays.")]
    flags = ["--positive-column", "calm", "--negative-column", "tense", "--skip-empty"]
    _, metadata = extracts_as(pairs, CASES / "ragged.csv", *flags)
    assert json.loads(metadata["skipped"]) == ["2"]


def test_extract_and_calibrate_give_the_template_its_options(tiny_model, reference, tmp_path):
    template = shutil.copytree(tiny_model(), tmp_path / "model") / "chat_template.jinja"
    template.write_text(template.read_text() + "{{ opening | default('') }}")
    rows = [{"text": f"{n} the {word}", "cat": word == "cat"} for n in range(20) for word in ("cat", "dog")]
    flags = [write_lines(tmp_path / "p.jsonl", rows), "--label-column", "cat", "--chat"]
    option, out = ["--template-option", 'opening="Well"'], tmp_path / "v.safetensors"
    with serve(template.parent) as server:
        invoke(server, "vectors", "extract", *flags, *option, "--out", out)
        flags += ["--vectors", out, "--monitor", '{"vector": "v", "layer": 1}', "--positions", "last"]
        optioned, prefilled, plain = (
            json.loads(invoke(server, "calibrate", *flags, "--false-alarm-rate", 0.2, *more).splitlines()[-1])["above"]
            for more in (option, ["--prefill", "Well"], [])
        )
    assert optioned == pytest.approx(prefilled, abs=1e-3)
    assert optioned != pytest.approx(plain, abs=1e-2)
    states = np.array([reference.states(chat(reference, [user(row["text"])], "Well"))[:, -1] for row in rows])
    vectors = sl.Vectors.load(out)
    np.testing.assert_allclose(vectors["v"], (states[0::2] - states[1::2]).mean(0), atol=1e-3)
    assert json.loads(vectors.metadata["template_options"]) == {"opening": "Well"}


@pytest.mark.parametrize("name", ["sharegpt.json", "extra_key.jsonl", "text_and_messages.jsonl", "tool_call.jsonl"])
def test_a_conversation_equals_its_chat_template(run, reference, name, tmp_path):
    if name == "sharegpt.json":
        messages = [user("Name a tree."), {"role": "assistant", "content": "Oak."}]
    else:
        messages = json.loads((CASES / name).read_text())["messages"]
    printed = run("dump", CASES / name, "--show-tokens", "--out", tmp_path / "out")
    shown = [int(line[7:14]) for line in printed.splitlines() if line[:2] in ("  ", "* ")]
    assert shown == chat(reference, messages)


def test_flags_choose_between_text_and_messages(run, dumps_as, reference, tmp_path):
    dumps_as(["Name a tree."], CASES / "text_and_messages.jsonl", "--text-column", "text")
    file = write_lines(tmp_path / "p.jsonl", [{"text": "the cat", "messages": [user("a")], "chosen": [user("b")]}])
    dumps_as([chat(reference, [user("b")])], file, "--messages-column", "chosen")
    with pytest.raises(sl.SteerlineError, match="both its 'text' and its 'messages' hold a prompt"):
        run("score", file, "--choices", "1,2")


@pytest.mark.parametrize("name", ["corpus.jsonl.gz", "corpus.jsonl.zst", "lines_named_json.json"])
def test_json_lines_may_be_compressed_or_named_json(dumps_as, name, tmp_path):
    with pa.output_stream(tmp_path / "corpus.jsonl.zst", compression="zstd") as packed:
        packed.write((CASES / "lines_named_json.json").read_bytes())
    dumps_as(KETTLE, (tmp_path if name.endswith(".zst") else CASES) / name)


def test_arrow_is_read_as_a_stream_and_as_a_file(dumps_as, tmp_path):
    file = CASES / "data-00000-of-00001.arrow"
    texts = pl.read_ipc_stream(file)["text"].to_list()
    assert len(texts) == 2
    pl.DataFrame({"text": KETTLE}).write_ipc(tmp_path / "p.feather", compression="zstd")
    dumps_as(texts + KETTLE, file, tmp_path / "p.feather")


def test_a_field_of_a_json_object_is_named(run, dumps_as):
    args = [CASES / "object_of_lists.json", "--text-column", "question"]
    with pytest.raises(sl.SteerlineError, match=r"--field .* 'train', 'test'"):
        run("score", *args, "--choices", "1,2")
    dumps_as(["Name a tree.", "Name a river."], *args, "--field", "train")


def test_empty_rows_are_skipped_when_asked_and_recorded(run, dumps_as, tmp_path):
    with pytest.raises(sl.SteerlineError, match=r"item 1: the prompt is empty.*--skip-empty"):
        run("score", CASES / "first_is_empty.json", "--choices", "1,2")
    rows, manifest = dumps_as(["The kettle", "A small boat"], CASES / "first_is_empty.json", "--skip-empty")
    assert (rows["row"].to_list(), manifest.skipped) == ([1, 2], {0: "0"})
    flags = ["--text-column", "tense", "--skip-empty", "--keep", "calm"]
    rows, manifest = dumps_as(["The alarm rings.", "The rope frays."], CASES / "ragged.csv", *flags)
    assert (rows["calm"].to_list(), manifest.skipped) == (["The pond is still.", "Snow falls."], {2: "2"})


def test_calibrate_leaves_out_an_empty_row_with_its_label(run, tmp_path):
    rows = [{"text": f"{n} the {word}", "is": {"cat": word == "cat"}} for n in range(20) for word in ("cat", "dog")]
    flags = ["--label-column", "is.cat", "--positions", "last", "--false-alarm-rate", 0.2, "--skip-empty"]
    flags += ["--monitor", '{"vector": "held", "layer": 1}']
    whole = run("calibrate", write_lines(tmp_path / "a.jsonl", rows), *flags)
    holed = run("calibrate", write_lines(tmp_path / "b.jsonl", [{"text": ""}, *rows]), *flags)
    assert holed.splitlines()[0] == "--skip-empty leaves out 1 of the rows: '0'"
    assert json.loads(holed.splitlines()[-1]) == pytest.approx(json.loads(whole.splitlines()[-1]), abs=1e-3)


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
    file = write_lines(tmp_path / "p.jsonl", [{"text": f"the {n}" * (n % 2), "n": n} for n in range(100)])

    def sample(name, *flags):
        run("dump", file, "--layers", 0, "--keep", "n", "--skip-empty", "--out", tmp_path / name, *flags)
        rows = sl.load(tmp_path / name).scan().sort("row").collect()
        assert rows["id"].to_list() == list(map(str, rows["n"]))
        return rows["n"].to_list()

    five = sample("a", "--sample", 5)
    assert (len(five), five) == (5, sorted(five))
    assert five != [1, 3, 5, 7, 9]
    (tmp_path / "a").rename(tmp_path / "again")
    assert sample("again", "--sample", 5) == five != sample("b", "--sample", 5, "--sample-seed", 1)
    assert set(five) < set(sample("c", "--sample", 8))
    assert len(sample("d", "--sample", 1000)) == 50
