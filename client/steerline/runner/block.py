"""A block of a job's input: consecutive rows, with their prompts and labels."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Union

import numpy as np
import pyarrow as pa

from steerline.runner.given import TokenBatch, read_given
from steerline.runner.padding import UnmaskedIds
from steerline_data.errors import SteerlineError, error_context
from steerline_data.labels import Labels, label_table
from steerline_data.prompt import EmptyRow, Prompt, PromptLike
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl

Table = Union["pl.DataFrame", "pl.LazyFrame", Results, os.PathLike[str]]  # of prompts, or of generated texts
Prompts = Iterable[PromptLike | EmptyRow] | TokenBatch | Table


@dataclass(frozen=True)
class PromptBlock:
    """Consecutive rows of an input, which may be all of it. A row has either a prompt or, if it is empty, an id."""

    prompts: Mapping[int, Prompt]  # by row
    empty: Mapping[int, str]  # the ids of the other rows
    labels: pa.Table | None  # one for each row, the empty ones included
    first: int = 0  # the number of the first row
    more: bool = False  # the input goes on after these rows
    streamed: bool = False  # the input is read as its job goes
    places: Sequence[tuple[Path, str]] = ()  # each row's file and line, unless the block is the whole input
    unmasked: Sequence[UnmaskedIds] = ()  # for a task to check against the model's pads

    @classmethod
    def of(
        cls, given: Prompts, labels: Labels | None = None, first: int = 0, may_be_empty: bool = False
    ) -> "PromptBlock":
        """Reads prompts in any of their forms, and numbers their rows from `first`. Refuses an id that is repeated."""
        members, unmasked = read_given(given, first=first)
        prompts = {row: member for row, member in enumerate(members, first) if isinstance(member, Prompt)}
        empty = {row: member.id for row, member in enumerate(members, first) if isinstance(member, EmptyRow)}
        if not prompts and not may_be_empty:
            raise SteerlineError("there are no prompts")
        block = cls(prompts, empty, label_table(labels, len(members)), first, unmasked=unmasked)
        uses_of_ids = Counter(map(block.id, prompts))
        if len(uses_of_ids) < len(prompts):
            [(identifier, uses)] = uses_of_ids.most_common(1)
            raise SteerlineError(f"{uses} prompts have the id {identifier!r}")
        return block

    def __len__(self) -> int:
        return len(self.prompts) + len(self.empty)

    @property
    def rows(self) -> range:
        return range(self.first, self.first + len(self))

    def listed(self) -> list[Prompt | EmptyRow]:
        """Returns what each row holds, in order."""
        return [self.prompts[row] if row in self.prompts else EmptyRow(self.empty[row]) for row in self.rows]

    def take(self, rows: range) -> "PromptBlock":
        """Returns the block of these rows, which keep their numbers."""
        start = rows.start - self.first
        stop = rows.stop - self.first
        return replace(
            self,
            prompts={row: self.prompts[row] for row in rows if row in self.prompts},
            empty={row: self.empty[row] for row in rows if row in self.empty},
            labels=None if self.labels is None else self.labels.take(np.arange(start, stop)),
            first=rows.start,
            more=self.more or rows.stop < self.rows.stop,
            places=self.places[start:stop],
        )

    def blocks(self, block_rows: int | None) -> Iterator["PromptBlock"]:
        """Yields these rows in blocks of so many, or for None in one."""
        if block_rows is None:
            yield self
            return
        for start in range(0, len(self), block_rows):
            yield self.take(self.rows[start : start + block_rows])

    def where(self, row: int) -> str:
        """Returns the row's file and line, as the start of a message, or '' where its id is enough to find it."""
        if not self.places:
            return ""
        file, line = self.places[row - self.first]
        return f"{file}, {line}: "

    def name(self, row: int) -> str:
        """Returns what a message calls the row."""
        identifier = self.empty[row] if row in self.empty else self.id(row)
        return f"{self.where(row)}id {identifier!r}"

    def id(self, row: int) -> str:
        """Returns the id of the row's prompt, which by default is the row's number."""
        identifier = self.prompts[row].id
        return str(row) if identifier is None else identifier

    def ids(self) -> dict[int, str]:
        return {row: self.id(row) for row in self.prompts}

    def without_choices(self) -> "PromptBlock":
        prompts = dict(self.prompts)
        for row, prompt in self.prompts.items():
            if prompt.choices:
                prompts[row] = replace(prompt, choices=(), values=())
        return replace(self, prompts=prompts)

    def with_system(self, system: str) -> "PromptBlock":
        prompts = {}
        for row, prompt in self.prompts.items():
            with error_context(self.name(row)):
                prompts[row] = prompt.with_system(system)
        return replace(self, prompts=prompts)

    def with_sources(self, sources: Prompts, reverse: bool) -> "PromptBlock":
        """Returns a patch's input, in which each prompt has its source. A row whose source is empty becomes empty."""
        given, unmasked = read_given(sources, "source")
        if len(given) != len(self):
            raise SteerlineError(f"there are {len(given)} sources for {len(self)} prompts; give one for each")
        paired = {}
        empty = dict(self.empty)
        for row, prompt in self.prompts.items():
            source = given[row]
            if isinstance(source, EmptyRow):
                empty[row] = self.id(row)
                continue
            with error_context(f"source {row}"):
                source = replace(prompt, source=source).source_as_run()
            paired[row] = _pair(source, prompt) if reverse else _pair(prompt, source)
        if not paired:
            raise SteerlineError("no prompt has a source")
        return replace(self, prompts=paired, empty=empty, unmasked=[*self.unmasked, *unmasked])

    def hash(self, layers: int) -> str:
        """Returns a manifest's `input_hash`. Stored folders resume by it, so a prompt's record must keep its form."""
        digest = hashlib.sha256()
        for row in self.rows:
            record = [self.id(row), *_record(self.prompts[row], layers)] if row in self.prompts else [self.empty[row]]
            digest.update(json.dumps(record).encode())
        if self.labels is not None:
            digest.update(json.dumps(self.labels.to_pydict(), default=str).encode())
        return digest.hexdigest()


def _pair(prompt: Prompt, source: Prompt) -> Prompt:
    """Returns the prompt with that source. Both come with the pair's id, choices and steers, which the prompt keeps."""
    return replace(prompt, source=replace(source, id=None, choices=(), values=(), steers=()))


def _record(prompt: Prompt, layers: int) -> list[object]:
    """Returns all of the prompt but its id, as JSON values whose text is the same for equal prompts."""
    described_steers = [steer.describe(layers) for steer in prompt.steers]
    steers = json.loads(json.dumps(described_steers, sort_keys=True))  # which sorts the keys at every depth
    # A template writes a tool call's arguments in their own order, so only a message's keys are sorted.
    messages = [dict(sorted(message.items())) for message in prompt.messages]
    record = [prompt.text or "", prompt.token_ids, messages, prompt.prefill, prompt.choices, prompt.values, steers]
    if prompt.spans or prompt.source:
        record.append(sorted(prompt.spans.items()))
        record.append(_record(prompt.source, layers) if prompt.source else None)
    return record
