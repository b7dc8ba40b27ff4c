"""Reading what the service made, from a folder or from memory."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers
from steerline_data.store.batches import Arrays, Batches, RowGroup, to_arrays
from steerline_data.store.manifest import Manifest, begun_manifest, read_manifest, shard_path
from steerline_data.store.shards import open_shard
from steerline_data.store.verified import (
    check_verified_folders,
    groups_with_exact_rows,
    verified_folder,
    with_exact_rows,
)

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure


def to_frame(table: pa.Table) -> "pl.DataFrame":
    import polars as pl  # here and not above, because the server runs without it

    return pl.DataFrame(table)


def load(folder: str | os.PathLike[str], *, partial: bool = False) -> "Results":
    """Opens a finished folder of results. With `partial`, opens the rows that an unfinished one has."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    shards = [shard_path(folder, rows) for rows in manifest.shards()]
    present = [shard for shard in shards if shard.exists()]
    verified = _finished_verification(folder, manifest)
    lacks_verification = manifest.verified > 0 and verified is None
    complete = present == shards and not manifest.may_outlast_its_shards and not lacks_verification
    if not complete and not (partial and present):
        raise _incomplete(folder, manifest, len(present))
    for shard in present:
        with open_shard(shard, manifest):  # which refuses a shard that is cut short, or another job's
            pass
    return Results(manifest.model_copy(update={"complete": complete}), present, verified=verified)


def _finished_verification(folder: Path, manifest: Manifest) -> "Results | None":
    """Opens the exact rows of an estimated patch, if it has any and every pair has them."""
    inner = verified_folder(folder, manifest.verified)
    if not manifest.verified or not begun_manifest(inner):
        return None
    check_verified_folders(folder, manifest)
    verified = load(inner, partial=True)
    return verified if verified.manifest.complete else None


def _incomplete(folder: Path, manifest: Manifest, present: int) -> SteerlineError:
    expected = str(len(manifest.shards()))
    if manifest.streamed:
        expected += " or more"
    remedy = "run the same command again to finish it"
    if present:
        remedy += ", or read what is there with load(folder, partial=True)"
    if present == len(manifest.shards()) and not manifest.streamed:
        return SteerlineError(f"{folder} is incomplete, since its estimates are not yet verified; {remedy}")
    return SteerlineError(f"{folder} is incomplete, with {present} of {expected} shards; {remedy}")


class Results:
    """A table in the input's order. After a capture with choices, `scores` holds the scores of the same pass."""

    def __init__(
        self,
        manifest: Manifest,
        rows: list[Path] | pa.Table,
        scores: "pl.DataFrame | None" = None,
        verified: "Results | None" = None,
    ) -> None:
        """`rows` is a folder's shards, or a table in memory. `verified` has the exact rows for those estimates."""
        self.manifest = manifest
        self.scores = scores
        self._rows = rows
        self._verified = verified

    def __repr__(self) -> str:
        return f"Results({self.manifest.kind} of {self.manifest.rows} prompts on {self.manifest.model})"

    def _repr_html_(self) -> str:
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.of_results import quick_overview

        return displayed(self, lambda: quick_overview(self))

    @property
    def is_partial(self) -> bool:
        """Whether these are the rows that an unfinished folder has. A file is whole, whatever its manifest says."""
        return isinstance(self._rows, list) and not self.manifest.complete

    def fits_in(self, *, stored_bytes: int, rows: int) -> bool:
        """Tells whether the table is no larger than this. It reads no rows, and opens no file of a large folder."""
        sizes = [shard.stat().st_size for shard in self._rows] if isinstance(self._rows, list) else [self._rows.nbytes]
        return sum(sizes) <= stored_bytes and sum(group.rows for group in self._own_row_groups()) <= rows

    def head(self, rows: int = 5) -> "pl.DataFrame":
        """Returns at most so many of the first stored rows. Of a folder, it reads only the start of one shard."""
        if not isinstance(self._rows, list):
            return to_frame(self._rows.slice(0, rows))
        return to_frame(_read_group(self._rows[0], self.manifest, 0, None).slice(0, rows))

    def scan(self) -> "pl.LazyFrame":
        """Reads only the columns that a query needs, and checks them against their checksums."""
        if isinstance(self._rows, list) or self._verified:
            return self.scan_in_parts()
        return to_frame(self._rows).lazy()

    def scan_in_parts(self) -> "pl.LazyFrame":
        """Does `scan` a row group at a time, so that a query on a table in memory need not hold it twice."""
        from polars.io.plugins import register_io_source

        return register_io_source(self._frames, schema=to_frame(self._no_rows()).schema)

    def _no_rows(self) -> pa.Table:
        """Returns an empty table with these columns."""
        if isinstance(self._rows, list):
            with open_shard(self._rows[0], self.manifest) as file:
                empty = file.schema_arrow.empty_table()
        else:
            empty = self._rows.schema.empty_table()
        return with_exact_rows(empty, self._verified._no_rows()) if self._verified else empty

    def to_numpy(self, layers: Sequence[int] | None = None) -> NDArray[np.float32]:
        """Returns [prompts, layers, hidden], or [prompts, layers, vectors] for projections.

        The layers are in the order asked for. Where a prompt has several positions, the first axis runs over all of
        them, prompt after prompt.
        """
        if self.manifest.kind != "dump":
            raise SteerlineError(f"a {self.manifest.kind} has no activations; read it with scan()")
        if self.manifest.request.get("lens") or self.manifest.sae_name:
            raise SteerlineError("this dump holds lists of tokens or features, and no array; read it with scan()")
        if skipped := self.manifest.skipped:
            warnings.warn(
                f"{len(skipped)} rows were skipped, so the array does not line up with the input; see manifest.skipped",
                stacklevel=2,
            )
        if self._has_gaps():
            warnings.warn(
                "shards are missing before others, so the array does not line up with the input; use scan()'s `row`",
                stacklevel=2,
            )
        return self.states(layers)

    def summary(self, by: str | Sequence[str] | None = None, *, contrast: str | None = None) -> "pl.DataFrame":
        """Returns a row for each case, grid point or layer, and each value of the columns `by`, with a 95% interval."""
        from steerline_data.summaries.summary import summarise

        return summarise(self.scan(), by, contrast).table

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        by: str | Sequence[str] | None = None,
        *,
        contrast: str | None = None,
    ) -> "Figure":
        """Draws the summary, and saves it if given a .png, .svg or .pdf."""
        from steerline_data.summaries.plot import plot_summary
        from steerline_data.summaries.summary import summarise

        return plot_summary(summarise(self.scan(), by, contrast), path)

    def states(self, layers: Sequence[int] | None) -> NDArray[np.float32]:
        """Returns what `to_numpy` does, for a caller that lines the rows up by `scan` and needs no warning.

        The table has a row for each token, stored layer and vector, in that order. With the layers [3, 5] and two
        vectors, row 6 is thus token 1, layer 5, vector 0. States count as one vector, whose values are `hidden` wide.
        """
        stored_layers: list[int] = self.manifest.request["layers"]
        wanted_layers = stored_layers if layers is None else list(layers)
        if absent := [layer for layer in wanted_layers if layer not in stored_layers]:
            raise SteerlineError(f"layer {absent[0]} was not captured; the layers are {format_layers(stored_layers)}")
        projected_on = self.manifest.request.get("project")
        rows_per_layer = len(projected_on) if projected_on else 1
        rows_per_token = len(stored_layers) * rows_per_layer
        groups = self.row_groups()
        tokens = sum(group.rows for group in groups) // rows_per_token
        states = None  # [tokens, wanted layers, vectors, width], made once the width is known
        first_row = 0
        for group in groups:  # a token's rows may straddle two of them
            values = _read_projections(group) if projected_on else _read_activations(group)  # [rows, width]
            if states is None:
                states = np.empty((tokens, len(wanted_layers), rows_per_layer, values.shape[1]), np.float32)
            rows = np.arange(first_row, first_row + len(values))
            token, row_in_token = np.divmod(rows, rows_per_token)  # each [rows]
            stored_index, vector = np.divmod(row_in_token, rows_per_layer)
            for wanted_index, layer in enumerate(wanted_layers):
                of_layer = np.flatnonzero(stored_index == stored_layers.index(layer))
                states[token[of_layer], wanted_index, vector[of_layer]] = values[of_layer]
            first_row += len(values)
        assert states is not None  # no table is written without rows
        return states.reshape(tokens, len(wanted_layers), -1)

    @overload
    def batches(
        self, size: int, shuffle: int | None = None, *, arrays: Literal[False] = False
    ) -> Batches["pl.DataFrame"]: ...

    @overload
    def batches(self, size: int, shuffle: int | None = None, *, arrays: Literal[True]) -> Batches[Arrays]: ...

    @overload
    def batches(
        self, size: int, shuffle: int | None = None, *, arrays: bool
    ) -> Batches["pl.DataFrame"] | Batches[Arrays]: ...

    def batches(
        self, size: int, shuffle: int | None = None, *, arrays: bool = False
    ) -> Batches["pl.DataFrame"] | Batches[Arrays]:
        """Gives every row once, in frames of `size` rows but for the last, holding a few hundred MB at most.

        With a seed in `shuffle`, row groups are drawn at random from the whole table and their rows are mixed.
        With `arrays`, a batch is a dict of NumPy arrays, which a torch DataLoader turns into tensors.
        """
        if size < 1:
            raise SteerlineError(f"a batch's size must be 1 or more, not {size}")
        if arrays:
            return Batches(self.row_groups(), size, shuffle, to_arrays)
        return Batches(self.row_groups(), size, shuffle, to_frame)

    def _frames(
        self, columns: list[str] | None, predicate: "pl.Expr | None", limit: int | None, _batch_size: int | None
    ) -> Iterator["pl.DataFrame"]:
        """Yields the frames that polars asks of `scan`. As polars means it, `limit` counts rows before the filter."""
        tested_columns = [] if predicate is None else _each_once(predicate.meta.root_names())
        needed_columns = None
        if columns is not None:
            needed_columns = _each_once([*columns, *tested_columns]) or ["row"]  # a count of rows asks for none
        for group in self.row_groups():
            if _may_match(group, predicate, tested_columns):
                frame = to_frame(group.read(needed_columns)).slice(0, limit)
                if predicate is not None:
                    frame = frame.filter(predicate)
                yield frame.select(columns) if columns else frame
            if limit is not None:
                limit -= group.rows
                if limit <= 0:
                    return

    def _has_gaps(self) -> bool:
        """Tells whether a shard is missing before the last that is here."""
        if not isinstance(self._rows, list):
            return False
        last = self._rows[-1]
        last_without_gaps = self.manifest.shards()[len(self._rows) - 1]
        return last != shard_path(last.parent, last_without_gaps)

    def row_groups(self) -> list[RowGroup]:
        """Returns the table's parts, in order, for a caller that reads one at a time."""
        if self._verified is None:
            return self._own_row_groups()
        exact = pa.concat_tables(group.read(None) for group in self._verified.row_groups())
        return groups_with_exact_rows(self._own_row_groups(), exact.combine_chunks())

    def _own_row_groups(self) -> list[RowGroup]:
        if not isinstance(self._rows, list):
            return [RowGroup(len(batch), functools.partial(_select, batch)) for batch in self._rows.to_batches()]
        groups = []
        for path in self._rows:
            with open_shard(path, self.manifest) as file:
                for index in range(file.num_row_groups):
                    read = functools.partial(_read_group, path, self.manifest, index)
                    groups.append(RowGroup(file.metadata.row_group(index).num_rows, read))
        return groups


def _each_once(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _may_match(group: RowGroup, predicate: "pl.Expr | None", tested_columns: list[str]) -> bool:
    """Tries a filter on its own columns, so that one on `row` or `id` passes over most groups' activations."""
    if predicate is None or not tested_columns:
        return True
    return not to_frame(group.read(tested_columns)).filter(predicate).is_empty()


def _read_activations(group: RowGroup) -> NDArray[np.float32]:
    """Returns [rows, hidden]."""
    column = group.read(["activation"])["activation"].combine_chunks()
    return np.reshape(column.flatten().to_numpy(), (group.rows, -1))


def _read_projections(group: RowGroup) -> NDArray[np.float32]:
    """Returns [rows, 1]."""
    column = group.read(["projection"])["projection"].combine_chunks()
    return np.reshape(column.to_numpy(), (group.rows, 1))


def _select(batch: pa.RecordBatch, columns: list[str] | None) -> pa.Table:
    return pa.table(batch if columns is None else batch.select(columns))


def _read_group(path: Path, manifest: Manifest, index: int, columns: list[str] | None) -> pa.Table:
    with open_shard(path, manifest) as file:
        return file.read_row_group(index, columns)
