"""No reader takes a part of a folder, or a damaged one, for the whole."""

from concurrent.futures import ThreadPoolExecutor

import duckdb
import grpc
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1 import steerline_pb2_grpc as services
from support.interrupting import Interrupted, flip_a_bit, stop_after

MANY = [f"the cat sat {number} times" for number in range(600)]
# The usual ways to read a folder without the SDK, by the error that each raises on an unfinished one.
ONE_LINERS = {
    pl.exceptions.PolarsError: lambda folder: pl.read_parquet(f"{folder}/*.parquet"),
    pa.ArrowException: pd.read_parquet,
    duckdb.Error: lambda folder: duckdb.sql(f"from '{folder}/*.parquet'").df(),
}


def assert_unreadable(folder):
    assert list(folder.glob("part-*.parquet"))
    for error, read in ONE_LINERS.items():
        with pytest.raises(error):
            read(folder)


def assert_whole(folder):
    assert [len(read(folder)) for read in ONE_LINERS.values()] == [600] * 3


def test_the_one_liners_fail_until_a_folder_is_whole_and_while_it_is_redone(client, tmp_path):
    with pytest.raises(Interrupted):
        client.dump(MANY, tmp_path, layers=[0], progress=stop_after(300))
    assert_unreadable(tmp_path)
    begun = sl.load(tmp_path, partial=True)
    assert not begun.manifest.complete
    assert np.array_equal(begun.to_numpy(), client.dump(MANY, tmp_path, layers=[0]).to_numpy()[:256])
    assert_whole(tmp_path)

    (tmp_path / "part-000000000256.parquet").unlink()
    with pytest.raises(Interrupted):
        client.dump(MANY, tmp_path, layers=[0], progress=stop_after(0))
    assert_unreadable(tmp_path)
    with pytest.warns(match="does not line up with the input"):
        assert len(sl.load(tmp_path, partial=True).to_numpy()) == 600 - 256
    client.dump(MANY, tmp_path, layers=[0])
    assert_whole(tmp_path)


def test_the_one_liners_fail_on_the_servers_unfinished_folder_too(stub, client, server):
    def dump(count):
        header = pb.DumpHeader(name="cut", capture=pb.CaptureRequest(layers=[0]), rows=600, input_hash="same")
        sent = pb.DumpPrompts(prompts=[pb.Prompt(text=text) for text in MANY[:count]])
        list(stub.Dump(iter([pb.DumpRequest(header=header), pb.DumpRequest(prompts=sent)])))

    with pytest.raises(grpc.RpcError, match="only 300 came"):
        dump(300)
    assert_unreadable(server.data_dir / "cut")
    dump(600)
    assert_whole(server.data_dir / "cut")


def test_scan_answers_as_polars_does_and_notices_a_flipped_bit(client, tmp_path):
    results = client.dump(MANY, tmp_path, layers=[0, 2], labels={"odd": [row % 2 == 1 for row in range(600)]})
    for query in (
        lambda rows: rows,
        lambda rows: rows.select(pl.len()),
        lambda rows: rows.filter(row=300).select("activation"),
        lambda rows: rows.filter(pl.col("row") > 250, "odd").head(20),
        lambda rows: rows.head(520).filter(layer=2).select("id"),
        lambda rows: rows.slice(500, 30),
        lambda rows: rows.filter(pl.col("row") == pl.col("row").max()),
        lambda rows: rows.filter(row=-1),
    ):
        assert query(results.scan()).collect().equals(query(pl.scan_parquet(tmp_path / "*.parquet")).collect())
    shard = tmp_path / "part-000000000256.parquet"
    flip_a_bit(shard)
    with pytest.raises(sl.SteerlineError, match=f"{shard.name} is damaged"):
        sl.load(tmp_path).scan().collect()


def test_a_folder_records_its_engine_and_no_other_resumes_it(client, tmp_path):
    assert client.dump(["a cat"], tmp_path).manifest.engine == "torch"
    manifest = tmp_path / "_manifest.json"
    manifest.write_text(manifest.read_text().replace('"torch"', '"vllm"'))
    with pytest.raises(sl.SteerlineError, match="engine 'vllm', not 'torch'"):
        client.dump(["a cat"], tmp_path)


def test_a_server_whose_rows_have_the_older_meanings_is_refused(stub, tmp_path):
    info = stub.Info(pb.InfoRequest())
    info.ClearField("results_format")

    class Older(services.SteerlineServiceServicer):
        def Info(self, request, context):
            return info

    older = grpc.server(ThreadPoolExecutor(1))
    services.add_SteerlineServiceServicer_to_server(Older(), older)
    port = older.add_insecure_port("127.0.0.1:0")
    older.start()
    try:
        with sl.connect(f"127.0.0.1:{port}") as client, pytest.raises(sl.SteerlineError, match="upgrade the server"):
            client.dump(MANY, tmp_path / "out")
    finally:
        older.stop(None)
    assert not (tmp_path / "out").exists()


def test_a_row_past_a_message_is_skipped_with_its_label_and_in_windows(client, server):
    texts = ["a cat", "~" * 5_000_000, "a dog"]
    assert [tokens.too_long for tokens in client.tokenize(texts)] == [False, True, False]
    with pytest.warns(match="id '1'; skipping"):
        client.dump_on_server(texts, "huge", layers=[0], window=8, labels={"text": texts}, skip_too_long=True)
    assert sl.load(server.data_dir / "huge").scan().collect()["text"].to_list() == ["a cat", "a dog"]


def test_a_row_that_cannot_run_is_named_before_any_other_runs(client, tmp_path):
    for last, asked, problem in (
        (sl.Prompt("a", choices=["1", "2"]), {"steers": [sl.Steer("held", [1], positions="3")]}, "out of range"),
        (sl.Prompt("a", choices=["1", "2", "3"]), {"values": [1, 0]}, "its own choices"),
    ):
        with pytest.raises(sl.SteerlineError, match=f"600.*{problem}"):
            client.dump_scores([*MANY, last], ["1", "2"], tmp_path / "out", **asked)
        assert not (tmp_path / "out").exists()
