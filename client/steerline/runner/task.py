"""A task: one spec over any number of prompts, sent as calls that each fit a message."""

import asyncio
import math
import re
import warnings
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar, cast

import pyarrow as pa

from steerline import wire
from steerline.connection import Connection
from steerline.records import Info
from steerline.replica import MakeRequest
from steerline.runner import generations
from steerline.runner.block import PromptBlock
from steerline.runner.encodings import Encodings
from steerline.runner.generations import Asked, CaseSamples
from steerline.runner.messages import RPCS, SpecMessage, reply_tables, request_message
from steerline.runner.shard_size import prompts_per_shard
from steerline.v1 import steerline_pb2 as pb
from steerline_data.cases import MOST_PROMPTED_RUNS, NamedCase
from steerline_data.errors import LowMassWarning, SteerlineError, error_context
from steerline_data.generating import Token
from steerline_data.labels import with_labels
from steerline_data.layers import model_layers
from steerline_data.prompt import Prompt
from steerline_data.prompted_size import MOST_PROMPTED_BYTES, PromptedSize
from steerline_data.sae import Sae
from steerline_data.specs import (
    CaptureSpec,
    CasesSpec,
    GenerateSpec,
    RunSpec,
    Spec,
    TokenizeSpec,
    cases_in,
    choices_of,
)
from steerline_data.steer import Steer
from steerline_data.store.manifest import Kind, Manifest
from steerline_data.vectors import Vectors, combined_hash

S = TypeVar("S", bound=Spec, covariant=True)
# It is told the prompts done, and the prompts in all. That is an int, or None until a streamed input ends, and a
# caller who gives a list need not accept None.
OnProgress = Callable[[int, Any], None]
_PROMPTS_PER_CALL = 1024
_PROMPTS_MEASURED = 64
_BYTES_PER_TOKEN = 4  # of a typical text
_LEAST_ROOM = 1024  # bytes of a request that its spec must leave for prompts
# What a prompt takes in a reply to Score, beside its id.
_BYTES_PER_RESULT = 64
_BYTES_PER_CHOICE = 24
# What it takes in a reply to Tokenize, for each byte of its text.
_ENCODING_SWELL = 3
_PIECES_SWELL = 16
_TEMPLATE_BYTES = 1024  # of text that a chat template may add
_PARTICULARS = re.compile(r"""\(id .*?\)|(?<!\w)('.*?'|".*?")|[-+.\de]*\d""")  # a warning's ids, quotes and numbers


class FirstWarnings:
    """Gives the first warning of each kind (a baseline's, a steer's), where there is one for each call or shard."""

    def __init__(self, category: type[Warning] = LowMassWarning) -> None:
        self._category = category
        self._kinds: set[str] = set()

    def __call__(self, warning: str) -> None:
        kind = _PARTICULARS.sub("", warning).replace(" ", "")
        if kind not in self._kinds:
            self._kinds.add(kind)
            warnings.warn(warning, self._category, stacklevel=1)


def saes_with_bos(info: Info, sets: Sequence[Vectors | Sae]) -> set[str]:
    """Names the SAEs, of the server's and among `sets`, that were trained on texts with a start token."""
    return {*info.saes_with_bos, *(sae.name for sae in sets if isinstance(sae, Sae) and sae.settings.bos)}


def steered_sae_with_bos(steers: Sequence[Steer], info: Info, sets: Sequence[Vectors | Sae]) -> str | None:
    """Names the first such SAE that a steer runs. The server then leads the steer's texts with a start token."""
    with_bos = saes_with_bos(info, sets)
    return next((steer.encoder for steer in steers if steer.encoder in with_bos), None)


class CallPrompts(NamedTuple):
    """The consecutive prompts that one call takes."""

    rows: range
    messages: list[pb.Prompt]


class _SizedPrompt(NamedTuple):
    message: pb.Prompt
    size: int  # a bound on its bytes in a request, and in a reply to Score


@dataclass(frozen=True)
class Task(Generic[S]):
    connection: Connection
    info: Info
    spec: S
    block: PromptBlock
    sets: Sequence[Vectors | Sae] = ()
    progress: OnProgress | None = None
    too_long: Mapping[int, str] = field(default_factory=dict)  # the ids of the prompts to leave out, by row
    warn: Callable[[str], None] = field(default_factory=FirstWarnings)
    encodings: Encodings | None = None  # the prompts' tokens, once they have been checked
    token_total: int | None = None  # of the prompts that are not skipped, once they have been checked

    def __post_init__(self) -> None:
        # A copy of a checked task that has another spec or other prompts must not run on the first one's tokens.
        if self.encodings and not self.encodings.are_for(self.spec, self.block):
            object.__setattr__(self, "encodings", None)
            object.__setattr__(self, "token_total", None)

    @cached_property
    def skipped(self) -> dict[int, str]:
        """The ids of the rows that are empty or too long, by row."""
        return dict(sorted({**self.block.empty, **self.too_long}.items()))

    @cached_property
    def input_hash(self) -> str:
        return self.block.hash(self.info.layers)

    @property
    def rows(self) -> range:
        return self.block.rows

    def with_spec(self, spec: RunSpec) -> "Task[RunSpec]":
        """Returns a task of the same prompts that keeps their check and tokens. The two specs must tokenise alike."""
        tokens = self.encodings.of_rows(self.rows) if self.encodings else {}
        same_prompts = cast("Task[RunSpec]", self)
        return replace(same_prompts, spec=spec, encodings=Encodings(spec, self.block, tokens))

    def manifest(self, kind: Kind) -> Manifest:
        """Returns the manifest of a new folder. A streamed job's says nothing yet of its input."""
        streamed = self.block.streamed
        shard_rows = self._shard_rows()
        if streamed:  # a power of two, so that a block holds whole shards
            shard_rows = 2 ** (shard_rows.bit_length() - 1)
        model_heads = 0
        if isinstance(self.spec, CaptureSpec):
            first_layer = model_layers(self.spec.layers, self.info.layers)[0]
            model_heads = self.info.by_layer.heads_at(first_layer, self.spec.site)
        return Manifest(
            kind=kind,
            model=self.info.model,
            revision=self.info.revision,
            dtype=self.info.dtype,
            engine=self.info.engine,
            architecture=self.info.architecture,
            model_layers=self.info.layers,
            request=self.spec.describe(self.info.layers),
            streamed=streamed,
            input_hash="" if streamed else self.input_hash,
            vectors_hash=combined_hash(self.info.vectors_hash, *(vectors.hash for vectors in self.sets)),
            model_heads=model_heads,
            rows=0 if streamed else len(self.block),
            shard_rows=shard_rows,
            skipped={} if streamed else self.skipped,
        )

    def shard_hash(self, rows: range) -> str:
        """Returns the hash of a streamed job's input for one shard, or '' if the job is not streamed."""
        if not self.block.streamed:
            return ""
        part = self.block.take(rows)
        digest = part.hash(self.info.layers)
        return digest if part.labels is None else f"{digest} {part.labels.schema.types}"

    def capture_request(self) -> pb.CaptureRequest:
        """Returns a capture's request without prompts, as the header of a Dump holds it."""
        request = self._request()
        assert isinstance(request, pb.CaptureRequest)
        return request

    def request_for(self, prompts: CallPrompts) -> SpecMessage:
        return self._request(prompts=prompts.messages, first_row=prompts.rows.start)

    def stream(self, method: str, request: MakeRequest) -> AsyncGenerator[Any]:
        """Yields a call's replies, whose type follows from the method's name."""
        return self.connection.stream(method, request, self.sets, self.info.fingerprint)

    def report(self, done: int) -> None:
        if self.progress:
            self.progress(done, None if self.block.more else self.rows.stop)

    def over_a_message(self) -> dict[int, str]:
        """Returns the ids of the prompts that no request can hold, by row."""
        return {row: self.block.id(row) for row in self.block.prompts if self._prompt(row).size > self._room}

    def prompted_bytes(self, row: int) -> int:
        """Returns what the row counts against a call's MOST_PROMPTED_BYTES."""
        return self._prompted_size.of(self.block.prompts[row]) if self._prompted_size else 0

    def batches(self, rows: range, extra_bytes: Mapping[int, int] | None = None) -> Iterator[CallPrompts]:
        """Yields runs of consecutive prompts whose request and reply both fit a message, and the server's limits.

        `extra_bytes` is what else the request will hold for each row.
        """
        most = min(_PROMPTS_PER_CALL, self.info.limits["prompts"])
        if self._prompted_cases:
            most = min(most, max(MOST_PROMPTED_RUNS // self._prompted_cases, 1))
        first = rows.start
        used = 0
        prompted_used = 0
        messages: list[pb.Prompt] = []
        for row in rows:
            if row in self.skipped:
                continue
            message, size = self._prompt(row)
            if extra_bytes:
                size += extra_bytes[row]
            if size > self._room:
                raise SteerlineError(
                    f"{self.block.name(row)} takes {size} bytes and a request holds {self._room}; shorten or split it"
                )
            size = self._with_its_tokens(size)
            follows_a_gap = row != first + len(messages)
            prompted_size = self.prompted_bytes(row)
            overflows = used + size > self._room or prompted_used + prompted_size > MOST_PROMPTED_BYTES
            if overflows or len(messages) == most or follows_a_gap:
                if messages:
                    yield CallPrompts(range(first, first + len(messages)), messages)
                first = row
                used = 0
                prompted_used = 0
                messages = []
            messages.append(message)
            used += size
            prompted_used += prompted_size
        if messages:
            yield CallPrompts(range(first, first + len(messages)), messages)

    def tables(self, rows: range, advance: Callable[[int], None]) -> AsyncGenerator[tuple[Kind, pa.Table]]:
        """Yields the results of those rows, in order. `advance` is told how many of them are done."""
        if isinstance(self.spec, GenerateSpec):
            return self._generated_tables(rows, advance)
        return self._computed_tables(rows, advance)

    async def generate(self, row: int, steers: Sequence[Steer], hold_back: bool = False) -> AsyncGenerator[Token]:
        """Yields the row's tokens: as they are made or, with `hold_back`, mostly at the end and for less work."""
        assert isinstance(self.spec, GenerateSpec)
        [prompts] = self.batches(range(row, row + 1))
        [prompt] = prompts.messages
        described = [steer.describe(self.info.layers) for steer in steers]
        request = partial(self._request, prompt=prompt, steers=described, seed=self.spec.seed(row), hold_back=hold_back)
        async with aclosing(self.stream("Generate", request)) as replies:
            async for reply in replies:
                for token in (*reply.earlier_tokens, reply):
                    yield wire.token_from_wire(token)

    async def _computed_tables(
        self, rows: range, advance: Callable[[int], None]
    ) -> AsyncGenerator[tuple[Kind, pa.Table]]:
        method = RPCS[type(self.spec)].name
        for prompts in self.batches(rows):
            async with aclosing(self.stream(method, partial(self.request_for, prompts))) as replies:
                async for reply in replies:
                    for kind, table in reply_tables(reply, prompts.rows.start):
                        yield kind, with_labels(table, self.block.labels, self.rows)
                    if reply.warning:
                        self.warn(reply.warning)
                    done = len(prompts.rows) if isinstance(reply, pb.ScoreResponse) else reply.prompts_done
                    advance(prompts.rows.start - rows.start + done)

    async def _generated_tables(
        self, rows: range, advance: Callable[[int], None]
    ) -> AsyncGenerator[tuple[Kind, pa.Table]]:
        kept = (row for row in rows if row not in self.skipped)
        works = (self._completion(row, case) for row in kept for case in self._cases)
        async with aclosing(generations.in_order(works)) as completions:
            async for completion in completions:
                yield "generate", generations.labelled_generations(completion.table, self.block.labels, self.rows)
                if completion.case is self._cases[-1] and len(rows) > 1:
                    advance(completion.row + 1 - rows.start)

    async def _completion(self, row: int, case: NamedCase) -> CaseSamples:
        assert isinstance(self.spec, GenerateSpec)
        background = self.spec.cases.background if self.spec.cases else ()
        subject = f"{self.block.name(row)}, case {case.name!r}" if case.name else self.block.name(row)
        async with self._generating:
            with error_context(subject):
                steers = [*background, *case.steers]
                task = self if case.system is None else self._under_system(row, case.system)
                question = self.block.prompts[row].question
                asked = Asked(row, self.block.id(row), question, await task._encoding(row, steers))
                tokens = [token async for token in task.generate(row, steers, hold_back=True)]
        return CaseSamples(row, case, generations.generation_table(self.spec, asked, case, tokens))

    def _under_system(self, row: int, system: str) -> "Task[S]":
        """Returns the task of one row, whose chat has this system prompt."""
        return replace(self, block=self.block.take(range(row, row + 1)).with_system(system))

    async def _encoding(self, row: int, steers: Sequence[Steer]) -> pb.Encoding:
        """Returns the tokens that the row's prompt runs as, under these steers and its own."""
        all_steers = [*steers, *self.block.prompts[row].steers]
        bos = self.spec.bos or steered_sae_with_bos(all_steers, self.info, self.sets) is not None
        packed = self.encodings.get(row) if self.encodings else None
        if packed is not None and bos == self.spec.bos:
            return pb.Prompt.FromString(packed).encoding
        counting = TokenizeSpec(template_options=self.spec.template_options, bos=bos)
        prompt = wire.prompt_to_wire(replace(self.block.prompts[row], steers=()), self.info.layers)
        request = request_message(counting, self.info.layers, prompts=[prompt], first_row=row)
        reply: pb.TokenizeResponse = await self.connection.unary("Tokenize", request, self.info.fingerprint)
        [tokens] = reply.results
        if not tokens.HasField("encoding"):
            raise SteerlineError("its tokens take more than a message holds; shorten it")
        return tokens.encoding

    @cached_property
    def _cases(self) -> list[NamedCase]:
        assert isinstance(self.spec, GenerateSpec)
        return generations.cases_of(self.spec, self.info, self.sets)

    @cached_property
    def _prompted_cases(self) -> int:
        return len(cases_in(self.spec).prompted)

    @cached_property
    def _prompted_size(self) -> PromptedSize | None:
        return PromptedSize(self.spec) if isinstance(self.spec, CasesSpec) else None

    @cached_property
    def _generating(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(generations.AT_ONCE * self.connection.replicas)

    def _request(self, **more: object) -> SpecMessage:
        if self.sets:
            more["vector_sets"] = [vectors.hash for vectors in self.sets]
        return request_message(self.spec, self.info.layers, **more)

    @cached_property
    def _spec_bytes(self) -> int:
        return int(self._request().ByteSize())

    @cached_property
    def _room(self) -> int:
        """The bytes that a request has for its prompts."""
        room = wire.MESSAGE_BYTES - self._spec_bytes
        if room < _LEAST_ROOM:
            raise SteerlineError("the cases, steers and choices take more than the 4 MB of a request; split them")
        return room

    def _prompt(self, row: int) -> _SizedPrompt:
        """Returns the row's message: with its tokens, if the check has left them, and otherwise with its text."""
        prompt = self.block.prompts[row]
        packed = self.encodings.get(row) if self.encodings else None
        if packed is None:
            return self._with_text(row)
        encoded = self._sized(prompt, wire.encoded_prompt_to_wire(prompt, packed, self.info.layers))
        if encoded.size <= self._room // 2:  # which leaves room for a Dump's labels
            return encoded
        with_text = self._with_text(row)  # which is known to fit, and may be the smaller
        return encoded if encoded.size <= with_text.size else with_text

    def _with_text(self, row: int) -> _SizedPrompt:
        prompt = self.block.prompts[row]
        with error_context(f"prompt {row}"):
            return self._sized(prompt, wire.prompt_to_wire(prompt, self.info.layers))

    def _sized(self, prompt: Prompt, message: pb.Prompt) -> _SizedPrompt:
        choices = prompt.choices or choices_of(self.spec)
        return _SizedPrompt(message, message.ByteSize() + _BYTES_PER_RESULT + _BYTES_PER_CHOICE * len(choices))

    def _with_its_tokens(self, size: int) -> int:
        """Returns what a prompt of `size` bytes takes of its call. Tokenize's reply is larger than its request."""
        if not isinstance(self.spec, TokenizeSpec):
            return size
        swell = _PIECES_SWELL if self.spec.pieces else _ENCODING_SWELL
        # The call's choices and template options are sent once, and come back in every prompt's tokens.
        return swell * size + _ENCODING_SWELL * (self._spec_bytes + _TEMPLATE_BYTES)

    def _shard_rows(self) -> int:
        """Returns fewer prompts to a shard where each is slow, so that an interruption costs little."""
        if isinstance(self.spec, GenerateSpec):
            return max(generations.AT_ONCE // len(self._cases), 1) if self.spec.cases else 1
        return prompts_per_shard(self.spec, self.info, self._mean_tokens)

    def _mean_tokens(self) -> int:
        """Returns a prompt's mean length. Before the check, it is guessed from the size of the first few."""
        if self.token_total:
            return math.ceil(self.token_total / (len(self.block) - len(self.skipped)))
        sizes = [self._prompt(row).message.ByteSize() for row in islice(self.block.prompts, _PROMPTS_MEASURED)]
        return math.ceil(sum(sizes) / max(len(sizes), 1) / _BYTES_PER_TOKEN)
