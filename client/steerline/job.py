"""A job: one request over any number of prompts, sent as calls that each fit a message."""

import hashlib
import json
import warnings
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import pyarrow as pa

from steerline import wire
from steerline.connection import Connection
from steerline.records import Info, Tokens
from steerline.v1 import steerline_pb2 as pb
from steerline_data import schemas
from steerline_data.errors import LowMassWarning, SteerlineError, about
from steerline_data.labels import with_labels
from steerline_data.prompt import Prompt, PromptLike, as_prompt, listed
from steerline_data.store import SHARD_ROWS, Manifest
from steerline_data.vectors import Vectors, combined_hash

Kind = Literal["score", "sweep", "dump"]
Method = Literal["Tokenize", "Score", "Sweep", "Capture", "Generate"]
OnProgress = Callable[[int, int], None]  # prompts done, prompts in all
_PROMPTS_PER_CALL = 1024
_SWEEP_SHARD_SCORES = 1 << 14
_BYTES_PER_CHOICE = 24  # in a reply to Score


def check_prompts(given: Iterable[PromptLike]) -> list[Prompt]:
    prompts = []
    for row, prompt in enumerate(listed(given, object, "prompts", "texts, token ids, messages or Prompt objects")):
        with about(f"prompt {row}"):
            prompts.append(as_prompt(prompt))
    if not prompts:
        raise SteerlineError("there are no prompts")
    [(identifier, uses)] = Counter(str(row) if p.id is None else p.id for row, p in enumerate(prompts)).most_common(1)
    if uses > 1:
        raise SteerlineError(f"{uses} prompts have the id {identifier!r}")
    return prompts


def too_long(info: Info, ids: Sequence[str]) -> str:
    named = ", ".join(map(repr, ids[:10])) + f" and {len(ids) - 10} more" * (len(ids) > 10)
    return f"prompts over the limit of {info.limits['prompt_tokens']} tokens: id {named}"


def input_hash(prompts: Sequence[Prompt], labels: pa.Table | None, layers: int) -> str:
    digest = hashlib.sha256()
    for row, p in enumerate(prompts):
        steers = [steer.describe(layers) for steer in p.steers]
        identifier = str(row) if p.id is None else p.id
        record = [identifier, p.text or "", p.token_ids, p.messages, p.prefill, p.choices, p.values, steers]
        digest.update(json.dumps(record, sort_keys=True).encode())
    if labels is not None:
        digest.update(json.dumps(labels.to_pydict(), default=str).encode())
    return digest.hexdigest()


@dataclass
class Job:
    connection: Connection
    info: Info
    method: Method
    prompts: Sequence[Prompt]
    sets: Sequence[Vectors]
    labels: pa.Table | None
    progress: OnProgress | None
    fields: dict[str, Any] = field(default_factory=dict)  # of the request, which are also the manifest's `request`
    skipped: dict[int, str] = field(default_factory=dict)  # ids by row
    _warned: bool = False

    def request(self, **more: Any) -> Any:
        sets = {"vector_sets": [vectors.hash for vectors in self.sets]} if self.sets else {}
        return getattr(pb, f"{self.method}Request")(**self.fields, **sets, **more)

    def drop_choices(self) -> None:
        self.prompts = [replace(prompt, choices=(), values=()) if prompt.choices else prompt for prompt in self.prompts]

    def manifest(self, kind: Kind) -> Manifest:
        return Manifest(
            kind=kind,
            model=self.info.model,
            revision=self.info.revision,
            dtype=self.info.dtype,
            request=self.fields,
            input_hash=self.input_hash,
            vectors_hash=combined_hash(self.info.vectors_hash, *(vectors.hash for vectors in self.sets)),
            rows=len(self.prompts),
            shard_rows=self._shard_rows(),
            skipped=self.skipped,
        )

    @cached_property
    def input_hash(self) -> str:
        return input_hash(self.prompts, self.labels, self.info.layers)

    async def collect(self) -> dict[Kind, pa.Table]:
        async def gather(first: int, prompts: list[pb.Prompt]) -> list[tuple[Kind, pa.Table]]:
            return [part async for part in self._call(first, prompts, first)]

        tables = defaultdict(list)
        for batch in self.batches(range(len(self.prompts))):
            for kind, table in await self.connection.riding_out(partial(gather, *batch)):
                tables[kind].append(table)
        return {kind: pa.concat_tables(parts) for kind, parts in tables.items()}

    async def tokenize(self, pieces: bool = False) -> AsyncGenerator[tuple[int, Tokens]]:
        choices, window = self.fields["choices"], self.fields.get("window")
        # With pieces, a reply is several times its request.
        for first, prompts in self.batches(range(len(self.prompts)), swell=16 if pieces else 1):
            request = pb.TokenizeRequest(
                prompts=prompts, choices=choices, window=window, pieces=pieces, first_row=first
            )
            reply = await self.connection.unary("Tokenize", request, self.info.fingerprint)
            for row, one in enumerate(reply.results, first):
                yield (
                    row,
                    Tokens(one.count, list(one.choice_tokens), list(one.token_ids), list(one.pieces), one.too_long),
                )

    async def check_lengths(self, skip: bool) -> None:
        """Finds every prompt that is too long, so that none waits for its turn to fail."""
        found = {}
        if not self.fields.get("window"):  # those that do not even fit a message cannot be sent to be counted
            room = self._room()
            found = {row: self._id(row) for row in range(len(self.prompts)) if self._message(row)[1] > room}
        self.skipped = dict(found)
        found |= {row: self._id(row) async for row, tokens in self.tokenize() if tokens.too_long}
        self.skipped = dict(sorted(found.items()))
        if found and (not skip or len(found) == len(self.prompts)):
            remedy = "cut them with --window in a dump, or leave them out with --skip-too-long"
            raise SteerlineError(f"{too_long(self.info, list(self.skipped.values()))}; shorten them, {remedy}")
        if found:
            warnings.warn(f"{too_long(self.info, list(self.skipped.values()))}; skipping them", stacklevel=1)

    def batches(self, rows: range, extra_bytes: int = 0, swell: int = 1) -> Iterator[tuple[int, list[pb.Prompt]]]:
        """Runs of consecutive prompts, each with its first row, whose request and reply both fit a message."""
        room, most = self._room(), min(_PROMPTS_PER_CALL, self.info.limits["prompts"])
        first, used = rows.start, 0
        batch: list[pb.Prompt] = []
        for row in (row for row in rows if row not in self.skipped):
            message, size = self._message(row)
            if (size := size + extra_bytes) > room:
                raise SteerlineError(
                    f"id {self._id(row)!r} takes {size} bytes and a request holds {room}; shorten or split it"
                )
            if used + swell * size > room or len(batch) == most or row != first + len(batch):
                if batch:
                    yield first, batch
                first, used, batch = row, 0, []
            batch.append(message)
            used += swell * size
        if batch:
            yield first, batch

    def report(self, done: int) -> None:
        if self.progress:
            self.progress(done, len(self.prompts))

    async def tables(self, rows: range, done: int) -> AsyncGenerator[tuple[Kind, pa.Table]]:
        for first, prompts in self.batches(rows):
            async with aclosing(self._call(first, prompts, done + first - rows.start)) as parts:
                async for part in parts:
                    yield part

    def stream(self, method: str, request: Callable[[], Any]) -> AsyncGenerator[Any]:
        return self.connection.stream(method, request, self.sets, self.info.fingerprint)

    async def _call(self, first: int, prompts: list[pb.Prompt], done: int) -> AsyncGenerator[tuple[Kind, pa.Table]]:
        async with aclosing(
            self.stream(self.method, partial(self.request, prompts=prompts, first_row=first))
        ) as replies:
            async for reply in replies:
                for kind, table in _tables_of(reply, first):
                    yield kind, with_labels(table, self.labels)
                if reply.warning and not self._warned:
                    self._warned = True
                    warnings.warn(reply.warning, LowMassWarning, stacklevel=1)
                self.report(done + getattr(reply, "prompts_done", len(prompts)))

    def _id(self, row: int) -> str:
        identifier = self.prompts[row].id
        return str(row) if identifier is None else identifier

    def _room(self) -> int:
        return int(wire.MESSAGE_BYTES - self.request().ByteSize())

    def _message(self, row: int) -> tuple[pb.Prompt, int]:
        """The prompt, and the bytes that it takes in a request and its reply."""
        with about(f"prompt {row}"):
            message = wire.prompt_to_wire(self.prompts[row], self.info.layers)
        return message, message.ByteSize() + 64 + _BYTES_PER_CHOICE * len(message.choices or self.fields["choices"])

    def _shard_rows(self) -> int:
        """Fewer prompts to a shard in a wide sweep, so that an interruption costs little."""
        if self.method != "Sweep":
            return SHARD_ROWS
        grid = (
            len(self.fields["vectors"]) * len(self.fields["alphas"]) * (len(self.fields["layers"]) or self.info.layers)
        )
        return min(SHARD_ROWS, max(1, _SWEEP_SHARD_SCORES // grid))


def _tables_of(reply: Any, first_row: int) -> Iterator[tuple[Kind, pa.Table]]:
    if isinstance(reply, pb.ScoreResponse):
        records = [
            {"row": row, "id": one.id, "probs": list(one.probs), "logprobs": list(one.logprobs), "mass": one.mass}
            | {"expected": one.expected if one.HasField("expected") else None}
            for row, one in enumerate(reply.results, first_row)
        ]
        yield "score", pa.Table.from_pylist(records, schemas.SCORE)
    elif reply.arrow:
        yield "sweep" if isinstance(reply, pb.SweepResponse) else "dump", wire.table_from_wire(reply.arrow)
    elif getattr(reply, "scores", None):
        yield "score", wire.table_from_wire(reply.scores)
