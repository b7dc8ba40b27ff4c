"""An input whose files every worker sees, so that each can read the rows of its own shards."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from steerline.runner.block import PromptBlock
from steerline.runner.corpus import BLOCK_ROWS, Corpus, PromptFiles, as_streamed, table_block
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.inputs import files_among
from steerline_data.readers.formats.tables import expand
from steerline_data.readers.prompts.labels import LabelReader


@dataclass(frozen=True)
class _FileIdentity:
    """Tells a file from a copy of it, and from itself after a change."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "_FileIdentity | None":
        """Returns None unless the path is a regular file that this user may read."""
        if not (os.access(path, os.R_OK) and path.is_file()):
            return None
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class SharedInput:
    files: PromptFiles
    identities: list[_FileIdentity | None]  # of those files, as the command sees them
    label_types: pa.Schema | None

    @classmethod
    def of(cls, corpus: Corpus) -> "SharedInput | None":
        """Returns None unless the corpus is all the rows of some regular files, and no others."""
        if corpus.files is None or corpus.files.form.sample is not None:
            return None
        files = files_among(corpus.files.inputs)
        if files != list(corpus.files.inputs):
            return None
        paths = [path.absolute() for path in expand(files)]
        identities = [_FileIdentity.of(path) for path in paths]
        if None in identities:
            return None
        return cls(replace(corpus.files, inputs=paths), identities, corpus.label_types)

    def is_here(self) -> bool:
        """Tells whether this machine has those very files. A copy, which might differ, is not taken for one."""
        return [_FileIdentity.of(path) for path in files_among(self.files.inputs)] == self.identities


class ShardReader:
    """Reads one worker's shards. Compressed text and CSV have no index, so the rows between are parsed and dropped."""

    def __init__(self, shared: SharedInput) -> None:
        self._shared = shared
        self._rewind()

    def _rewind(self) -> None:
        shared = self._shared
        if not shared.is_here():
            raise SteerlineError("the input has changed, or is not on this node; the same command resumes")
        self._tables: Iterator[UserTable] = shared.files.tables(BLOCK_ROWS)
        self._table = next(self._tables)
        self._read_labels = LabelReader(shared.files.keep)
        self._read_labels(self._table)  # the first block decides which columns are numbers

    def read(self, rows: range) -> PromptBlock | None:
        """Returns as many of these rows as the input has, or None if it has none of them.

        They must lie in one block. A lost worker's rows may lie in an earlier one, and the input is then read anew.
        """
        if rows.start < self._table.numbers[0]:
            self._rewind()
        while rows.start > self._table.numbers[-1] and self._table.more:
            self._table = next(self._tables)
        table = self._table
        offset = rows.start - table.numbers[0]
        in_table = range(offset, min(offset + len(rows), len(table.rows)))
        if not in_table:
            return None
        more_follow = table.more or in_table.stop < len(table.rows)
        shards_table = replace(table.take(in_table), later=True, more=more_follow)
        block = table_block(shards_table, self._shared.files.form, self._read_labels, rows.start)
        return as_streamed(block, self._shared.label_types)
