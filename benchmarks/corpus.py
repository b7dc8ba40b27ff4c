"""`steerline dump` as its input grows: the client's peak memory, and the wait for the first shard."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

import steerline as sl
from served import peak_kibibytes

_ROWS_PER_SHARD = 256
_ROWS_TO_RUN = {10**5: 10**5, 10**6: 10**6, 10**7: 10**5}  # by the input's rows: the largest is only begun


def write_input(file, rows):
    numbers = pl.LazyFrame().select(n=pl.int_range(rows))
    table = numbers.select(id=pl.format("row-{}", "n"), text=pl.format("the cat sat {}", pl.col("n") % 1000))
    table.sink_ndjson(file)


def watch_dump(file, client, rows):
    """Dumps a file until `rows` are written. Returns the seconds until the first shard, and the client's peak in MB."""
    command = [Path(sys.executable).with_name("steerline"), "dump", file, "--layers", "0", "--server", client.address]
    environment = os.environ | {"STEERLINE_TOKEN": client.token}
    first_shard_seconds = 0  # until there is one
    peak = 0
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        with subprocess.Popen([*command, "--out", out], env=environment, stderr=subprocess.DEVNULL) as job:
            shards = 0
            while shards * _ROWS_PER_SHARD < rows and job.poll() is None:
                peak = peak_kibibytes(job.pid) or peak
                shards = len(list(Path(out).glob("part-*")))
                if shards and not first_shard_seconds:
                    first_shard_seconds = time.perf_counter() - began
                time.sleep(0.25 if first_shard_seconds else 0.02)
            assert job.poll() in (None, 0)
            job.kill()
    return first_shard_seconds, peak / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a tiny one ends sooner")
    parser.add_argument("--most", type=int, default=10**6, help="rows to run of each input")
    args = parser.parse_args()
    with sl.launch(args.model) as client, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        for rows, rows_to_run in _ROWS_TO_RUN.items():
            write_input(file, rows)
            rows_run = min(rows_to_run, args.most)
            wait, peak = watch_dump(file, client, rows_run)
            print(
                f"{rows:>10,} rows: first shard after {wait:.1f} s; peak of {peak:.0f} MB over {rows_run:,} rows",
                flush=True,
            )


if __name__ == "__main__":
    main()
