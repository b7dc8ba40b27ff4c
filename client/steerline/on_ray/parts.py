"""A worker's own parts of a corpus, read from the files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from steerline.runner.corpus import BLOCK_ROWS, Corpus, PromptFiles, as_streamed, table_source
from steerline.runner.source import Source
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.inputs import files_among
from steerline_data.readers.formats.tables import expand
from steerline_data.readers.prompts.labels import LabelReader


@dataclass(frozen=True)
class SharedInput:
    files: PromptFiles
    marks: list[tuple[int, ...] | None]
    label_types: pa.Schema | None

    @classmethod
    def of(cls, corpus: Corpus) -> "SharedInput | None":
        """None where the rows are not just those of the files."""
        if corpus.files is None or corpus.files.form.sample is not None:
            return None
        files = files_among(corpus.files.inputs)
        if files != list(corpus.files.inputs):
            return None
        paths = [path.absolute() for path in expand(files)]
        marks = list(map(_mark, paths))
        return cls(replace(corpus.files, inputs=paths), marks, corpus.label_types) if all(marks) else None

    def is_here(self) -> bool:
        """Whether this machine has those very files. A copy, which might differ, is not taken for one."""
        return list(map(_mark, files_among(self.files.inputs))) == self.marks


class PartReader:
    """Compressed text and CSV have no index of their rows, so others' rows are parsed and passed over."""

    def __init__(self, shared: SharedInput) -> None:
        if not shared.is_here():
            raise SteerlineError("the input has changed, or is not on this node; the same command resumes")
        self.shared, self._labels = shared, LabelReader(shared.files.keep)
        self._tables: Iterator[UserTable] = shared.files.tables(BLOCK_ROWS)
        self._table = next(self._tables)
        self._labels(self._table)  # the first block decides which columns are numbers

    def read(self, rows: range) -> Source | None:
        """Those of the rows that there are. They lie in one block, and not in one before the last that was read."""
        while rows.start > self._table.numbers[-1] and self._table.more:
            self._table = next(self._tables)
        table, start = self._table, rows.start - self._table.numbers[0]
        assert start >= 0
        if not (own := range(start, min(start + len(rows), len(table.rows)))):
            return None
        part = replace(table.take(own), later=True, more=table.more or own.stop < len(table.rows))
        return as_streamed(
            table_source(part, self.shared.files.form, self._labels, rows.start), self.shared.label_types
        )


def _mark(path: Path) -> tuple[int, ...] | None:
    status = path.stat() if path.is_file() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
