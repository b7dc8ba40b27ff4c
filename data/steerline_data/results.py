"""Reading what the service made, from a folder or from memory."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers
from steerline_data.store import Manifest, open_shard, read_manifest, shard_path

if TYPE_CHECKING:
    import polars as pl

_SHUFFLE_BYTES = 256 << 20


def to_frame(table: pa.Table) -> "pl.DataFrame":
    import polars as pl  # here and not above, because the server runs without it

    return pl.DataFrame(table)


def load(folder: str | os.PathLike[str]) -> "Results":
    """Opens a finished dump, sweep or folder of scores."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    shards = [shard_path(folder, rows) for rows in manifest.shards()]
    found = sum(shard.exists() for shard in shards)
    if found < len(shards):
        raise SteerlineError(
            f"{folder} is incomplete, with {found} of {len(shards)} shards; run the same command again to finish it"
        )
    for shard in shards:
        with open_shard(shard, manifest):
            pass
    return Results(manifest, shards)


class Results:
    """A table in the input's order. After a capture with choices, `scores` holds the scores of the same pass."""

    def __init__(self, manifest: Manifest, source: list[Path] | pa.Table, scores: "pl.DataFrame | None" = None) -> None:
        self.manifest = manifest
        self.scores = scores
        self._source = source

    def __repr__(self) -> str:
        return f"Results({self.manifest.kind} of {self.manifest.rows} prompts on {self.manifest.model})"

    def scan(self) -> "pl.LazyFrame":
        import polars as pl

        if isinstance(self._source, list):
            return pl.scan_parquet(self._source, glob=False, hive_partitioning=False)
        return to_frame(self._source).lazy()

    def to_numpy(self, layers: Sequence[int] | None = None) -> NDArray[np.float32]:
        """[prompts, layers, hidden], or [prompts, layers, vectors] for projections; layers in the order asked for.

        Where a prompt has several positions, the first axis runs over all of them, prompt after prompt.
        """
        if self.manifest.kind != "dump":
            raise SteerlineError(f"a {self.manifest.kind} has no activations; read it with scan()")
        if skipped := self.manifest.skipped:
            warnings.warn(
                f"{len(skipped)} rows were skipped, so the array does not line up with the input; see manifest.skipped",
                stacklevel=2,
            )
        stored: list[int] = self.manifest.request["layers"]
        wanted = stored if layers is None else list(layers)
        if absent := [layer for layer in wanted if layer not in stored]:
            raise SteerlineError(f"layer {absent[0]} was not captured; the layers are {format_layers(stored)}")
        vectors = self.manifest.request.get("project") or []
        column, per_layer = ("projection", len(vectors)) if vectors else ("activation", 1)
        per_token = len(stored) * per_layer
        groups = self._row_groups()
        out, done = None, 0
        # A token's rows are adjacent (by layer, then vector) but may straddle two row groups.
        for group in groups:
            values = group.read()[column].combine_chunks()
            values = (values if vectors else values.flatten()).to_numpy().reshape(len(values), -1)
            if out is None:
                tokens = sum(group.rows for group in groups) // per_token
                out = np.empty((tokens, len(wanted), per_layer, values.shape[1]), np.float32)
            token, within = np.divmod(np.arange(done, done + len(values)), per_token)
            for slot, layer in enumerate(wanted):
                rows = np.flatnonzero(within // per_layer == stored.index(layer))
                out[token[rows], slot, within[rows] % per_layer] = values[rows]
            done += len(values)
        assert out is not None  # no table is written without rows
        return out.reshape(len(out), len(wanted), -1)

    def batches(self, size: int, shuffle: int | None = None) -> Iterator["pl.DataFrame"]:
        """Every row once, in frames of `size` rows but for the last, holding a few hundred MB at most.

        With a seed in `shuffle`, row groups are drawn at random from the whole table and their rows are mixed.
        """
        if size < 1:
            raise SteerlineError(f"a batch's size must be 1 or more, not {size}")
        rng = np.random.default_rng(shuffle)
        groups = self._row_groups()
        if shuffle is not None:
            groups = [groups[index] for index in rng.permutation(len(groups))]
        held: list[pa.Table] = []
        for group in groups:
            held.append(group.read())
            last = group is groups[-1]
            if not last and shuffle is not None and sum(table.nbytes for table in held) < _SHUFFLE_BYTES:
                continue
            table = pa.concat_tables(held)
            if shuffle is not None:
                table = table.take(rng.permutation(len(table)))
            count = math.ceil(len(table) / size) if last else len(table) // size
            for start in range(0, count * size, size):
                yield to_frame(table.slice(start, size))
            # take() copies, where a slice would keep the whole table alive.
            held = [table.take(np.arange(count * size, len(table)))]

    def _row_groups(self) -> list["_RowGroup"]:
        if not isinstance(self._source, list):
            return [_RowGroup(len(batch), partial(pa.table, batch)) for batch in self._source.to_batches()]
        groups = []
        for path in self._source:
            with open_shard(path, self.manifest) as file:
                sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
            groups += [_RowGroup(size, partial(_read_group, path, self.manifest, at)) for at, size in enumerate(sizes)]
        return groups


class _RowGroup(NamedTuple):
    rows: int
    read: Callable[[], pa.Table]


def _read_group(path: Path, manifest: Manifest, index: int) -> pa.Table:
    with open_shard(path, manifest) as file:
        return file.read_row_group(index)
