"""How a file of prompts is read, whatever its encoding, delimiter, title or format."""

import datetime

import openpyxl
import pytest

from steerline import SteerlineError
from steerline_data.readers.formats.text import read_text
from steerline_data.readers.prompts.labels import read_labels
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts

CLEAN = 'id,text,label\n007, café; au lait ,1\nNA,"null, or\n""so""",0\n'
IDS_AND_TEXTS = [("007", " café; au lait "), ("NA", 'null, or\n"so"')]
pytestmark = pytest.mark.filterwarnings("ignore:.*a space at its start or end")


def table(tmp_path, content, name="p.csv", encoding=None):
    """Saves the bytes or the text, and returns the table that is read from them."""
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompt_table([tmp_path / name], PromptFormat(encoding=encoding))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("id,text,label", "\n ID ,Text, Label") + ",,\n\n",
        'id;text;label\n007;" café; au lait ";1\nNA;"null, or\n""so""";0',
        'id\ttext\tlabel\n007\t café; au lait \t1\nNA\t"null, or\n""so"""\t0',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    read = table(tmp_path, content)
    assert [(prompt.id, prompt.text) for prompt in read_prompts(read, PromptFormat())] == IDS_AND_TEXTS
    assert read_labels(read, ["label", "id"]) == {"label": [1, 0], "id": ["007", "NA"]}


def test_a_code_page_is_read_when_it_is_named_and_a_byte_order_mark_overrules_the_name(tmp_path):
    text = CLEAN + "x,5 €,1"
    for saved_as in ("cp1252", "utf-8-sig", "utf-16"):
        assert table(tmp_path, text.encode(saved_as), encoding="windows-1252").rows == table(tmp_path, text).rows
    with pytest.raises(SteerlineError, match=r"line 2 is not utf-8 at .*caf\\xe9.*--encoding windows-1252"):
        table(tmp_path, text.encode("cp1252"))
    for unknown in ("klingon", "base64"):
        with pytest.raises(SteerlineError, match="is unknown"):
            table(tmp_path, text, encoding=unknown)
    assert table(tmp_path, "text\nжди".encode("cp1251"), encoding="cp1251").rows == [{"text": "жди"}]
    with pytest.raises(SteerlineError, match="cannot be decoded"):
        table(tmp_path, CLEAN.encode("cp1252"), encoding="utf-8")


def test_utf_16_without_a_byte_order_mark_is_read_only_if_its_order_is_named(tmp_path):
    unmarked = CLEAN.encode("utf-16-le")
    with pytest.raises(SteerlineError, match=r"cannot be decoded.*--encoding"):
        table(tmp_path, unmarked, encoding="utf-16")
    assert table(tmp_path, unmarked, encoding="utf-16-le").rows == table(tmp_path, CLEAN).rows


@pytest.mark.parametrize("title", ["My prompts\n", "My prompts, all of them;;\n\nMay;2026;\n", "sep=,\n"])
def test_a_title_above_the_header_is_skipped_with_a_warning(tmp_path, title):
    with pytest.warns(match="the header is row"):
        read = table(tmp_path, title + CLEAN)
    assert read.rows == table(tmp_path, CLEAN).rows
    header_line = len(title.splitlines()) + 1
    assert read.where(0).endswith(f"line {header_line + 1}")


def workbook(path, **sheets):
    """Saves each list of rows as a sheet, whose A4 shows three digits, and returns the table that is read."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["A4"].number_format = "000"
    book.save(path)
    return read_prompt_table([path], PromptFormat())


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    rows = [
        ["Prompts"],
        [],
        ["ID", "Text ", "label"],
        [7, " café; au lait ", 1.0],
        [],
        ["NA", 'null, or_x000D_\n"so"', 0],
    ]
    with pytest.warns(match="the header is row 3"):
        assert workbook(tmp_path / "p.xlsx", notes=[["about"]], data=rows).rows == table(tmp_path, CLEAN).rows
    odd = workbook(tmp_path / "p.xlsx", data=[["text", "kind"], [0.25, True], [datetime.date(2026, 3, 1)]])
    assert odd.rows == [{"text": "0.25", "kind": "TRUE"}, {"text": "2026-03-01", "kind": ""}]
    with pytest.raises(SteerlineError, match="the sheets 'a' and 'b' both hold such a table"):
        workbook(tmp_path / "p.xlsx", a=[["text"], ["x"]], b=[["text"], ["y"]])
    with pytest.raises(SteerlineError, match=r"row 2: its 'text' is the error #NAME\?"):
        read_prompts(workbook(tmp_path / "p.xlsx", a=[["text"], ["#NAME?"]]), PromptFormat())


def test_several_files_and_globs_are_one_table(tmp_path):
    (tmp_path / "b.csv").write_text("label;Text\n2;two")
    (tmp_path / "a.csv").write_text("text,label\none,1")
    (tmp_path / "c[1].tsv").write_text("text\nthree")
    read = read_prompt_table([tmp_path / "*.csv", tmp_path / "c[1].tsv"], PromptFormat())
    prompts = read_prompts(read, PromptFormat())
    assert [(prompt.id, prompt.text) for prompt in prompts] == [("0", "one"), ("1", "two"), ("2", "three")]
    assert read_labels(read, ["label"]) == {"label": [1, 2, None]}
    for names, message in [(["a.csv", "*.csv"], r"a\.csv is given twice"), (["*.json"], "no such file")]:
        with pytest.raises(SteerlineError, match=message):
            read_prompt_table([tmp_path / name for name in names], PromptFormat())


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
        ("p.csv", "id,text\na,x\nb,y\na,z", "line 4: id 'a' is also used at .*line 2"),
        ("p.csv", "id,text\na,x\nb,", "line 3: the prompt is empty"),
        ("p.csv", "id,text\na,x\n,y", "line 3: its 'id' is empty"),
        ("p.csv", "text\nwell, well", "line 2 has 2 cells"),
        ("p.csv", 'text\n"open\nnext', "line 2 has unbalanced double quotes"),
        ("p.csv", "text,Text\na,b", "two columns are named 'text'"),
        ("p.csv", "text\n", "no rows"),
        ("p.jsonl", '{"text": "a"}\n{text}', "line 2 is not valid JSON"),
        ("p.jsonl", '{"text": 5}', "must be strings"),
        ("p.parquet", "text", "not a Parquet file"),
        ("p.csv", b"text\n\x81\x8d\xff", "cannot be decoded.*--encoding"),
        ("p.csv", b"\xef\xbb\xbftext\ncaf\xe9", "cannot be decoded.*--encoding"),
        ("p.csv", CLEAN.encode("utf-16-le"), "cannot be decoded.*--encoding"),
        ("p.csv", "id,text\na,x\nid,text\nb,y", "line 3 repeats the header"),
        ("p.xlsx", "text", "not an Excel workbook"),
        ("p.docx", "text", "cannot read .docx"),
    ],
)
def test_a_bad_file_is_told_where_and_why(tmp_path, name, content, message):
    with pytest.raises(SteerlineError, match=message):
        read_prompts(table(tmp_path, content, name), PromptFormat())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_is_empty_whatever_its_encoding(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("".encode(encoding))
    assert read_text(tmp_path / "p.txt") == ""
