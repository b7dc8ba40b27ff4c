"""Filling a folder with shards, so that an interrupted job resumes.

An input comes in blocks of rows. One that is in hand is a single block, and its manifest is known from the start. The
manifest of a streamed one grows with each block, and each shard records the hash of its own input.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import filelock

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_data.files import PARTIAL, atomic_write, writing
from steerline_data.store.earlier_formats import check_rows_are_todays, earlier_columns, engine_of
from steerline_data.store.manifest import MANIFEST, Manifest, begun_manifest, shard_path, write_manifest
from steerline_data.store.shards import TableWriter, input_hash_of, open_shard, write_shard
from steerline_data.store.staging import remove_stagings

# This file is no Parquet, so polars, pandas and DuckDB fail on the folder instead of reading a part of it.
UNFINISHED = "UNFINISHED.parquet"
_UNFINISHED_TEXT = (
    "This folder is unfinished. Run the same command again to finish it, or read the rows that are here with\n"
    "steerline.load(folder, partial=True).\n"
)
_LOCK_WAIT_SECONDS = 2  # lets a writer that was just cancelled finish leaving


class Store:
    """A folder that is being filled. It has one writer at a time, until it is finished or closed.

    For each block of the input, `admit` the block and write its `lacking_shards`. Then call `finish_at`.
    A writer whose manifest is whole may simply write each `shard` that is `missing`, and then `finish`.
    """

    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest) -> None:
        """Locks the folder and reads its finished shards through, which may take long."""
        self.folder = Path(folder)
        self.manifest = Manifest.model_validate_json(manifest.model_dump_json())  # as it will be read back
        check_folder(self.folder, self.manifest)  # before a lock file is left in a stranger's folder
        with ExitStack() as stack:
            stack.enter_context(locked(self.folder))
            if stored := check_folder(self.folder, self.manifest):
                self.manifest = stored
            self._tidy()
            if self.missing() or self.manifest.may_outlast_its_shards:
                self._mark_unfinished()
            try:
                self._verify()
            except SteerlineError:
                self._mark_unfinished()  # since the remedy is to delete a shard
                raise
            self.columns = earlier_columns(self.folder, self.manifest)
            self._lock = stack.pop_all()

    def close(self) -> None:
        self._lock.close()

    def missing(self) -> list[range]:
        """Returns the rows of each shard that the manifest calls for and the folder lacks."""
        return [rows for rows in self.manifest.shards() if not shard_path(self.folder, rows).exists()]

    def shard(self, rows: range) -> AbstractContextManager[TableWriter]:
        return write_shard(self.folder, rows, self.manifest)

    def admit(self, block: range, skipped: Mapping[int, str]) -> None:
        """Records a block's rows, and the ids of those that it skips, unless the manifest has them already."""
        skipped_elsewhere = {row: id for row, id in self.manifest.skipped.items() if row not in block}
        all_skipped = dict(sorted({**skipped_elsewhere, **skipped}.items()))
        grown = self.manifest.model_copy(update={"rows": max(self.manifest.rows, block.stop), "skipped": all_skipped})
        if grown != self.manifest:
            self.manifest = grown
            self._mark_unfinished()

    def expect_verified(self, points: int) -> None:
        """Records how many of an estimated patch's points are run exactly. Another number leaves it unfinished."""
        if points != self.manifest.verified:
            self.manifest = self.manifest.model_copy(update={"verified": points})
            self._mark_unfinished()

    def finish_at(self, input_rows: int) -> None:
        """Finishes the folder, once the input is known to have so many rows."""
        beyond_the_input = [rows for rows in self.manifest.shards() if rows.start >= input_rows]
        if any(shard_path(self.folder, rows).exists() for rows in beyond_the_input):
            raise _different_request(self.folder, f"it has results beyond the input's {input_rows:,} rows")
        skipped = {row: id for row, id in self.manifest.skipped.items() if row < input_rows}
        if len(skipped) == input_rows:
            raise SteerlineError("every row is empty or too long")
        self.manifest = self.manifest.model_copy(update={"rows": input_rows, "skipped": skipped})
        self.finish()

    def finish(self) -> None:
        if missing := self.missing():
            raise SteerlineError(f"{self.folder} lacks the shard from row {missing[0].start}; run again to resume")
        self._tidy()
        if (self.folder / UNFINISHED).exists():
            with writing(self.folder):
                (self.folder / UNFINISHED).unlink()
        if not self.manifest.complete:  # last, so that a complete folder never has the marker
            self._write_manifest(complete=True)
        self.close()

    def _mark_unfinished(self) -> None:
        self._write_manifest(complete=False)
        with atomic_write(self.folder / UNFINISHED) as partial:
            partial.write_text(_UNFINISHED_TEXT, encoding="utf-8")

    def _tidy(self) -> None:
        """Removes what killed writers left."""
        remove_stagings(self.folder)
        for abandoned in self.folder.glob(f".*{PARTIAL}"):
            if not abandoned.is_dir():  # a staging folder may resist removal, as on NFS while a file in it is open
                abandoned.unlink(missing_ok=True)

    def _verify(self) -> None:
        """Reads every finished shard through, so that a folder is never called complete with a damaged one."""
        for rows in self.manifest.shards():
            path = shard_path(self.folder, rows)
            if not path.exists():
                continue
            with open_shard(path, self.manifest) as file:
                for row_group in range(file.num_row_groups):
                    file.read_row_group(row_group)

    def _write_manifest(self, complete: bool) -> None:
        self.manifest = self.manifest.model_copy(update={"complete": complete})
        write_manifest(self.folder, self.manifest)


def lacking_shards(folder: Path, manifest: Manifest, block: range, input_hash: Callable[[range], str]) -> list[range]:
    """Returns the rows of each of the block's shards that the folder lacks. It needs no lock.

    Refuses a streamed block that differs from the input behind its finished shards, by the `input_hash` of their rows.
    An input in hand has one hash, which `check_folder` has compared.
    """
    if manifest.complete and block.stop > manifest.rows:
        raise _different_request(folder, f"it is finished, at {manifest.rows:,} rows, and the input has more")
    lacking = []
    for rows in manifest.cut_into_shards(block):
        path = shard_path(folder, rows)
        if not path.exists():
            lacking.append(rows)
        elif manifest.streamed and input_hash_of(path, manifest) != input_hash(rows):
            raise _different_request(folder, f"other prompts or labels in rows {rows.start} to {rows.stop - 1}")
    return lacking


def check_folder(folder: Path, wanted: Manifest) -> Manifest | None:
    """Returns the manifest of the rows that `folder` holds for `wanted`, if any.

    Refuses a folder with other content, and writes nothing.
    """
    visible = [path.name for path in folder.glob("[!.]*")]
    if folder.is_file() or (visible and MANIFEST not in visible):
        raise SteerlineError(f"{folder} exists and holds something else; choose a new or empty folder")
    expected = {UNFINISHED}
    stored = begun_manifest(folder)
    if stored:
        _check_same_request(folder, stored, wanted)
        expected.update(shard_path(folder, rows).name for rows in stored.shards())
    if strays := sorted(name for name in visible if name.endswith(".parquet") and name not in expected):
        raise SteerlineError(f"{folder / strays[0]} is no shard of this job, and would be read with them; move it away")
    return stored


def _check_same_request(folder: Path, stored: Manifest, wanted: Manifest) -> None:
    check_rows_are_todays(folder, stored, out=folder)
    engine = engine_of(stored) or wanted.engine
    differences = stored.model_copy(update={"engine": engine}).differences(wanted)
    if not differences:
        return
    is_from_the_hub = not Path(stored.model).is_absolute()
    hint = ""
    if is_from_the_hub and stored.model == wanted.model and stored.revision != wanted.revision:
        hint = f" (--revision {stored.revision} loads that commit)"
    raise _different_request(folder, "; ".join(differences), hint)


def _different_request(folder: Path, difference: str, hint: str = "") -> SteerlineError:
    return SteerlineError(
        f"{folder} holds a different request ({difference}); "
        f"repeat that request to resume it{hint}, or choose another --out"
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock", timeout=_LOCK_WAIT_SECONDS, thread_local=False)
    with writing(folder):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise CannotWrite(f"another job is writing to {folder}; wait for it, or stop it") from None
    try:
        yield
    finally:
        lock.release()
