"""A job's input, in blocks of rows: one block if the input is in hand, and many if it is read as the job goes."""

import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from steerline.runner.block import PromptBlock, Prompts
from steerline.runner.given import read_table
from steerline_data.errors import SteerlineError
from steerline_data.labels import Labels, label_table
from steerline_data.readers.formats.frames import frame_tables, is_frame
from steerline_data.readers.formats.inputs import Input
from steerline_data.store.manifest import begun_manifest

if TYPE_CHECKING:
    from steerline_data.readers.formats.columns import UserTable
    from steerline_data.readers.prompts.labels import LabelReader
    from steerline_data.readers.prompts.prompt_format import PromptFormat

BLOCK_ROWS = 1 << 14  # a multiple of every streamed job's rows in a shard
ReadBlocks = Callable[[int | None], Iterable[PromptBlock]]  # gives blocks of so many rows, or for None one block


@dataclass(frozen=True)
class PromptFiles:
    """The files that a command was given, and how to read them. Another process can read them too."""

    inputs: Sequence[Input]
    form: "PromptFormat"
    keep: list[str]  # the columns that become labels

    def __call__(self, block_rows: int | None) -> Iterator[PromptBlock]:
        return _table_blocks(self.tables(block_rows), self.form, self.keep)

    def tables(self, block_rows: int | None) -> Iterator["UserTable"]:
        from steerline_data.readers.prompts.reader import read_prompt_blocks

        return read_prompt_blocks(self.inputs, self.form, block_rows)


class Corpus:
    """An input whose `first` block has been read. It is `streamed` if it has more, or if its folder began so."""

    def __init__(self, read: ReadBlocks, folder: Path | None) -> None:
        """Reads the first block. That is the whole input if there is no folder, or one that began with it whole."""
        stored = begun_manifest(folder) if folder else None
        may_stream = stored.streamed if stored else folder is not None
        self.files = read if isinstance(read, PromptFiles) else None
        self._folder = folder
        self._later_blocks = iter(read(BLOCK_ROWS if may_stream else None))
        self.first = next(self._later_blocks)
        self.streamed = stored.streamed if stored else self.first.more

    @classmethod
    def whole(cls, block: PromptBlock) -> "Corpus":
        """Returns the corpus that is this block and no more."""
        return cls(lambda _: [block], None)

    @classmethod
    def of(
        cls, prompts: Prompts, labels: Labels | None, folder: Path | None, scored: bool = True, pairs: bool = False
    ) -> "Corpus":
        """Reads a list, or a frame, a `datasets` data set or generated texts, whose `labels` may name its columns.

        Without `scored`, the prompts have no choices. With `pairs`, a frame's columns `positive` and `negative` are
        each row's choices.
        """
        if is_frame(prompts):
            return cls._of_frame(prompts, labels, folder, scored, pairs)
        block = PromptBlock.of(prompts, labels)
        if not scored:
            block = block.without_choices()
        if folder and begun_manifest(folder):
            return cls(block.blocks, folder)  # so that a list can finish what a streamed file began
        return cls.whole(block)

    @classmethod
    def _of_frame(
        cls, frame: object, labels: Labels | None, folder: Path | None, scored: bool, pairs: bool
    ) -> "Corpus":
        from steerline_data.readers.prompts.prompt_format import PromptFormat

        if isinstance(labels, Mapping):
            raise SteerlineError("with a frame or a data set, labels is a list of the names of its columns")
        keep = [labels] if isinstance(labels, str) else list(labels or ())
        form = PromptFormat(scored=scored, pairs=pairs)
        return cls(lambda block_rows: _table_blocks(frame_tables(frame, block_rows), form, keep), folder)

    def changed(self, change: Callable[[Iterator[PromptBlock]], Iterable[PromptBlock]]) -> "Corpus":
        """Returns the corpus of the blocks that `change` makes of these. This corpus is used up."""
        return Corpus(lambda _: change(chain([self.first], self._later_blocks)), self._folder)

    @property
    def label_types(self) -> pa.Schema | None:
        """The types of a streamed corpus's labels: the first block's, with strings where it has only nulls."""
        if not self.first.labels:
            return None
        fields = self.first.labels.schema
        return pa.schema([(field.name, pa.string() if field.type == pa.null() else field.type) for field in fields])

    def blocks(self) -> Generator[PromptBlock]:
        """Yields every block, and can do so once. Refuses an id that an earlier block has."""
        if not self.streamed:
            yield self.first
            return
        with closing(SeenIds()) as seen:
            for block in chain([self.first], self._later_blocks):
                if repeated := seen.add(block.ids()):
                    raise repeated.error(block.name(repeated.row))
                yield as_streamed(block, self.label_types)


@dataclass(frozen=True)
class RepeatedId:
    row: int
    earlier_row: int  # which has the same id

    def error(self, row_name: str) -> SteerlineError:
        return SteerlineError(f"{row_name} is also the id of row {self.earlier_row}; give it another")


class SeenIds:
    """The ids of a streamed input's rows so far. They are kept on disk, beyond a small cache."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("create table ids (id text primary key, row integer) without rowid")

    def close(self) -> None:
        self._database.close()

    def add(self, ids: Mapping[int, str]) -> RepeatedId | None:
        """Adds the ids, which are given by row. Returns the first that an earlier row has, if any."""
        inserted = self._database.executemany("insert or ignore into ids (row, id) values (?, ?)", ids.items())
        if inserted.rowcount == len(ids):
            return None
        for row, id in ids.items():
            [(first_row,)] = self._database.execute("select row from ids where id = ?", [id])
            if first_row != row:
                return RepeatedId(row, earlier_row=first_row)
        return None


def _table_blocks(tables: Iterable["UserTable"], form: "PromptFormat", keep: list[str]) -> Iterator[PromptBlock]:
    from steerline_data.readers.prompts.labels import LabelReader

    read_labels = LabelReader(keep)
    first_row = 0
    for table in tables:
        yield table_block(table, form, read_labels, first_row)
        first_row += len(table.rows)


def table_block(table: "UserTable", form: "PromptFormat", read_labels: "LabelReader", first_row: int) -> PromptBlock:
    """Returns the block of a table's prompts and labels, whose rows count from `first_row`."""
    from steerline_data.readers.prompts.replies import holds_replies, reply_labels

    prompts, unmasked = read_table(table, form, "prompt", first_row)
    kept = read_labels(table)
    if holds_replies(table, form):
        kept = reply_labels(table, kept)
    labels = label_table(kept, len(prompts))
    is_whole_input = not table.later and not table.more
    block = PromptBlock.of(prompts, None, first_row, may_be_empty=not is_whole_input)
    places = () if is_whole_input else table.places
    return replace(block, labels=labels, more=table.more, places=places, unmasked=unmasked)


def as_streamed(block: PromptBlock, label_types: pa.Schema | None) -> PromptBlock:
    """Returns the block as one of a streamed input, all of whose blocks have labels of the same types."""
    if not label_types:
        return replace(block, streamed=True, labels=None)
    assert block.labels is not None
    columns = [_cast(block, column, field) for column, field in zip(block.labels.columns, label_types, strict=True)]
    return replace(block, streamed=True, labels=pa.table(columns, schema=label_types))


def _cast(block: PromptBlock, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Returns a column of the block's labels with the field's type, or names the first row that cannot have it."""
    try:
        return column.cast(field.type)
    except pa.ArrowException:
        misfits = (row for row, cell in zip(block.rows, column, strict=True) if not _fits(cell, field.type))
        raise SteerlineError(
            f"{block.name(next(misfits, block.first))}: its {field.name!r} is not {field.type}, as that column is in "
            f"the first {BLOCK_ROWS:,} rows; mend it, or do not keep the column"
        ) from None


def _fits(cell: pa.Scalar, wanted: pa.DataType) -> bool:
    try:
        cell.cast(wanted)
    except pa.ArrowException:
        return False
    return True
