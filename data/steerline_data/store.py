"""Writing a folder of Parquet shards, so that an interrupted job resumes."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from steerline_data.errors import CannotWrite, SteerlineError, check_format
from steerline_data.files import PARTIAL, writing, written_whole

FORMAT = 1
MANIFEST = "_manifest.json"
SHARD_ROWS = 256
_ROW_GROUP_BYTES = 16 << 20


class Manifest(pydantic.BaseModel, frozen=True):
    """What a table holds and how it was made. Each Parquet file carries it too, less `skipped` and `complete`."""

    format_version: int = FORMAT
    kind: Literal["score", "sweep", "dump", "generate"]
    model: str
    revision: str
    dtype: str
    request: dict[str, Any]
    input_hash: str
    vectors_hash: str = ""
    rows: int  # of the input
    shard_rows: int = SHARD_ROWS
    skipped: dict[int, str] = {}  # the ids of the rows that were too long, by row
    complete: bool = False

    def shards(self) -> list[range]:
        """The input rows that each shard covers. There is none for a range that was skipped whole."""
        ranges = (range(at, min(at + self.shard_rows, self.rows)) for at in range(0, self.rows, self.shard_rows))
        return [rows for rows in ranges if not all(row in self.skipped for row in rows)]

    def kept(self, rows: range) -> list[int]:
        return [row for row in rows if row not in self.skipped]

    def for_file(self) -> str:
        return self.model_dump_json(exclude={"skipped", "complete"})


def shard_path(folder: Path, rows: range) -> Path:
    return folder / f"part-{rows.start:012d}.parquet"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format_version"], FORMAT, path)
        return Manifest.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        raise SteerlineError(f"{folder} is not a folder of Steerline results: it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise SteerlineError(f"{path} is damaged ({error})") from None


@contextmanager
def open_shard(path: Path, manifest: Manifest) -> Iterator[pq.ParquetFile]:
    """Reads check each page's checksum."""
    try:
        with path.open("rb") as raw, pq.ParquetFile(raw, page_checksum_verification=True) as file:
            recorded = Manifest.model_validate_json((file.metadata.metadata or {}).get(b"steerline", b""))
            if recorded.for_file() != manifest.for_file():
                raise ValueError("it comes from another job")
            first = file.metadata.row_group(0).column(0).statistics.min
            if path != shard_path(path.parent, range(first - first % manifest.shard_rows, first + 1)):
                raise ValueError("it holds another shard's rows")
            yield file
    except PermissionError as error:
        raise SteerlineError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SteerlineError(
            f"{path} is damaged ({cause:.120}); delete it and run the same command again, which redoes only that shard"
        ) from None


class TableWriter:
    """Gathers the small tables of a stream into row groups of one Parquet file."""

    def __init__(self, path: Path, manifest: Manifest, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._metadata = {"steerline": manifest.for_file()}
        self._file: pq.ParquetWriter | None = None
        self._held: list[pa.Table] = []
        self._held_bytes = 0

    def write(self, table: pa.Table) -> None:
        self._held.append(table)
        self._held_bytes += table.nbytes
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._held:
            return
        table = pa.concat_tables(self._held)
        self._held, self._held_bytes = [], 0
        if self._file is None:
            self._file = self._stack.enter_context(
                pq.ParquetWriter(
                    self._path,
                    table.schema.with_metadata(self._metadata),
                    compression="zstd",
                    compression_level=1,
                    write_page_checksum=True,
                    use_dictionary=[name for name in table.column_names if name != "activation"],
                    # Puts each byte of the floats with its like: the two zero bytes of a bfloat16 then cost nothing.
                    use_byte_stream_split=["activation.list.element"],
                )
            )
        self._file.write_table(table)


@contextmanager
def table_file(path: Path, manifest: Manifest) -> Iterator[TableWriter]:
    """One Parquet file, which appears when the block ends well."""
    with written_whole(path) as partial, ExitStack() as stack:
        writer = TableWriter(partial, manifest, stack)
        yield writer
        writer.flush()


class Store:
    """A folder that is being filled: `with store.shard(rows) as file` for each of `missing()`, then `finish()`.

    It has one writer at a time, until `finish()` or `close()`.
    """

    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest) -> None:
        self.folder = Path(folder)
        self.manifest = Manifest.model_validate_json(manifest.model_dump_json())
        visible = [path.name for path in self.folder.glob("[!.]*")]
        if self.folder.is_file() or (visible and MANIFEST not in visible):
            raise SteerlineError(f"{self.folder} exists and holds something else; choose a new or empty folder")
        # The timeout lets a writer that was just cancelled finish leaving.
        self._lock = filelock.FileLock(self.folder / ".lock", timeout=2, thread_local=False)
        with writing(self.folder):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise CannotWrite(f"another job is writing to {self.folder}; wait for it, or stop it") from None
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if any(self.folder.glob("*.parquet")):  # else nothing can be lost, as after a refused request
                self._adopt(read_manifest(self.folder))
                self._verify()
            self._tidy()
            if self.missing():
                self._write_manifest(complete=False)
            on_failure.pop_all()

    def close(self) -> None:
        self._lock.release()

    def missing(self) -> list[range]:
        return [rows for rows in self.manifest.shards() if not shard_path(self.folder, rows).exists()]

    @contextmanager
    def shard(self, rows: range) -> Iterator[TableWriter]:
        with table_file(shard_path(self.folder, rows), self.manifest) as writer:
            yield writer

    def finish(self) -> None:
        if missing := self.missing():
            raise SteerlineError(f"{self.folder} lacks the shard from row {missing[0].start}; run again to resume")
        self._tidy()
        if not self.manifest.complete:
            self._write_manifest(complete=True)
        self.close()

    def _tidy(self) -> None:
        """Removes what killed writers left."""
        for abandoned in self.folder.glob(f".*{PARTIAL}"):
            abandoned.unlink(missing_ok=True)

    def _verify(self) -> None:
        """Reads every finished shard through, so that a folder is never called complete with a damaged one."""
        expected = {shard_path(self.folder, rows) for rows in self.manifest.shards()}
        for path in sorted(self.folder.glob("[!.]*.parquet")):
            if path not in expected:
                raise SteerlineError(f"{path} is no shard of this job, and would be read with them; move it away")
            with open_shard(path, self.manifest) as file:
                for index in range(file.num_row_groups):
                    file.read_row_group(index)

    def _adopt(self, stored: Manifest) -> None:
        old, new = (
            manifest.model_dump(exclude={"format_version", "complete", "shard_rows", "request"}) | manifest.request
            for manifest in (stored, self.manifest)
        )
        differences = [
            f"other {_HASHED[key]}" if key in _HASHED else f"{key} {old.get(key)!r:.80}, not {new.get(key)!r:.80}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]
        if differences:
            raise SteerlineError(
                f"{self.folder} holds a different request ({'; '.join(differences)}); "
                "repeat that request to resume it, or choose another folder"
            )
        self.manifest = stored

    def _write_manifest(self, complete: bool) -> None:
        self.manifest = self.manifest.model_copy(update={"complete": complete})
        with written_whole(self.folder / MANIFEST) as partial:
            partial.write_text(self.manifest.model_dump_json(indent=2), encoding="utf-8")


_HASHED = {"input_hash": "prompts or labels", "vectors_hash": "vectors", "skipped": "skipped rows"}
