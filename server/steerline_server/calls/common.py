"""What all calls have in common: the served model, a request's prompts, and their checks."""

import asyncio
import hashlib
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Positions, Spans
from steerline_data.prompt import Choice, Prompt
from steerline_data.steer import Steer
from steerline_data.store.manifest import FORMAT
from steerline_server import metrics
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.edits.from_steers import check_positions, make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.outputs import Output
from steerline_server.engines.tokens import Ids
from steerline_server.errors import Cancelled, NotFinite
from steerline_server.limits import Limits
from steerline_server.scheduling.scheduler import Scheduler
from steerline_server.tokenization.chat import Options
from steerline_server.tokenization.spans import find_spans
from steerline_server.tokenization.tokens import Tokenizer


@dataclass(frozen=True)
class Backend:
    model: ModelInfo
    tokenizer: Tokenizer
    scheduler: Scheduler
    vector_sets: VectorSets
    limits: Limits
    data_dir: Path | None
    generation_config: Mapping[str, Any]  # the checkpoint's own defaults for sampling
    patching: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))  # to hold sources' states

    @property
    def longest_generation(self) -> int:
        """In tokens, with its prompt."""
        return min(self.tokenizer.max_tokens, self.scheduler.engine.longest_generation)

    @property
    def fingerprint(self) -> str:
        model = self.model
        vectors = self.vector_sets.preloaded_hash
        described = json.dumps([FORMAT, model.model, model.revision, model.dtype, model.engine, vectors])
        return hashlib.sha256(described.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Prompt]
    rows: Sequence[int]  # each prompt's number in the caller's input
    resolver: VectorResolver
    choices: Sequence[str] = ()
    values: Sequence[float] = ()
    steers: Sequence[Steer] = ()
    template_options: Options = field(default_factory=dict)
    bos: bool = False  # each text is led by the model's start token
    ended: threading.Event = field(default_factory=threading.Event)  # the call is over, for whatever reason

    def for_saes_of(self, steers: Sequence[Steer]) -> "Request":
        """The request, with `bos` if any of these steers runs an SAE that wants it. The baseline then has it too."""
        return replace(self, bos=self.bos or self.resolver.wants_bos(steers))

    def check_cancelled(self) -> None:
        """For work in a thread, which asyncio cannot cancel, to call between its steps."""
        if self.ended.is_set():
            raise Cancelled


@dataclass(frozen=True, slots=True)
class Row:
    """One prompt, tokenised and checked."""

    number: int
    id: str
    context: Ids
    choices: tuple[Ids, ...]
    values: Sequence[float] | None
    case: Case
    spans: Callable[[], Spans]  # which takes another tokenisation, and so waits until it is needed

    def bound(self, positions: Positions) -> Positions:
        return positions.bound(self.spans()) if positions.spans else positions

    def __str__(self) -> str:
        return row_name(self.number, self.id)

    def checked(self, output: Output) -> Output:
        if not output.is_finite():
            raise NotFinite(f"{self}: the result holds NaN or infinity; lower alpha or, in float16, use another dtype")
        return output


@dataclass(frozen=True)
class Progress:
    """The next rows of a stream."""

    table: pa.Table | None
    prompts_done: int
    warning: str = ""
    scores: pa.Table | None = None


def key_columns(rows: Sequence[Row], counts: int | Sequence[int]) -> dict[str, pa.Array]:
    """For so many of a table's rows for each prompt."""
    owner = np.repeat(np.arange(len(rows)), counts)
    numbers = np.array([row.number for row in rows])
    return {"row": pa.array(numbers[owner]), "id": pa.array([row.id for row in rows]).take(owner)}


def row_name(number: int, identifier: str | None) -> str:
    return f"prompt {number}" if identifier in (None, str(number)) else f"prompt {number} (id {identifier!r})"


def prepare(
    backend: Backend,
    request: Request,
    need_choices: bool,
    windowed: bool = False,
    any_length: bool = False,
    continued: bool = False,
) -> Iterator[Row]:
    """Checks each prompt. Callers use it up before any work is queued, so a bad request never reaches a batch.

    With `continued`, tokens will be generated after the prompt, and steered too.
    """
    if not request.prompts:
        raise SteerlineError("prompts is empty")
    cases: dict[tuple[Steer, ...], Case] = {}

    def case_of(steers: tuple[Steer, ...]) -> Case:
        if steers not in cases:
            cases[steers] = make_case(steers, request.resolver, backend.limits.steers_per_layer)
        return cases[steers]

    case_of(tuple(request.steers))
    for number, prompt in zip(request.rows, request.prompts, strict=True):
        request.check_cancelled()
        with error_context(row_name(number, prompt.id)):
            choices = prompt.choices or request.choices
            if need_choices and not choices:
                raise SteerlineError("it has no choices; give some for the call, or for each prompt")
            if windowed and choices:
                raise SteerlineError("a prompt that is cut into windows cannot be scored; leave the choices out")
            backend.limits.check("choices", len(choices), "choices", "score them in parts")
            steers = (*request.steers, *prompt.steers)
            case = case_of(steers)
            bos = request.bos or request.resolver.wants_bos(steers)
            with metrics.stage("tokenise"):
                context, endings = backend.tokenizer.encode(
                    prompt,
                    prompt.choice_texts if prompt.choices else request.choices,
                    any_length=windowed or any_length,
                    options=request.template_options,
                    bos=bos,
                    check_cancelled=request.check_cancelled,
                )
            spans = cache(partial(find_spans, backend.tokenizer, prompt, request.template_options, bos, len(context)))
            if not windowed and any(edit.positions.spans for edit in case):
                case = tuple(replace(edit, positions=edit.positions.bound(spans())) for edit in case)
            if not windowed and not any_length:
                backend.tokenizer.check_length(context, endings)
                check_positions(case, len(context), continued or any(len(ending) > 1 for ending in endings))
            if request.values and request.choices and not prompt.values and list(choices) != list(request.choices):
                raise SteerlineError("it has its own choices, which the call's values are not for; give it values too")
            values = _values(choices, prompt.values or request.values)
        yield Row(number, str(number) if prompt.id is None else prompt.id, context, endings, values, case, spans)


def _values(choices: Sequence[Choice], given: Sequence[float]) -> Sequence[float] | None:
    if given:
        if len(given) != len(choices):
            raise SteerlineError(f"there are {len(given)} values for {len(choices)} choices; give one for each")
        return given
    try:
        numbers = [float(choice) for choice in choices if isinstance(choice, str)]
    except ValueError:
        return None
    return numbers if numbers and all(map(math.isfinite, numbers)) else None
