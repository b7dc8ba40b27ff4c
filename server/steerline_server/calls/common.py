"""What all calls have in common: the served model, a request's prompts, and their checks."""

import hashlib
import json
import math
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from steerline_data.errors import SteerlineError, about
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer
from steerline_server.calls.errors import NotFinite
from steerline_server.calls.steers import make_variant
from steerline_server.calls.tokens import Ids, Tokenizer
from steerline_server.calls.vector_sets import Scope, VectorSets
from steerline_server.engines.base import Generation, ModelInfo, Output, Token, Variant
from steerline_server.limits import Limits
from steerline_server.scheduler import Scheduler


@dataclass(frozen=True)
class Backend:
    model: ModelInfo
    tokenizer: Tokenizer
    scheduler: Scheduler
    generate: Callable[[Generation], AsyncGenerator[Token]]
    vector_sets: VectorSets
    limits: Limits
    data_dir: Path | None

    @property
    def fingerprint(self) -> str:
        model, held = self.model, self.vector_sets.preloaded
        described = json.dumps([model.model, model.revision, model.dtype, held.hash if held else ""])
        return hashlib.sha256(described.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Prompt]
    rows: Sequence[int]  # each prompt's number in the caller's input
    scope: Scope = field(default_factory=lambda: Scope([]))
    choices: Sequence[str] = ()
    values: Sequence[float] = ()
    steers: Sequence[Steer] = ()


@dataclass(frozen=True, slots=True)
class Row:
    """One prompt, tokenised and checked."""

    number: int
    id: str
    context: Ids
    choices: tuple[Ids, ...]
    values: Sequence[float] | None
    variant: Variant

    def __str__(self) -> str:
        return row_name(self.number, self.id)

    def checked(self, output: Output) -> Output:
        if not output.finite():
            raise NotFinite(f"{self}: the result holds NaN or infinity; lower alpha or, in float16, use another dtype")
        return output


@dataclass(frozen=True)
class Progress:
    """The next rows of a stream."""

    table: pa.Table | None
    prompts_done: int
    warning: str = ""
    scores: pa.Table | None = None


def row_name(number: int, identifier: str | None) -> str:
    return f"prompt {number}" if identifier in (None, str(number)) else f"prompt {number} (id {identifier!r})"


def prepare(
    backend: Backend, request: Request, need_choices: bool, windowed: bool = False, any_length: bool = False
) -> Iterator[Row]:
    """Checks each prompt. Callers use it up before any work is queued, so a bad request never reaches a batch."""
    if not request.prompts:
        raise SteerlineError("prompts is empty")
    variants: dict[tuple[Steer, ...], Variant] = {}

    def variant_of(steers: tuple[Steer, ...]) -> Variant:
        if steers not in variants:
            per_layer = backend.limits.steers_per_layer
            variants[steers] = make_variant(steers, request.scope, backend.model.layers, per_layer)
        return variants[steers]

    variant_of(tuple(request.steers))
    for number, prompt in zip(request.rows, request.prompts, strict=True):
        with about(row_name(number, prompt.id)):
            choices = prompt.choices or request.choices
            if need_choices and not choices:
                raise SteerlineError("it has no choices; give some for the call, or for each prompt")
            if windowed and choices:
                raise SteerlineError("a prompt that is cut into windows cannot be scored; leave the choices out")
            backend.limits.check("choices", len(choices), "choices", "score them in parts")
            context, endings = backend.tokenizer.encode(prompt, choices, windowed or any_length)
            variant = variant_of((*request.steers, *prompt.steers))
            if not windowed and not any_length:
                backend.tokenizer.check_length(context, endings)
                check_positions(variant, len(context))
            if request.values and request.choices and not prompt.values and list(choices) != list(request.choices):
                raise SteerlineError("it has its own choices, which the call's values are not for; give it values too")
            values = _values(choices, prompt.values or request.values)
        yield Row(number, str(number) if prompt.id is None else prompt.id, context, endings, values, variant)


def check_positions(variant: Variant, length: int) -> None:
    with about("a steer"):
        for positions in {edit.positions for edit in variant}:
            positions.resolve(length)


def _values(choices: Sequence[str], given: Sequence[float]) -> Sequence[float] | None:
    if given:
        if len(given) != len(choices):
            raise SteerlineError(f"there are {len(given)} values for {len(choices)} choices; give one for each")
        return given
    try:
        numbers = [float(choice) for choice in choices]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None
