"""An input that is read as its job goes, a block of rows at a time."""

import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from steerline.runner.padding import UnmaskedIds
from steerline.runner.source import Source
from steerline_data.errors import SteerlineError
from steerline_data.labels import label_table
from steerline_data.readers.formats.frames import frame_tables, is_frame
from steerline_data.readers.formats.inputs import Input
from steerline_data.store.manifest import begun_manifest

if TYPE_CHECKING:
    from steerline_data.readers.formats.columns import UserTable
    from steerline_data.readers.prompts.labels import LabelReader
    from steerline_data.readers.prompts.prompt_format import PromptFormat

BLOCK_ROWS = 1 << 14  # a multiple of every streamed job's rows in a shard
Read = Callable[[int | None], Iterable[Source]]  # gives blocks of so many rows, or for None one block


@dataclass(frozen=True)
class PromptFiles:
    """What a command was given, and how to read it. Another process can read its files too."""

    inputs: Sequence[Input]
    form: "PromptFormat"
    keep: list[str]

    def __call__(self, size: int | None) -> Iterator[Source]:
        return table_sources(self.tables(size), self.form, self.keep)

    def tables(self, size: int | None) -> Iterator["UserTable"]:
        from steerline_data.readers.prompts.reader import read_prompt_blocks

        return read_prompt_blocks(self.inputs, self.form, size)


class Corpus:
    """Its first block is read at once. One that has no other is an ordinary input, which is checked whole."""

    def __init__(self, read: Read, folder: Path | None) -> None:
        """A folder that has been begun goes on as it began. Without a folder, the input is read whole."""
        stored = begun_manifest(folder) if folder else None
        self.files = read if isinstance(read, PromptFiles) else None
        self._folder, self._rest = (
            folder,
            iter(read(BLOCK_ROWS if folder and (not stored or stored.streamed) else None)),
        )
        self.first = next(self._rest)
        self.streamed = stored.streamed if stored else self.first.more

    @classmethod
    def of(cls, prompts: Any, labels: Any, folder: Path | None, scored: bool = True, pairs: bool = False) -> "Corpus":
        """From a list, or from a polars frame or a `datasets` data set, whose `labels` may name its columns.

        With `pairs`, a frame's columns `positive` and `negative` are each row's choices.
        """

        def read(size: int | None) -> Iterable[Source]:
            if not is_frame(prompts):
                whole = Source.of(prompts, labels)
                # A list is checked whole, unless it is to finish what a file began.
                resumed = folder and begun_manifest(folder)
                return (whole if scored else whole.without_choices()).blocks(size if resumed else None)
            from steerline_data.readers.prompts.prompt_format import PromptFormat

            if isinstance(labels, Mapping):
                raise SteerlineError("with a frame or a data set, labels is a list of the names of its columns")
            keep = [labels] if isinstance(labels, str) else list(labels or ())
            return table_sources(frame_tables(prompts, size), PromptFormat(scored=scored, pairs=pairs), keep)

        return cls(read, folder)

    def changed(self, change: Callable[[Iterator[Source]], Iterable[Source]]) -> "Corpus":
        """Uses this one up."""
        return Corpus(lambda _: change(chain([self.first], self._rest)), self._folder)

    @property
    def label_types(self) -> pa.Schema | None:
        """Those of every block of a streamed one."""
        labels = self.first.labels
        return labels and pa.schema(
            [(one.name, pa.string() if one.type == pa.null() else one.type) for one in labels.schema]
        )

    def blocks(self) -> Generator[Source]:
        """For a streamed one, once."""
        with closing(SeenIds()) as seen:
            for block in chain([self.first], self._rest):
                if repeated := seen.add(block.ids()):
                    raise repeated_id(block.name(repeated[0]), repeated[1])
                yield as_streamed(block, self.label_types)


class SeenIds:
    """On disk, beyond a small cache."""

    def __init__(self) -> None:
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("create table ids (id text primary key, row integer) without rowid")

    def close(self) -> None:
        self._seen.close()

    def add(self, ids: Mapping[int, str]) -> tuple[int, int] | None:
        """The first of these rows whose id an earlier row has, and that row."""
        before = self._seen.total_changes
        self._seen.executemany("insert or ignore into ids (row, id) values (?, ?)", ids.items())
        for row, id in ids.items() if self._seen.total_changes - before < len(ids) else ():
            [(first,)] = self._seen.execute("select row from ids where id = ?", [id])
            if first != row:
                return row, first
        return None


def repeated_id(name: str, first: int) -> SteerlineError:
    return SteerlineError(f"{name} is also the id of row {first}; give it another")


def table_sources(tables: Iterable["UserTable"], form: "PromptFormat", keep: list[str]) -> Iterator[Source]:
    from steerline_data.readers.prompts.labels import LabelReader

    read_labels, first = LabelReader(keep), 0
    for table in tables:
        yield table_source(table, form, read_labels, first)
        first += len(table.rows)


def table_source(table: "UserTable", form: "PromptFormat", read_labels: "LabelReader", first: int) -> Source:
    from steerline_data.readers.prompts.reader import read_prompts

    rows, whole = read_prompts(table, form), not table.later and not table.more
    labels = label_table(read_labels(table), len(rows))
    source = Source.of(rows, None, first, may_be_empty=not whole)
    unmasked = [] if form.reads(table, "attention_mask") else UnmaskedIds.among(source.prompts, "prompt")
    return replace(source, labels=labels, more=table.more, places=() if whole else table.places, unmasked=unmasked)


def as_streamed(block: Source, label_types: pa.Schema | None) -> Source:
    return replace(block, streamed=True, labels=label_types and _with_types(block, label_types))


def _with_types(block: Source, types: pa.Schema) -> pa.Table:
    assert block.labels is not None
    columns = []
    for column, field in zip(block.labels.columns, types, strict=True):
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowException:
            row = next(
                (row for row, cell in zip(block.rows, column, strict=True) if not _fits(cell, field.type)), block.first
            )
            raise SteerlineError(
                f"{block.name(row)}: its {field.name!r} is not {field.type}, as that column is in the first "
                f"{BLOCK_ROWS:,} rows; mend it, or do not keep the column"
            ) from None
    return pa.table(columns, schema=types)


def _fits(cell: pa.Scalar, kind: pa.DataType) -> bool:
    try:
        cell.cast(kind)
    except pa.ArrowException:
        return False
    return True
