"""A job's input: its prompts and their labels."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from steerline.runner.given import Batch, read_given
from steerline.runner.padding import UnmaskedIds
from steerline_data.errors import SteerlineError, error_context
from steerline_data.labels import Labels, label_table
from steerline_data.prompt import EmptyRow, Prompt, PromptLike

Prompts = Iterable[PromptLike | EmptyRow] | Batch


@dataclass(frozen=True)
class Source:
    prompts: Mapping[int, Prompt]  # by row
    empty: Mapping[int, str]  # the ids of the other rows
    labels: pa.Table | None
    # It may be one block of a longer input.
    first: int = 0
    more: bool = False
    streamed: bool = False
    places: Sequence[tuple[Path, str]] = ()  # of such a block's rows, in their files
    unmasked: Sequence[UnmaskedIds] = ()  # for a task to check against the model's pads

    @classmethod
    def of(cls, given: Prompts, labels: Labels | None = None, first: int = 0, may_be_empty: bool = False) -> "Source":
        rows, unmasked = read_given(given, first=first)
        prompts = {row: one for row, one in enumerate(rows, first) if isinstance(one, Prompt)}
        empty = {row: one.id for row, one in enumerate(rows, first) if isinstance(one, EmptyRow)}
        if not prompts and not may_be_empty:
            raise SteerlineError("there are no prompts")
        source = cls(prompts, empty, label_table(labels, len(rows)), first, unmasked=unmasked)
        for identifier, uses in Counter(map(source.id, prompts)).most_common(1):
            if uses > 1:
                raise SteerlineError(f"{uses} prompts have the id {identifier!r}")
        return source

    def __len__(self) -> int:
        return len(self.prompts) + len(self.empty)

    @property
    def rows(self) -> range:
        return range(self.first, self.first + len(self))

    def listed(self) -> list[Prompt | EmptyRow]:
        return [self.prompts.get(row) or EmptyRow(self.empty[row]) for row in self.rows]

    def part(self, rows: range) -> "Source":
        own = slice(rows.start - self.first, rows.stop - self.first)
        return replace(
            self,
            prompts={row: self.prompts[row] for row in rows if row in self.prompts},
            empty={row: self.empty[row] for row in rows if row in self.empty},
            labels=None if self.labels is None else self.labels.take(np.arange(own.start, own.stop)),
            first=rows.start,
            more=self.more or rows.stop < self.rows.stop,
            places=self.places[own],
        )

    def blocks(self, size: int | None) -> Iterator["Source"]:
        return (self.part(self.rows[at : at + size]) for at in range(0, len(self), size)) if size else iter([self])

    def where(self, row: int) -> str:
        """The start of a message about a row that its id alone would not find in a long file; else ''."""
        return "{}, {}: ".format(*self.places[row - self.first]) if self.places else ""

    def name(self, row: int) -> str:
        return f"{self.where(row)}id {self.empty[row] if row in self.empty else self.id(row)!r}"

    def id(self, row: int) -> str:
        identifier = self.prompts[row].id
        return str(row) if identifier is None else identifier

    def ids(self) -> dict[int, str]:
        return {row: self.id(row) for row in self.prompts}

    def without_choices(self) -> "Source":
        bare = {row: replace(one, choices=(), values=()) if one.choices else one for row, one in self.prompts.items()}
        return replace(self, prompts=bare)

    def with_sources(self, sources: Prompts, reverse: bool) -> "Source":
        """For a patch. With `reverse` a pair's texts change places, and its id, choices and steers stay."""
        given, unmasked = read_given(sources, "source")
        if len(given) != len(self):
            raise SteerlineError(f"there are {len(given)} sources for {len(self)} prompts; give one for each")
        paired, empty = {}, dict(self.empty)
        for row, prompt in self.prompts.items():
            source = given[row]
            if isinstance(source, EmptyRow):
                empty[row] = self.id(row)
                continue
            with error_context(f"source {row}"):
                own, other = prompt, replace(prompt, source=source).source_as_run()
            own, other = (other, own) if reverse else (own, other)
            paired[row] = replace(own, source=replace(other, id=None, choices=(), values=(), steers=()))
        if not paired:
            raise SteerlineError("no prompt has a source")
        return replace(self, prompts=paired, empty=empty, unmasked=[*self.unmasked, *unmasked])

    def hash(self, layers: int) -> str:
        """A manifest's `input_hash`. Stored folders resume by it, so a prompt's record must keep its form."""
        digest = hashlib.sha256()
        for row in self.rows:
            record = [self.id(row), *_record(self.prompts[row], layers)] if row in self.prompts else [self.empty[row]]
            digest.update(json.dumps(record).encode())
        if self.labels is not None:
            digest.update(json.dumps(self.labels.to_pydict(), default=str).encode())
        return digest.hexdigest()


def _record(prompt: Prompt, layers: int) -> list[object]:
    steers = json.loads(json.dumps([steer.describe(layers) for steer in prompt.steers], sort_keys=True))
    # A template writes a tool call's arguments in their own order, so only a message's keys are sorted.
    messages = [dict(sorted(message.items())) for message in prompt.messages]
    record = [prompt.text or "", prompt.token_ids, messages, prompt.prefill, prompt.choices, prompt.values, steers]
    if prompt.spans or prompt.source:
        record += [sorted(prompt.spans.items()), prompt.source and _record(prompt.source, layers)]
    return record
