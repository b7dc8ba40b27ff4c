"""Writing and reading one Parquet file, with checksums."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from steerline_data.errors import SteerlineError
from steerline_data.files import atomic_write
from steerline_data.store.manifest import Manifest, shard_path

_ROW_GROUP_BYTES = 16 << 20
# Keys in a file's metadata.
MANIFEST_KEY = b"steerline"
_INPUT_HASH_KEY = b"steerline_input"  # only in a streamed job's shard


@contextmanager
def open_shard(path: Path, manifest: Manifest) -> Iterator[pq.ParquetFile]:
    """Opens one of the manifest's shards, and refuses any other file. Each page that is read is checked too."""
    try:
        with path.open("rb") as raw, pq.ParquetFile(raw, page_checksum_verification=True) as file:
            _check_is_shard(file, path, manifest)
            yield file
    except PermissionError as error:
        raise SteerlineError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SteerlineError(
            f"{path} is damaged ({cause:.120}); delete it and run the same command again, which redoes only that shard"
        ) from None


def _check_is_shard(file: pq.ParquetFile, path: Path, manifest: Manifest) -> None:
    metadata = file.metadata.metadata or {}
    recorded = Manifest.model_validate_json(metadata.get(MANIFEST_KEY, b""))
    if recorded.for_shard() != manifest.for_shard():
        raise ValueError("it comes from another job")
    first_row = file.metadata.row_group(0).column(0).statistics.min  # the first column is `row`
    start = first_row - first_row % manifest.shard_rows  # earlier rows of the shard may have been skipped
    if path != shard_path(path.parent, range(start, start + manifest.shard_rows)):
        raise ValueError("it holds another shard's rows")


def input_hash_of(path: Path, manifest: Manifest) -> str:
    """Returns the hash of the input behind a streamed job's shard."""
    with open_shard(path, manifest) as file:
        return bytes(file.metadata.metadata.get(_INPUT_HASH_KEY, b"")).decode()


class TableWriter:
    """Gathers the small tables of a stream into row groups of one Parquet file."""

    def __init__(self, path: Path, metadata: Mapping[bytes, str], stack: ExitStack) -> None:
        """The file is opened when its columns are known, and `stack` closes it."""
        self._path = path
        self._stack = stack
        self._metadata = metadata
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
        self._held = []
        self._held_bytes = 0
        if self._file is None:
            self._file = self._stack.enter_context(self._open(table.schema))
        self._file.write_table(table)

    def _open(self, schema: pa.Schema) -> pq.ParquetWriter:
        return pq.ParquetWriter(
            self._path,
            schema.with_metadata(self._metadata),
            compression="zstd",
            compression_level=1,
            write_page_checksum=True,
            use_dictionary=[name for name in schema.names if name != "activation"],
            # Puts each byte of the floats with its like: the two zero bytes of a bfloat16 then cost nothing.
            use_byte_stream_split=["activation.list.element"],
        )


@contextmanager
def table_file(
    path: Path, manifest_json: str, input_hash: str = "", staging: Path | None = None
) -> Iterator[TableWriter]:
    """Gives the writer of one Parquet file, which appears if the `with` block ends well."""
    metadata = {MANIFEST_KEY: manifest_json}
    if input_hash:
        metadata[_INPUT_HASH_KEY] = input_hash
    with atomic_write(path, staging) as partial, ExitStack() as stack:
        writer = TableWriter(partial, metadata, stack)
        yield writer
        writer.flush()


def write_shard(
    folder: Path, rows: range, manifest: Manifest, input_hash: str = "", staging: Path | None = None
) -> AbstractContextManager[TableWriter]:
    return table_file(shard_path(folder, rows), manifest.for_shard(), input_hash, staging)
