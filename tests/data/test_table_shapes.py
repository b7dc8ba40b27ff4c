"""The shapes in which data sets keep prompts, conversations, pairs and labels."""

import json
from pathlib import Path

import polars as pl
import pytest

from steerline import Prompt, SteerlineError
from steerline_data.prompt import EmptyRow
from steerline_data.readers.prompts.labels import read_labels
from steerline_data.readers.prompts.pairs import read_pairs
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts

USER_FILES = Path(__file__).parents[1] / "fixtures" / "user_files"
ASK = {"role": "user", "content": "Is it?"}
YES = {"role": "assistant", "content": "Yes"}
NO = {"role": "assistant", "content": "No"}


def prompts(path, content=None, **flags):
    """Returns the file's prompts. Any content is saved there first: a string as it is, and the rest as JSON."""
    if content is not None:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    form = PromptFormat(**flags)
    return read_prompts(read_prompt_table([path], form), form)


def pair(tmp_path, row, **flags):
    """Returns the positive and the negative prompt of a file with this one row."""
    (tmp_path / "p.json").write_text(json.dumps([row]))
    [sides] = read_pairs([tmp_path / "p.json"], PromptFormat(**flags))
    return sides


@pytest.mark.parametrize(
    "content",
    [
        "word\ncat\ntext\ndog",
        ",prompt,modality\n0,Is it?,text\n1,And this?,image",
        "prompt,modality,\nIs it?,text,checked\nAnd this?,text,",
        'prompt,n\n"Read this:\nid,text,label\n1,a,b",1',
        'prompt\n"one, text, two"\nthree',
    ],
)
def test_a_row_of_data_is_never_the_header(tmp_path, content):
    with pytest.raises(SteerlineError, match="has no column 'text'; its columns are"):
        prompts(tmp_path / "p.csv", content)


def test_a_space_after_each_delimiter_is_not_part_of_the_cell(tmp_path):
    with pytest.warns(match="line 4: the text has a space at its start or end; it is read as it is"):
        read = prompts(tmp_path / "p.csv", 'id, text\na, "well, well"\nb, plain\nc, " Yes"')
    assert [prompt.text for prompt in read] == ["well, well", "plain", " Yes"]


def test_numbers_are_numbers_however_they_are_written_and_codes_are_not(tmp_path):
    (tmp_path / "p.csv").write_text(f"text,a,b,c\nx,5.0e-01,12e3,{'[' * 5000}\ny, 2 ,7,1")
    labels = read_labels(read_prompt_table([tmp_path / "p.csv"], PromptFormat()), ["a", "b", "c"])
    assert labels == {"a": [0.5, 2], "b": ["12e3", "7"], "c": ["[" * 5000, "1"]}


@pytest.mark.parametrize("cells", [["0,5", "1200,25"], ["0.5", "1,200.25"], ["1", "2", "n/a"]])
def test_a_column_that_is_nearly_numbers_stays_text_and_says_so(tmp_path, cells):
    (tmp_path / "p.csv").write_text("text;score\n" + "\n".join(f"x;{cell}" for cell in cells))
    with pytest.warns(match=r"line \d: .* is not a plain number"):
        assert read_labels(read_prompt_table([tmp_path / "p.csv"], PromptFormat()), ["score"]) == {"score": cells}


@pytest.mark.parametrize(("text", "kind"), [("a\xa0b", "no-break space"), ("cafe\u0301", "separate characters")])
def test_characters_that_do_not_show_are_kept_and_pointed_out(tmp_path, text, kind):
    (tmp_path / "p.txt").write_text(text, encoding="utf-8")
    with pytest.warns(match=f"line 1: .*{kind}"):
        assert prompts(tmp_path / "p.txt")[0].text == text


def test_content_parts_and_tool_calls_pass_whole_and_parquets_nulls_do_not(tmp_path):
    for name in ("content_parts.jsonl", "tool_call.jsonl"):
        assert list(prompts(USER_FILES / name)[0].messages) == json.loads((USER_FILES / name).read_text())["messages"]
    with_null = [ASK | {"weight": None}, YES | {"weight": 1}]
    pl.DataFrame({"messages": [with_null]}).write_parquet(tmp_path / "p.parquet")
    assert list(prompts(tmp_path / "p.parquet")[0].messages) == [ASK, YES | {"weight": 1}]


def test_sharegpts_system_prompt_and_tool_turns_become_messages(tmp_path):
    call = {"name": "clock", "arguments": {"zone": "UTC"}}
    turns = [("human", "Is it?"), ("function_call", json.dumps(call)), ("observation", "noon"), ("gpt", "Yes")]
    row = {"system": "Be brief.", "conversations": [{"from": who, "value": said} for who, said in turns]}
    assert list(prompts(tmp_path / "p.json", row)[0].messages) == [
        {"role": "system", "content": "Be brief."},
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "noon"},
        YES,
    ]


@pytest.mark.parametrize(
    ("question", "answer", "joined"),
    [
        ("Is it?", "Yes", "Is it? Yes"),
        ("Is it?", " Yes", "Is it? Yes"),
        ("Is it?\n", "Yes", "Is it?\nYes"),
        ("It is (", "A", "It is (A"),
        ("It is", ".", "It is."),
        ("它是", "猫", "它是猫"),
        ("มันคือ", "แมว", "มันคือแมว"),
        ("그것은", "고양이", "그것은 고양이"),
        ("Đó là cà phê hay trà nhỉ", "Trà", "Đó là cà phê hay trà nhỉ Trà"),
        ("यह है", "बिल्ली", "यह है बिल्ली"),
        ('Is it "safe"', "Yes", 'Is it "safe" Yes'),
        ('It said "', "Yes", 'It said "Yes'),
        ("**Answer:**", "Yes", "**Answer:** Yes"),
        ("It is **", "Yes", "It is **Yes"),
        ("2 + 2 =", 4, "2 + 2 = 4"),
    ],
)
def test_an_answer_gets_a_space_only_where_words_would_run_together(tmp_path, question, answer, joined):
    row = {"text": question, "positive": answer, "negative": "no"}
    as_text, _ = pair(tmp_path, row)
    assert as_text == Prompt(joined)
    as_chat, _ = pair(tmp_path, row, chat=True)
    assert as_chat.prefill == str(answer)


def test_a_pair_with_an_empty_response_is_skipped_whole(tmp_path):
    side = {"prompt": "Is it?", "response": "Yes"}
    rows = [{"positive": side, "negative": side | {"response": None}}, {"positive": side, "negative": "No"}]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    pairs = read_pairs([tmp_path / "p.json"], PromptFormat(skip_empty=True))
    assert pairs == [EmptyRow("0"), (Prompt("Is it? Yes"), Prompt("No"))]


def test_a_text_that_is_the_conversation_in_a_template_gives_way_to_it(tmp_path):
    row = {"text": "<|user|>\nIs it?</s><|assistant|>\nYes</s>", "messages": [ASK, YES]}
    assert list(prompts(tmp_path / "p.json", [row])[0].messages) == [ASK, YES]


def test_preference_data_is_read_with_its_question_once(tmp_path):
    expected = (Prompt(messages=[ASK, YES]), Prompt(messages=[ASK, NO]))
    whole = {"positive": [ASK, YES], "negative": [ASK, NO]}
    answers = {"positive": [YES], "negative": [NO]}
    assert pair(tmp_path, whole | {"prompt": "Is it?"}) == expected
    assert pair(tmp_path, whole | {"text": "Is it?"}) == expected
    assert pair(tmp_path, answers | {"prompt": [ASK]}, messages_column="prompt") == expected
    pl.DataFrame({side: [json.dumps(cell)] for side, cell in whole.items()}).write_csv(tmp_path / "p.csv")
    assert read_pairs([tmp_path / "p.csv"], PromptFormat()) == [expected]
    for row, message in (
        (answers | {"prompt": [ASK]}, "--messages-column prompt"),
        (whole | {"text": "Why?"}, "a question of its own"),
        ({"text": "Is it?", "positive": "Is it? Yes", "negative": "Is it? No"}, "read twice"),
        ({"positive": "Yes", "negative": ""}, "'negative' is empty.*--skip-empty"),
    ):
        with pytest.raises(SteerlineError, match=message):
            pair(tmp_path, row)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("p.json", [{"a": {"b": "x"}}], {"text_column": "a.c"}, "no column 'a.c'; its first 'a' is {'b'"),
        ("p.json", [{"a": ["x"]}], {"template": "{a}"}, r"as in \{a.0\}"),
        ("p.json", [{"a": "x"}], {"template": "{a:>999999999}"}, "is not understood"),
        ("p.json", [{"a": "x"}], {"template": "{a.__class__}"}, "no column"),
        ("p.json", [{"a": "x"}, {"b": "y"}], {"template": "Q: {a}"}, "item 2: the prompt is empty"),
        ("p.json", ["x"], {"system": "Hi"}, "needs messages"),
        ("p.json", ["x"], {"ignore_column": ["choice"]}, "no column 'choice'"),
        ("p.json", ["", None], {"skip_empty": True}, "every row is empty"),
        ("p.json", {"data": {"train": ["x"]}}, {"field": "train"}, "no field 'train'; its lists are 'data.train'"),
        ("p.json", ["cut \ud83d"], {}, "half of a character"),
        ("p.json", [{"text": "x", "values": [10**400]}], {"scored": True}, "must be finite"),
        ("p.csv", "text\nx", {"field": "train"}, "from a JSON file"),
        ("p.csv", "My prompts\ntext\nx", {}, "If line 2 is the header"),
        ("p.csv", "```\nid,text\n1,x\n```", {}, "line 4 is a Markdown code fence"),
        ("p.jsonl.gz", "text", {}, "not a whole gzip file"),
        ("p.tar.gz", "text", {}, r"cannot read \.tar\.gz files"),
        ("p.arrow", "text", {}, "not an Arrow file"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*the header is row")
def test_a_mistake_is_named(tmp_path, name, content, flags, message):
    with pytest.raises(SteerlineError, match=message):
        prompts(tmp_path / name, content, **flags)
