"""Filling a folder with shards, so that an interrupted job resumes."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import filelock

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_data.files import PARTIAL, atomic_write, writing
from steerline_data.store.earlier_formats import check_rows_are_todays, engine_of
from steerline_data.store.manifest import MANIFEST, Manifest, begun_manifest, shard_path, write_manifest
from steerline_data.store.shards import TableWriter, open_shard, write_shard

# It is no Parquet, so polars, pandas and DuckDB fail on the folder instead of reading a part of it.
UNFINISHED = "UNFINISHED.parquet"
_UNFINISHED_TEXT = (
    "This folder is unfinished. Run the same command again to finish it, or read the rows that are here with\n"
    "steerline.load(folder, partial=True).\n"
)


class Store:
    """A folder that is being filled: `with store.shard(rows) as file` for each of `missing()`, then `finish()`.

    It has one writer at a time, until `finish()` or `close()`.
    """

    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest) -> None:
        self.folder = Path(folder)
        self.manifest = Manifest.model_validate_json(manifest.model_dump_json())
        check_folder(self.folder, self.manifest)  # before a lock file is left in a stranger's folder
        with ExitStack() as stack:
            stack.enter_context(locked(self.folder))
            if stored := check_folder(self.folder, self.manifest):
                self.manifest = stored
            self._tidy()
            if self.missing() or (self.manifest.streamed and not self.manifest.complete):
                self._mark_unfinished()
            try:
                self._verify()
            except SteerlineError:
                self._mark_unfinished()  # since the remedy is to delete a shard
                raise
            self._lock = stack.pop_all()

    def close(self) -> None:
        self._lock.close()

    def missing(self) -> list[range]:
        return [rows for rows in self.manifest.shards() if not shard_path(self.folder, rows).exists()]

    def shard(self, rows: range) -> AbstractContextManager[TableWriter]:
        return write_shard(self.folder, rows, self.manifest)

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
        for abandoned in self.folder.glob(f".*{PARTIAL}"):
            abandoned.unlink(missing_ok=True)

    def _verify(self) -> None:
        """Reads every finished shard through, so that a folder is never called complete with a damaged one."""
        for rows in self.manifest.shards():
            if (path := shard_path(self.folder, rows)).exists():
                with open_shard(path, self.manifest) as file:
                    for index in range(file.num_row_groups):
                        file.read_row_group(index)

    def _write_manifest(self, complete: bool) -> None:
        self.manifest = self.manifest.model_copy(update={"complete": complete})
        write_manifest(self.folder, self.manifest)


def check_folder(folder: Path, wanted: Manifest) -> Manifest | None:
    """The manifest of the rows that `folder` holds for `wanted`, if any. Refuses other content, and writes nothing."""
    visible = [path.name for path in folder.glob("[!.]*")]
    if folder.is_file() or (visible and MANIFEST not in visible):
        raise SteerlineError(f"{folder} exists and holds something else; choose a new or empty folder")
    if stored := begun_manifest(folder):
        check_rows_are_todays(folder, stored)
        described = stored.model_copy(update={"engine": engine_of(folder, stored) or wanted.engine})
        if differences := described.differences(wanted):
            revision = f" (--revision {stored.revision} loads that commit)" * (
                stored.model == wanted.model
                and stored.revision != wanted.revision
                and not Path(stored.model).is_absolute()
            )
            raise SteerlineError(
                f"{folder} holds a different request ({'; '.join(differences)}); "
                f"repeat that request to resume it{revision}, or choose another --out"
            )
    expected = {UNFINISHED, *(shard_path(folder, rows).name for rows in (stored.shards() if stored else ()))}
    if strays := sorted(name for name in visible if name.endswith(".parquet") and name not in expected):
        raise SteerlineError(f"{folder / strays[0]} is no shard of this job, and would be read with them; move it away")
    return stored


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    # The timeout lets a writer that was just cancelled finish leaving.
    lock = filelock.FileLock(folder / ".lock", timeout=2, thread_local=False)
    with writing(folder):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise CannotWrite(f"another job is writing to {folder}; wait for it, or stop it") from None
    try:
        yield
    finally:
        lock.release()
