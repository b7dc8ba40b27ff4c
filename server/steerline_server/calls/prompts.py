"""Checking a call's prompts against its spec and the model, and tokenising those that came without their tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import Spans, parse_positions
from steerline_data.prompt import Choice, Prompt
from steerline_data.specs import (
    AttentionSpec,
    CaptureSpec,
    CasesSpec,
    LogitAttributionSpec,
    LossSpec,
    PairSpec,
    PatchSpec,
    ScoreSpec,
    Spec,
    SweepSpec,
    TokenizeSpec,
    choices_of,
    monitors_of,
    steers_of,
    values_of,
    window_of,
)
from steerline_data.steer import Steer
from steerline_server import metrics
from steerline_server.calls.common import AnyPrompt, Backend, Request, prompt_name
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.edits.from_steers import check_positions, make_case
from steerline_server.engines.outputs import Output
from steerline_server.engines.tokens import Ids
from steerline_server.errors import NotFinite
from steerline_server.tokenization.encoding import EncodedPrompt, Encoding, checked_encoding, encode_prompt
from steerline_server.tokenization.spans import has_spans


@dataclass(frozen=True, slots=True)
class CheckedPrompt:
    """One prompt, tokenised and checked."""

    row: int  # its number in the caller's input
    id: str
    encoding: Encoding
    values: Sequence[float] | None  # one for each choice
    case: Case  # the edits of the call's steers and then its own, with its spans put in

    @property
    def context(self) -> Ids:
        return self.encoding.tokens.context

    @property
    def choices(self) -> tuple[Ids, ...]:
        return self.encoding.tokens.choices

    @property
    def spans(self) -> Spans:
        """Its spans, in tokens. They may be left out if the call has no use for them."""
        return self.encoding.spans

    def __str__(self) -> str:
        return prompt_name(self.row, self.id)

    def checked(self, output: Output) -> Output:
        """Returns the output, unless it holds NaN or infinity."""
        if not output.is_finite():
            raise NotFinite(f"{self}: the result holds NaN or infinity; lower alpha or, in float16, use another dtype")
        return output


def key_columns(prompts: Sequence[CheckedPrompt], counts: int | Sequence[int]) -> dict[str, pa.Array]:
    """Returns the columns `row` and `id`, for a table that has `counts` rows for each prompt."""
    owners = np.repeat(np.arange(len(prompts)), counts)  # [the table's rows]: a place among the prompts
    rows = np.array([prompt.row for prompt in prompts])
    return {"row": pa.array(rows[owners]), "id": pa.array([prompt.id for prompt in prompts]).take(owners)}


def check_prompts(backend: Backend, spec: Spec, request: Request, continued: bool = False) -> list[CheckedPrompt]:
    """Returns the request's prompts. A call does this before it queues work, so a bad request never reaches a batch.

    With `continued`, tokens will be generated after each prompt, and steered too.
    """
    if not request.prompts:
        raise SteerlineError("prompts is empty")
    checker = _PromptChecker(backend, spec, request, continued)
    checked = []
    for row, prompt in zip(request.rows, request.prompts, strict=True):
        request.check_cancelled()
        with error_context(prompt_name(row, prompt.id)):
            checked.append(checker.check(row, prompt))
    return checked


class _PromptChecker:
    """Works out once what the spec asks of every prompt."""

    def __init__(self, backend: Backend, spec: Spec, request: Request, continued: bool) -> None:
        self._backend = backend
        self._spec = spec
        self._request = request
        self._continued = continued
        self._choices = choices_of(spec)
        self._values = values_of(spec)
        self._windowed = window_of(spec) is not None
        self._any_length = self._windowed or isinstance(spec, TokenizeSpec)
        self._needs_choices = _needs_choices(spec, request.prompts)
        steers = steers_of(spec)
        self._steers = () if isinstance(spec, CasesSpec) else steers  # an experiment makes its cases by itself
        self._cases: dict[tuple[Steer, ...], Case] = {}  # by a prompt's own steers
        self._case_for(())  # so that a fault in the call's steers is not laid to its first prompt
        self._needs_spans = _reads_spans(spec) or _name_spans(steers)
        # If one case runs an SAE that wants a start token, all have it, and the baseline too.
        self._bos = spec.bos or request.resolver.wants_bos([*steers, *monitors_of(spec)]) or self._encoder_wants_bos()

    def check(self, row: int, prompt: AnyPrompt) -> CheckedPrompt:
        choices = prompt.choices or self._choices
        if self._needs_choices and not choices:
            raise SteerlineError("it has no choices; give some for the call, or for each prompt")
        if self._windowed and choices:
            raise SteerlineError("a prompt that is cut into windows cannot be scored; leave the choices out")
        self._backend.limits.check("choices", len(choices), "choices", "score them in parts")
        case = self._case_for(tuple(prompt.steers))
        bos = self._bos or self._request.resolver.wants_bos(prompt.steers)
        if isinstance(prompt, EncodedPrompt):
            encoding = checked_encoding(self._backend.tokenizer, prompt.encoding, choices, bos)
        else:
            with metrics.stage("tokenise"):
                encoding = self._encode(prompt, bos)
        if not self._any_length:
            self._backend.tokenizer.check_length(encoding.tokens)
            case = bound_case(case, encoding.spans)
            has_long_choice = any(len(choice) > 1 for choice in encoding.tokens.choices)
            check_positions(case, len(encoding.tokens.context), self._continued or has_long_choice)
        identifier = str(row) if prompt.id is None else prompt.id
        return CheckedPrompt(row, identifier, encoding, self._values_for(prompt), case)

    def _case_for(self, own_steers: tuple[Steer, ...]) -> Case:
        if own_steers not in self._cases:
            per_site = self._backend.limits.steers_per_layer
            self._cases[own_steers] = make_case([*self._steers, *own_steers], self._request.resolver, per_site)
        return self._cases[own_steers]

    def _encoder_wants_bos(self) -> bool:
        """Whether the call captures the features of an SAE that was trained on texts with a start token."""
        sae_name = self._spec.sae_name if isinstance(self._spec, CaptureSpec) else None
        return sae_name is not None and self._request.resolver.sae(sae_name).settings.bos

    def _encode(self, prompt: Prompt, bos: bool) -> Encoding:
        return encode_prompt(
            self._backend.tokenizer,
            prompt,
            self._spec.template_options or {},
            bos=bos,
            with_spans=self._wants_spans_of(prompt),
            choices=prompt.choice_texts if prompt.choices else self._choices,
            any_length=self._any_length,
            windowed=self._windowed,
            check_cancelled=self._request.check_cancelled,
        )

    def _wants_spans_of(self, prompt: Prompt) -> bool:
        return has_spans(prompt) and (self._needs_spans or _name_spans(prompt.steers))

    def _values_for(self, prompt: AnyPrompt) -> Sequence[float] | None:
        """Returns the prompt's own values, or the call's, or else its choices where those are numbers."""
        choices = prompt.choices or self._choices
        takes_the_calls = bool(self._values) and not prompt.values
        if takes_the_calls and self._choices and tuple(choices) != tuple(self._choices):
            raise SteerlineError("it has its own choices, which the call's values are not for; give it values too")
        values = prompt.values or self._values
        if not values:
            return _as_numbers(choices)
        if len(values) != len(choices):
            raise SteerlineError(f"there are {len(values)} values for {len(choices)} choices; give one for each")
        return values


def _needs_choices(spec: Spec, prompts: Sequence[AnyPrompt]) -> bool:
    if isinstance(spec, CaptureSpec):  # it scores every prompt, or none
        return bool(spec.choices) or any(prompt.choices for prompt in prompts)
    return isinstance(spec, ScoreSpec | SweepSpec | PairSpec | LogitAttributionSpec)


def _reads_spans(spec: Spec) -> bool:
    """Whether what the call reads, scores or patches may depend on a prompt's spans."""
    if isinstance(spec, CaptureSpec):
        return spec.parsed_positions().needs_spans
    if isinstance(spec, LossSpec):
        return parse_positions(spec.on).needs_spans
    return isinstance(spec, PatchSpec | AttentionSpec | TokenizeSpec)


def _name_spans(steers: Sequence[Steer]) -> bool:
    return any(steer.parsed_positions().needs_spans for steer in steers)


def bound_case(case: Case, spans: Spans) -> Case:
    """Returns the case with the spans that it names written as slices."""
    if not any(edit.positions.needs_spans for edit in case):
        return case
    return tuple(replace(edit, positions=edit.positions.bound(spans)) for edit in case)


def _as_numbers(choices: Sequence[Choice]) -> list[float] | None:
    try:
        numbers = [float(choice) for choice in choices if isinstance(choice, str)]
    except ValueError:
        return None
    return numbers if numbers and all(map(math.isfinite, numbers)) else None
