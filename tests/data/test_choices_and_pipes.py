"""How choices, escapes and standard input are read."""

import io
import json
from pathlib import Path

import pytest

import steerline as sl
from steerline_data.prompt import EmptyRow

USER_FILES = Path(__file__).parents[1] / "fixtures" / "user_files"
ASK = {"role": "user", "content": "Is it?"}
YES = {"role": "assistant", "content": "Yes"}
NO = {"role": "assistant", "content": "No"}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def read(tmp_path):
    """Reads a string as a CSV file, and anything else as JSON."""

    def prompts(content, reader=sl.read_prompts, **options):
        if isinstance(content, str):
            path = tmp_path / "p.csv"
            path.write_text(content)
        else:
            path = tmp_path / "p.json"
            path.write_text(json.dumps(content))
        return reader(path, **options)

    return prompts


@pytest.fixture
def piped(monkeypatch):
    """Returns the texts of the prompts that are read from standard input."""

    def texts(content, **options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return [prompt.text for prompt in sl.read_prompts("-", **options)]

    return texts


def test_ids_are_read_as_programs_write_them(read):
    columns = {"choice_id_columns": ["right_id", "wrong_id"]}
    [prompt] = sl.read_prompts(USER_FILES / "pairs_answer_ids.csv", text_column="clean", **columns)
    assert prompt.choices == ((10598,), (14708,))
    assert read("text,right_id,wrong_id\nx,12.0, 7", **columns)[0].choices == ((12,), (7,))
    assert read([{"text": "x", "right_id": [0], "wrong_id": 0}], **columns)[0].choices == ((0,), (0,))


@pytest.mark.parametrize("cell", ["10,598", "10.598", "12.000", "-1", " Rome", True, 1.5])
def test_a_cell_that_may_not_be_one_id_is_refused(read, cell):
    with pytest.raises(sl.SteerlineError, match="item 1: its 'a' must be a token id"):
        read([{"text": "x", "a": cell, "b": 1}], choice_id_columns=["a", "b"])


def test_named_columns_pass_over_a_column_of_choices_and_its_values(read):
    row = {"text": "x\n", "choices": ["oak", "elm", "ash"], "values": [1, 2, 3]}
    [prompt] = read([row | {"gold": " A"}], choice_columns=["gold", "choices.1"])
    assert prompt.choices == (" A", "elm")
    assert prompt.values == ()


def test_a_row_that_lacks_a_choice_is_empty_and_does_not_count_in_a_sample(read):
    table = "text,a,b\n" + "x, A,\n" * 20 + "y, A, B"
    with pytest.raises(sl.SteerlineError, match=r"line 2: one of its choices \(a, b\) is empty.*--skip-empty"):
        read(table, choice_columns=["a", "b"])
    *skipped, kept = read(table, choice_columns=["a", "b"], skip_empty=True, sample=1)
    assert kept.id == "20"
    assert {type(row) for row in skipped} == {EmptyRow}


def test_a_choice_keeps_its_text_and_a_word_that_it_joins_is_pointed_out(read):
    assert read("text,a,b\nFrom 1732 to 17,33,31", choice_columns=["a", "b"])[0].choices == ("33", "31")
    with pytest.warns(match="line 2: .*'It isRome'"):
        assert read("text,a,b\nIt is,Rome,Oslo", choice_columns=["a", "b"])[0].choices == ("Rome", "Oslo")


@pytest.mark.parametrize("options", [{}, {"chat": True}, {"chat": True, "prefill": "I say", "system": "Choose."}])
@pytest.mark.parametrize("question", ["Is it?", "Is it?\n", "It is ("])
def test_a_question_and_its_choice_spell_the_prompt_that_extract_reads(read, question, options):
    rows = [{"text": question, "positive": "Yes", "negative": " No"}]
    [asked] = read(rows, pairs=True, **options)
    [sides] = read(rows, sl.read_pairs, **options)
    for side, choice in zip(sides, asked.choices, strict=True):
        assert asked.messages == side.messages
        assert asked.texts[-1] + choice == side.texts[-1]


@pytest.mark.parametrize(
    "row",
    [
        {"positive": [ASK, YES], "negative": [ASK, NO]},
        {"messages": [ASK], "positive": [YES], "negative": NO},
        {"text": "Is it?", "positive": [YES], "negative": [NO]},
        [[ASK, YES], [ASK, NO]],
        [{"prompt": [ASK], "response": "Yes"}, {"prompt": [ASK], "response": "No"}],
    ],
)
def test_a_conversation_s_last_turn_is_its_answer(read, row):
    assert read([row], pairs=True) == [sl.Prompt(messages=[ASK], id="0", choices=["Yes", "No"])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["It is warm", "It is cold"], "no question"),
        ([{"prompt": "Is it?", "response": "Yes"}, {"prompt": "Is it not?", "response": "No"}], "different questions"),
        ([[ASK, YES], [ASK]], "must end with an answer"),
        ({"question": "Is it?", "positive": "Yes", "negative": "No"}, "--text-column question"),
        (["a", "b", "c"], "a pair's two sides"),
    ],
)
def test_pairs_that_share_no_question_are_not_scored(read, row, message):
    with pytest.raises(sl.SteerlineError, match=f"item 1.*{message}"):
        read([row], pairs=True)


def test_a_row_s_own_choices_come_before_its_sides_and_two_messages_are_a_conversation(read):
    assert read("text,positive,negative,choices\nx,a,b,c", pairs=True)[0].choices == ("c",)
    assert read([[ASK, YES]], pairs=True)[0].messages == (ASK, YES)


def test_escapes_are_read_once_in_every_text_of_a_row(read):
    table = "text,prefill,a,b,part\n" + r"x\ny \\n \d,p\tq,\n,\t,x\ny"
    options = {"escapes": True, "chat": True, "choice_columns": ["a", "b"], "span": ["part"]}
    [prompt] = read(table, **options)
    assert prompt.texts == ["x\ny \\n \\d", "p\tq"]
    assert prompt.choices == ("\n", "\t")
    assert prompt.spans == {"part": "x\ny"}
    assert read(table, escapes=True, template=r"\\n{text}", ignore_column=["prefill"])[0].text == "\\nx\ny \\n \\d"
    [sides] = read("text,positive,negative\n" + r"q\n,a\nb,c", sl.read_pairs, escapes=True)
    assert [side.text for side in sides] == ["q\na\nb", "q\nc"]


def test_a_backslash_in_some_texts_or_in_json_gets_no_warning(read):
    assert read("text\na \\neq b\nplain")[0].text == read(["a \\neq b"])[0].text == "a \\neq b"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("one, two\r\n\r\nthree\r\n", {}),
        ('\ufeffid,text\na,"one, two"\nb,three', {}),
        ('id, text\na, "one, two"\nb, three', {}),
        ("Text\tn\none, two\t1\nthree\t2", {}),
        ('{"text": "one, two"}\n{"text": "three"}', {}),
        ('[\n "one, two",\n "three"\n]', {}),
        ('{"data": ["one, two", "three"]}', {"field": "data"}),
        ('q\n"one, two"\nthree', {"text_column": "q"}),
        ('text\n"one, two"\nthree', {"stdin_format": "csv"}),
    ],
)
def test_standard_input_is_known_by_its_start(piped, content, options):
    assert piped(content, **options) == ["one, two", "three"]


@pytest.mark.parametrize(
    "content",
    [
        "text\nimage",
        "prompt,n\nIs it?,1",
        "My prompts\nid,text\n1,x",
        "Is it a video, text, or both?",
        "[1, 2, 3]\n[4, 5, 6]",
        '// exported\n{"text": "x"}',
    ],
)
def test_standard_input_that_may_be_a_table_or_lines_is_refused_until_it_is_named(piped, content):
    with pytest.raises(
        sl.SteerlineError, match=r"standard input: .* may be a prompt or part of a table.*--stdin-format"
    ):
        piped(content)
    assert piped(content, stdin_format="txt") == content.splitlines()


@pytest.mark.parametrize(
    ("content", "said"),
    [("review,stars\ngreat,5", "one prompt a line"), ("Hello,text\nfoo,bar", "a table"), ('["a"]', "JSON")],
)
def test_the_format_that_was_chosen_for_standard_input_is_said(piped, capsys, content, said):
    piped(content, stdin_format="txt")
    assert not capsys.readouterr().err
    piped(content)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert said in printed.err
    assert "--stdin-format" in printed.err


def test_a_pair_s_answers_take_the_row_s_values_unless_those_are_for_other_choices(read):
    row = {"text": "Is it?", "positive": "Yes", "negative": "No", "values": [1, -1]}
    assert read([row], pairs=True)[0].values == (1, -1)
    assert read([row | {"choices": ["a", "b"]}], positive_column="positive")[0].values == ()


def test_the_sides_of_pairs_are_named_as_in_the_command(read):
    [sides] = read("bad,good\ncold,warm", sl.read_pairs, positive_column="good", negative_column="bad")
    assert [side.text for side in sides] == ["warm", "cold"]


@pytest.mark.parametrize(
    "content",
    [
        "text,choices\n" + r'x,"\nA,\\n"',
        "text,choices\n" + r'x,"[""\nA"", ""\\n""]"',
        [{"text": "x", "choices": [r"\nA", r"\\n"]}],
    ],
)
def test_escapes_are_read_once_in_a_column_of_choices(read, content):
    assert read(content, escapes=True)[0].choices == ("\nA", "\\n")


def test_a_span_of_token_ids_is_refused_where_it_might_count_the_pads(read):
    row = {"input_ids": [5, 6, 7, 8], "part": [1, 2]}
    assert read([row | {"attention_mask": [1, 1, 1, 0]}], span=["part"])[0].spans == {"part": (1, 2)}
    with pytest.raises(sl.SteerlineError, match=r"item 1: .*padded on the left, and its span 'part'"):
        read([row | {"attention_mask": [0, 1, 1, 1]}], span=["part"])
