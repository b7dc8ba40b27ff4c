"""Small table files that unpack without bound are read or refused, under a cap on memory and processor time."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import steerline as sl
from support.capped import run_capped

WORKBOOK = Path(__file__).parents[1] / "fixtures/user_files/far_formatted_cell.xlsx"
FAR_ROW = b'<row r="1048576"><c r="XFD1048576" s="1" t="n" /></row>'  # the last in WORKBOOK, which has only a format
# With no model named, the command stops with this message as soon as it has read the prompts.
WAS_READ = "give either --model"
MIB = 1 << 20


def workbook(rows, padding=0):
    """Returns a writer of the sample workbook, with these rows and so many spaces in place of its far row."""

    def write(path):
        replacement = rows.encode() + b" " * padding
        with zipfile.ZipFile(WORKBOOK) as sample, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
            for name in sample.namelist():
                out.writestr(name, sample.read(name).replace(FAR_ROW, replacement))

    return write


def text(content):
    return lambda path: path.write_text(content)


def gzipped(block, times, start=b""):
    return lambda path: path.write_bytes(gzip.compress(start) + gzip.compress(block) * times)


def repeated(rows):
    """Returns a table whose every row is one long text, which is stored once."""
    return pa.table({"text": pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["a" * MIB])})


def many_batches(path):
    batch = pa.record_batch({"text": ["a" * 16 * MIB]})
    with pa.ipc.new_stream(path, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for _ in range(128):
            writer.write_batch(batch)


def many_rows(path):
    table = pa.table({"text": pa.nulls(10**6, pa.string())})
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(50):
            writer.write_table(table)


def nested(depth):
    return "[" * depth + "]" * depth


FILES = {  # what writes each file, and a part of the command's message
    "far_cell.xlsx": (lambda path: path.write_bytes(WORKBOOK.read_bytes()), WAS_READ),
    "far_row.xlsx": (workbook('<row r="999999999999"><c r="A3" s="1"/></row>'), "10,000,000 cells"),
    "far_cells.xlsx": (workbook("".join(f'<row><c r="XFD{n}" s="1"/></row>' for n in range(3, 50_000))), "cells"),
    "padded.xlsx": (workbook("", 40 * MIB), "32 MiB of XML"),
    "deep_cell.csv": (text(f"messages\n{nested(100_000)}"), "line 2: lists and objects are nested more than 64"),
    "deep_extra.jsonl": (text(f'{{"messages": [{{"role": "user", "content": "a", "x": {nested(900)}}}]}}'), "than 64"),
    "deep.json": (text(nested(100_000)), "nested more than 64"),
    "sparse.jsonl": (text("\n".join(json.dumps({"text": "a", f"k{n}": 1}) for n in range(20_000))), WAS_READ),
    "wide.csv": (text(",".join(["text", *map(str, range(200_000)), "7"])), "two columns are named '7'"),
    "long.txt.gz": (gzipped(b"a" * 8 * MIB, 100), "128 MiB"),
    "lines.txt.gz": (gzipped(b"a\n" * MIB, 50), "1,100,000 rows"),
    "objects.json.gz": (gzipped(b"{}," * MIB, 40, b"["), "10,000,000 cells"),
    "repeated.parquet": (lambda path: pq.write_table(repeated(100_000), path, store_schema=False), "128 MiB"),
    "rows.parquet": (many_rows, "1,100,000 rows"),
    "repeated.feather": (lambda path: pyarrow.feather.write_feather(repeated(100_000), path), "128 MiB"),
    "batches.arrow": (many_batches, "128 MiB"),
}


@pytest.fixture(scope="module")
def stderr(tmp_path_factory):
    """Maps each file's name to what `steerline dump` printed for it."""
    folder = tmp_path_factory.mktemp("huge")
    for name, (write, _) in FILES.items():
        write(folder / name)
    commands = {name: ["dump", name, "--out", f"{name}.out"] for name in FILES}
    imports = ["openpyxl", "pyarrow.parquet", "steerline"]
    return run_capped(folder, commands, imports=imports, more_bytes=1536 * MIB, seconds=20)


@pytest.mark.parametrize("name", FILES)
def test_a_table_is_read_or_refused_in_one_line(stderr, name):
    _, message = FILES[name]
    [line] = stderr[name].splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_a_far_format_adds_no_prompt(steerline, server, tmp_path, stderr):
    assert WAS_READ in stderr["far_cell.xlsx"]  # else it is not safe to run without the caps
    assert steerline("dump", WORKBOOK, "--server", server.address, "--out", tmp_path / "out").returncode == 0
    assert sl.load(tmp_path / "out").manifest.rows == 1
