"""A task: one spec over any number of prompts, sent as calls that each fit a message."""

import asyncio
import math
import re
import warnings
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import pyarrow as pa

from steerline import wire
from steerline.connection import Connection
from steerline.records import Info
from steerline.runner import generations
from steerline.runner.messages import METHODS, reply_tables, request_message
from steerline.runner.source import Source
from steerline.v1 import steerline_pb2 as pb
from steerline_data.cases import NamedCase
from steerline_data.errors import LowMassWarning, SteerlineError, error_context
from steerline_data.generating import Token
from steerline_data.labels import with_labels
from steerline_data.sae import Sae
from steerline_data.specs import CaptureSpec, CasesSpec, GenerateSpec, LossSpec, PatchSpec, Spec, choices_of
from steerline_data.steer import Steer
from steerline_data.store.manifest import SHARD_ROWS, Kind, Manifest
from steerline_data.vectors import Vectors, combined_hash

S = TypeVar("S", bound=Spec, covariant=True)
OnProgress = Callable[[int, Any], None]  # prompts done, and prompts in all or, until a streamed input ends, None
_PROMPTS_PER_CALL = 1024
_SHARD_SCORES = 1 << 14
_TYPICAL_TOKENS = 64
_BYTES_PER_CHOICE = 24  # in a reply to Score
_PARTICULARS = re.compile(r"""\(id .*?\)|(?<!\w)('.*?'|".*?")|[-+.\de]*\d""")


class FirstWarnings:
    """Gives the first warning of each kind (a baseline's, a steer's), where there is one for each call or shard."""

    def __init__(self, category: type[Warning] = LowMassWarning) -> None:
        self._kinds, self._category = set[str](), category

    def __call__(self, warning: str) -> None:
        if (kind := _PARTICULARS.sub("", warning).replace(" ", "")) not in self._kinds:
            self._kinds.add(kind)
            warnings.warn(warning, self._category, stacklevel=1)


@dataclass(frozen=True)
class Task(Generic[S]):
    connection: Connection
    info: Info
    spec: S
    source: Source
    sets: Sequence[Vectors | Sae] = ()
    progress: OnProgress | None = None
    too_long: Mapping[int, str] = field(default_factory=dict)  # the ids of the prompts to leave out, by row
    warn: Callable[[str], None] = field(default_factory=FirstWarnings)

    @cached_property
    def skipped(self) -> dict[int, str]:
        return dict(sorted({**self.source.empty, **self.too_long}.items()))

    @cached_property
    def input_hash(self) -> str:
        return self.source.hash(self.info.layers)

    @property
    def rows(self) -> range:
        return self.source.rows

    def manifest(self, kind: Kind) -> Manifest:
        return Manifest(
            kind=kind,
            model=self.info.model,
            revision=self.info.revision,
            dtype=self.info.dtype,
            engine=self.info.engine,
            architecture=self.info.architecture,
            model_layers=self.info.layers,
            request=self.spec.describe(self.info.layers),
            streamed=self.source.streamed,
            input_hash="" if self.source.streamed else self.input_hash,
            vectors_hash=combined_hash(self.info.vectors_hash, *(vectors.hash for vectors in self.sets)),
            model_heads=self.info.heads if isinstance(self.spec, CaptureSpec) and self.spec.site == "heads" else 0,
            rows=0 if self.source.streamed else len(self.source),
            shard_rows=1 << self._shard_rows().bit_length() - 1 if self.source.streamed else self._shard_rows(),
            skipped={} if self.source.streamed else self.skipped,
        )

    def shard_hash(self, rows: range) -> str:
        """Of a streamed job's input for one shard; else ''."""
        if not self.source.streamed:
            return ""
        part = self.source.part(rows)
        return part.hash(self.info.layers) + ("" if part.labels is None else f" {part.labels.schema.types}")

    def request(self, **more: Any) -> Any:
        sets = {"vector_sets": [vectors.hash for vectors in self.sets]} if self.sets else {}
        return request_message(self.spec, self.info.layers, **sets, **more)

    def stream(self, method: str, request: Callable[[], Any]) -> AsyncGenerator[Any]:
        return self.connection.stream(method, request, self.sets, self.info.fingerprint)

    def report(self, done: int) -> None:
        if self.progress:
            self.progress(done, None if self.source.more else self.rows.stop)

    def over_a_message(self) -> dict[int, str]:
        """The ids of the prompts that no request can hold, by row."""
        return {row: self.source.id(row) for row in self.source.prompts if self._message(row)[1] > self._room}

    def batches(
        self, rows: range, extra_bytes: Mapping[int, int] | None = None, swell: int = 1
    ) -> Iterator[tuple[range, list[pb.Prompt]]]:
        """Runs of consecutive prompts whose request and reply both fit a message."""
        most = min(_PROMPTS_PER_CALL, self.info.limits["prompts"])
        first, used = rows.start, 0
        batch: list[pb.Prompt] = []
        for row in (row for row in rows if row not in self.skipped):
            message, size = self._message(row)
            if (size := size + (extra_bytes[row] if extra_bytes else 0)) > self._room:
                raise SteerlineError(
                    f"{self.source.name(row)} takes {size} bytes and a request holds {self._room}; shorten or split it"
                )
            if used + swell * size > self._room or len(batch) == most or row != first + len(batch):
                if batch:
                    yield range(first, first + len(batch)), batch
                first, used, batch = row, 0, []
            batch.append(message)
            used += swell * size
        if batch:
            yield range(first, first + len(batch)), batch

    async def tables(self, rows: range, advance: Callable[[int], None]) -> AsyncGenerator[tuple[Kind, pa.Table]]:
        """The results of those rows, in order. `advance` is told how many of them are done."""
        if isinstance(self.spec, GenerateSpec):
            asked = ((row, case) for row in rows if row not in self.skipped for case in self._cases)
            async with aclosing(generations.in_order(self._completion(*one) for one in asked)) as completions:
                async for row, case, table in completions:
                    yield "generate", with_labels(table, self.source.labels, self.rows)
                    if case is self._cases[-1] and len(rows) > 1:
                        advance(row + 1 - rows.start)
            return
        for run, prompts in self.batches(rows):
            request = partial(self.request, prompts=prompts, first_row=run.start)
            async with aclosing(self.stream(METHODS[type(self.spec)], request)) as replies:
                async for reply in replies:
                    for kind, table in reply_tables(reply, run.start):
                        yield kind, with_labels(table, self.source.labels, self.rows)
                    if reply.warning:
                        self.warn(reply.warning)
                    done = len(run) if isinstance(reply, pb.ScoreResponse) else reply.prompts_done
                    advance(run.start - rows.start + done)

    async def generate(self, row: int, steers: Sequence[Steer]) -> AsyncGenerator[Token]:
        assert isinstance(self.spec, GenerateSpec)
        [(_, [prompt])] = self.batches(range(row, row + 1))
        described = [steer.describe(self.info.layers) for steer in steers]
        request = partial(self.request, prompt=prompt, steers=described, seed=self.spec.seed(row))
        async with aclosing(self.stream("Generate", request)) as replies:
            async for reply in replies:
                yield wire.token_from_wire(reply)

    async def _completion(self, row: int, case: NamedCase) -> tuple[int, NamedCase, pa.Table]:
        assert isinstance(self.spec, GenerateSpec)
        steers = [*(self.spec.cases.background if self.spec.cases else ()), *case.steers]
        async with self._generating:
            with error_context(self.source.name(row) + (f", case {case.name!r}" if case.name else "")):
                tokens = [token async for token in self.generate(row, steers)]
        return row, case, generations.generation_table(self.spec, row, self.source.id(row), case, tokens)

    @cached_property
    def _cases(self) -> list[NamedCase]:
        assert isinstance(self.spec, GenerateSpec)
        return generations.cases_of(self.spec, self.info, self.sets)

    @cached_property
    def _generating(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(generations.AT_ONCE * self.connection.replicas)

    @cached_property
    def _room(self) -> int:
        if (room := int(wire.MESSAGE_BYTES - self.request().ByteSize())) < 1024:
            raise SteerlineError("the cases, steers and choices take more than the 4 MB of a request; split them")
        return room

    def _message(self, row: int) -> tuple[pb.Prompt, int]:
        """The prompt, and the bytes that it takes in a request and its reply."""
        with error_context(f"prompt {row}"):
            message = wire.prompt_to_wire(self.source.prompts[row], self.info.layers)
        return message, message.ByteSize() + 64 + _BYTES_PER_CHOICE * len(
            self.source.prompts[row].choices or choices_of(self.spec)
        )

    def _shard_rows(self) -> int:
        """Fewer prompts to a shard where each is slow, so that an interruption costs little."""
        spec, layers = self.spec, self.info.layers
        if isinstance(spec, GenerateSpec):
            return max(generations.AT_ONCE // len(self._cases), 1) if spec.cases else 1
        scores = 1
        if isinstance(spec, CasesSpec):
            scores = max(spec.cases.count(layers), 1) * (_TYPICAL_TOKENS if isinstance(spec, LossSpec) else 1)
        elif isinstance(spec, PatchSpec):
            sizes = {"layer": layers, "head": max(self.info.heads, 1), "position": _TYPICAL_TOKENS}
            scores = math.prod(sizes[axis] for axis in spec.by)
        return min(SHARD_ROWS, max(1, _SHARD_SCORES // scores))
