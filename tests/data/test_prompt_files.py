import pytest

from steerline import SteerlineError
from steerline_data.prompt_files import PromptFormat, read_labels, read_prompts
from steerline_data.user_tables import read_table

CLEAN = 'id,text,label\n007, café; au lait ,1\nNA,"null, or\n""so""",0\n'
EXPECTED = [("007", " café; au lait "), ("NA", 'null, or\n"so"')]


def table(tmp_path, content, name="p.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("id,text,label", "\n ID ,Text, Label") + ",,\n\n",
        'id;text;label\n007;" café; au lait ";1\nNA;"null, or\n""so""";0',
        'id\ttext\tlabel\n007\t café; au lait \t1\nNA\t"null, or\n""so"""\t0',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    read = table(tmp_path, content)
    assert [(prompt.id, prompt.text) for prompt in read_prompts(read, PromptFormat())] == EXPECTED
    assert read_labels(read, ["label", "id"]) == {"label": [1, 0], "id": ["007", "NA"]}


def test_distinct_labels_stay_distinct_and_columns_that_are_not_used_are_not_parsed(tmp_path):
    read = table(tmp_path, "text,version,values\na,1.1,family first\nb,1.10,honesty")
    assert read_labels(read, ["version"]) == {"version": ["1.1", "1.10"]}
    assert [prompt.text for prompt in read_prompts(read, PromptFormat())] == ["a", "b"]


def test_lists_in_csv_cells_are_read(tmp_path):
    read = table(tmp_path, 'token_ids,choices,values\n"[1, 2]"," A, B","1,0"\n3,"[""x"", 2]",')
    first, second = read_prompts(read, PromptFormat(scored=True))
    assert (first.token_ids, first.choices, first.values) == ((1, 2), (" A", " B"), (1, 0))
    assert (second.token_ids, second.choices, second.values) == ((3,), ("x", "2"), ())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "id,text\na,x\nb,y\na,z", "line 4: id 'a' is also used at line 2"),
        ("p.csv", "id,text\na,x\nb,", "line 3: the prompt is empty"),
        ("p.csv", "id,text\na,x\n,y", "line 3: its 'id' is empty"),
        ("p.csv", "text\nwell, well", "line 2 has 2 cells"),
        ("p.csv", 'text\n"open\nnext', "line 2 has unbalanced double quotes"),
        ("p.csv", "text,Text\na,b", "two columns are named 'text'"),
        ("p.csv", "text\n", "no rows"),
        ("p.jsonl", '{"text": "a"}\n{text}', "line 2 is not valid JSON"),
        ("p.jsonl", '{"text": 5}', "must be strings"),
        ("p.parquet", "text", "not a Parquet file"),
        ("p.docx", "text", "cannot read .docx"),
    ],
)
def test_a_bad_file_is_told_where_and_why(tmp_path, name, content, message):
    with pytest.raises(SteerlineError, match=message):
        read_prompts(table(tmp_path, content, name), PromptFormat())
