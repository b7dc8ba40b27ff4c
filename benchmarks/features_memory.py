"""Time and peak memory of `steerline features` on made-up dumps, beside those of loading each dump whole.

    python benchmarks/features_memory.py [--tokens 100000 1000000 10000000]

A dump has texts of 128 tokens, on each of which 32 of 16,384 features are active; a few features are dense and most are
rare. Ten million tokens take about 2 GB of temporary disk. A tiny random model is served, in a process that is not
measured, for the tokens' text and the lens.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

TEXT_TOKENS = 128
FEATURES = 16_384
ACTIVE = 32  # on each token
LOAD_WHOLE = "import sys, polars; polars.read_parquet(sys.argv[1] + '/part-*.parquet')"


def make_model(folder: Path) -> None:
    """Writes a tiny model into `model`, and an SAE of it into `sae`."""
    from support import tiny
    from support.sae_files import write_sae

    (folder / "model").mkdir()
    tiny.save("llama", folder / "model")
    write_sae(folder / "sae", tiny.HIDDEN, FEATURES)


def make_dump(folder: Path, tokens: int, address: str) -> None:
    """Writes a finished folder through the store's own writer, under the manifest of a real capture."""
    import steerline as sl
    from steerline_data.store.manifest import write_manifest
    from steerline_data.store.shards import write_shard

    with sl.connect(address) as client:
        real = client.capture(["the cat"], encode="made-up", positions="all")
    manifest = real.manifest.model_copy(update={"rows": -(-tokens // TEXT_TOKENS)})
    for rows in manifest.shards():
        with write_shard(folder, rows, manifest) as writer:
            writer.write(made_up_rows(rows))
    write_manifest(folder, manifest)


def made_up_rows(texts: range):
    import numpy as np
    import pyarrow as pa

    from steerline_data import schemas

    rng = np.random.default_rng(texts.start)
    tokens = len(texts) * TEXT_TOKENS
    rows = np.repeat(texts, TEXT_TOKENS)
    # A token has one feature from each of ACTIVE equal groups, so none twice. A group's first are the commonest.
    group_size = FEATURES // ACTIVE
    in_group = (group_size * rng.random((tokens, ACTIVE)) ** 4).astype(np.int32)
    features = in_group + group_size * np.arange(ACTIVE, dtype=np.int32)
    activations = -np.sort(-rng.exponential(size=(tokens, ACTIVE)).astype(np.float32))  # the strongest first
    offsets = np.arange(tokens + 1, dtype=np.int32) * ACTIVE
    columns = {
        "row": rows,
        "id": rows.astype(str),
        "layer": np.ones(tokens, np.int32),
        "position": np.tile(np.arange(TEXT_TOKENS, dtype=np.int32), len(texts)),
        "token_id": rng.integers(2, 256, tokens, np.int32),
        "features": pa.ListArray.from_arrays(offsets, rng.permuted(features, axis=1).ravel()),
        "activations": pa.ListArray.from_arrays(offsets, activations.ravel()),
        "site": pa.repeat("resid_post", tokens),
        "squared_error": rng.random(tokens, np.float32),
        "squared_deviation": 1 + rng.random(tokens, np.float32),
    }
    return pa.table(columns, schemas.FEATURES)


def in_own_process(function, *arguments) -> None:
    """Keeps this process small, because on Linux a child's peak starts from its parent's."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} failed.")


def measured(*command: object) -> str:
    """Runs a command, and returns its peak memory and its time."""
    began = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return f"{usage.ru_maxrss * bytes_per_unit / 1e6:,.0f} MB, {time.monotonic() - began:.1f} s"


def main() -> None:
    from support.serving import COMMAND, serve

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as made:
        in_own_process(make_model, Path(made))
        sae = f"made-up={made}/sae/resid_post/layer_1"
        with serve(f"{made}/model", "--sae", sae, stderr=subprocess.DEVNULL) as server:
            print("| Tokens | On disk | `steerline features` | `steerline show` | `polars.read_parquet` |")
            print("|---|---|---|---|---|")
            for tokens in args.tokens:
                with tempfile.TemporaryDirectory() as dump:
                    in_own_process(make_dump, Path(dump), tokens, server.address)
                    size = sum(path.stat().st_size for path in Path(dump).iterdir())
                    features = measured(COMMAND, "features", dump, "--server", server.address)
                    summary = measured(COMMAND, "show", dump)
                    whole = measured(sys.executable, "-c", LOAD_WHOLE, dump)
                print(f"| {tokens:,} | {size / 1e6:,.0f} MB | {features} | {summary} | {whole} |", flush=True)


if __name__ == "__main__":
    main()
