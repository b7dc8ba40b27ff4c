"""Judging a table of replies, into memory or into a folder that resumes."""

import hashlib
import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from steerline.judging.asking import Judge
from steerline.judging.fluency import fluency
from steerline.judging.table import MEASURES, replies_in
from steerline.runner.runner import Runner
from steerline.runner.task import OnProgress
from steerline_data.errors import SteerlineError
from steerline_data.files import in_thread
from steerline_data.store.folder import Store
from steerline_data.store.manifest import SHARD_ROWS, Manifest
from steerline_data.store.results import load

if TYPE_CHECKING:
    import polars as pl

_REPLIES_AT_A_TIME = 64  # between two reports of progress
_MOST_ABSENT_ROWS = 10**6  # the manifest lists each


@dataclass
class Judging:
    """One run of `judge`."""

    runner: Runner
    judge: Judge
    description: str
    table: "pl.DataFrame"
    progress: OnProgress | None
    done: int = 0  # replies

    async def to_memory(self) -> "pl.DataFrame":
        self._advance(0)
        return await self._judged(self.table)

    async def to_folder(self, folder: Path) -> "pl.DataFrame":
        """Judges the shards that the folder lacks. Returns what `to_memory` would."""
        import polars as pl

        stored_table = _led_by_row(self.table)
        row = stored_table["row"]
        store = await in_thread(Store, folder, await self._manifest(stored_table))
        with closing(store):
            missing = {rows: row.is_between(rows.start, rows.stop, closed="left") for rows in store.missing()}
            self._advance(len(row) - sum(int(is_in_shard.sum()) for is_in_shard in missing.values()))
            for rows, is_in_shard in missing.items():
                await in_thread(_write, store, rows, await self._judged(stored_table.filter(is_in_shard)))
            await in_thread(store.finish)

        # The folder has the replies shard by shard, and each shard's in the table's order.
        shard_of_reply = pl.DataFrame({"shard": row // store.manifest.shard_rows})
        place_in_table = shard_of_reply.with_row_index("place").sort("shard", maintain_order=True)["place"]
        scores = load(folder).scan().select(MEASURES).collect()
        return self.table.hstack(scores[place_in_table.arg_sort()])

    async def _judged(self, table: "pl.DataFrame") -> "pl.DataFrame":
        import polars as pl

        traits: list[float | None] = []
        fluencies: list[float] = []
        for part in table.iter_slices(_REPLIES_AT_A_TIME):
            replies = replies_in(part)
            traits += await self.judge.trait(replies, self.description)
            if self.done == 0 and all(trait is None for trait in traits):
                raise SteerlineError(f"no answer of the judge {self.judge.name} could be read; choose another model")
            fluencies += await fluency(self.runner, replies, self.description)
            self._advance(len(replies))
        return table.with_columns(pl.Series("trait", traits, pl.Float64), pl.Series("fluency", fluencies, pl.Float64))

    def _advance(self, replies: int) -> None:
        self.done += replies
        if self.progress:
            self.progress(self.done, len(self.table))

    async def _manifest(self, table: "pl.DataFrame") -> Manifest:
        """Returns the manifest of generated texts, as they are. Its model is the one that measures their fluency."""
        info = await self.runner.info()
        present = set(table["row"])
        rows = max(present) + 1
        if rows - len(present) > _MOST_ABSENT_ROWS:
            raise SteerlineError("the column `row` leaves out too many numbers for a folder; drop it, or renumber it")
        replies_for_a_row = math.ceil(len(table) / len(present))
        return Manifest(
            kind="generate",
            model=info.model,
            revision=info.revision,
            dtype=info.dtype,
            engine=info.engine,
            request={"trait": self.description, "judge": self.judge.name},
            input_hash=_hash_of(table),
            rows=rows,
            shard_rows=max(SHARD_ROWS // replies_for_a_row, 1),
            skipped={row: str(row) for row in range(rows) if row not in present},
        )


def _led_by_row(table: "pl.DataFrame") -> "pl.DataFrame":
    """Returns the table with `row` as its first column, by which a folder is cut into shards."""
    import polars as pl

    if pl.Object in table.dtypes or pl.Binary in table.dtypes:
        raise SteerlineError("a folder cannot hold a column of bytes or of Python objects; drop it")
    if "row" not in table.columns:
        table = table.with_row_index("row")
    row = table["row"]
    if not row.dtype.is_integer() or row.has_nulls() or (row < 0).any():
        raise SteerlineError("in a folder, the column `row` numbers the prompts from 0; drop yours, or rename it")
    return table.select(row.cast(pl.Int64), pl.exclude("row"))


def _hash_of(table: "pl.DataFrame") -> str:
    digest = hashlib.sha256()
    for part in table.iter_slices():
        digest.update(part.write_ndjson().encode())
    return digest.hexdigest()


def _write(store: Store, rows: range, table: "pl.DataFrame") -> None:
    with store.shard(rows) as writer:
        writer.write(table.to_arrow())
