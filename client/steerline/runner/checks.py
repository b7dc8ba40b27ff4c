"""What is found out about every prompt before the model runs, so that no row waits for its turn to fail."""

import re
import warnings
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import NamedTuple

from steerline.records import Info, Tokens
from steerline.runner.block import PromptBlock
from steerline.runner.encodings import Encodings
from steerline.runner.generations import generation_schema, labelled_generations
from steerline.runner.padding import UnmaskedIds
from steerline.runner.task import Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor
from steerline_data.model_records import model_record, same_family
from steerline_data.patching import Tokenised, align, check_equally_long
from steerline_data.positions import OWN_REPLY, Positions, Spans
from steerline_data.prompt import Prompt
from steerline_data.prompted_size import MOST_PROMPTED_BYTES
from steerline_data.readers.vectors.gguf_files import MODEL_HINT
from steerline_data.sae import Sae, check_feature
from steerline_data.specs import (
    AttentionSpec,
    CaptureSpec,
    CasesSpec,
    CircuitSpec,
    GenerateSpec,
    LogitAttributionSpec,
    LossSpec,
    PatchSpec,
    RunSpec,
    Spec,
    TokenizeSpec,
    cases_in,
    check_acts_before,
    choices_of,
    steers_of,
    values_of,
    window_of,
)
from steerline_data.steer import Steer
from steerline_data.store.manifest import FORMAT
from steerline_data.vectors import Vectors

_MOST_IDS_NAMED = 10


class _TokenisedRow(NamedTuple):
    row: int
    sent: pb.Prompt
    tokens: pb.Tokens


class CountedTask(NamedTuple):
    task: Task[CaptureSpec]  # which runs on the tokens that were counted
    tokens: list[Tokens]  # of each row


def check_server(info: Info) -> None:
    served = info.results_format or 1
    if served != FORMAT:
        raise SteerlineError(
            f"the server gives results of format {served} and this client those of format {FORMAT}, and some requests "
            f"mean different things in the two; upgrade the {'server' if served < FORMAT else 'client'}"
        )


def check_padding(info: Info, batches: Sequence[UnmaskedIds]) -> None:
    for batch in batches:
        batch.check(info.pad_tokens)


def check_sets(info: Info, sets: Sequence[Vectors | Sae]) -> None:
    size = sum(vectors.nbytes for vectors in sets)
    if size > info.limits["vector_bytes"]:
        raise SteerlineError(
            f"the vectors take {size} bytes, and the server holds {info.limits['vector_bytes']}; "
            "serve with --limit vector_bytes=N"
        )
    for vectors in sets:
        if isinstance(vectors, Vectors):
            check_model(info, vectors)
            _check_axes(info, vectors)
            _warn_of_few_rows(info, vectors)


def check_monitored_feature(info: Info, sets: Sequence[Vectors | Sae], monitor: Monitor) -> None:
    """Refuses a feature that its SAE lacks, which a capture would show as never active."""
    counts = info.sae_features | {sae.name: sae.features for sae in sets if isinstance(sae, Sae)}
    if monitor.feature is not None and monitor.encoder in counts:  # the server refuses an unknown SAE
        check_feature(monitor.encoder, monitor.feature, counts[monitor.encoder])


def _check_axes(info: Info, vectors: Vectors) -> None:
    """Refuses an array that was read as [positions, layers, hidden], if only its first axis fits the model's depth."""
    for name in vectors.layers_assumed:
        if not name.endswith(".0") or len(vectors[name]) == info.layers:
            continue
        stem = name.removesuffix(".0")
        one_for_each_layer = all(f"{stem}.{layer}" in vectors for layer in range(info.layers))
        if one_for_each_layer and f"{stem}.{info.layers}" not in vectors:
            raise SteerlineError(
                f"{stem!r} has the shape {[info.layers, *vectors[name].shape]} and was read as [positions, layers, "
                f"hidden], but the model has {info.layers} layers; swap its first two axes or, if the second one is "
                "the layers, name them with `steerline vectors convert FROM TO --layers`"
            )


def _warn_of_few_rows(info: Info, vectors: Vectors) -> None:
    for name, rows in vectors.items():
        if name in vectors.layers_assumed and len(rows) < info.layers:
            warnings.warn(
                f"vector {name!r} has only {len(rows)} rows, which are taken for layers 0-{len(rows) - 1}; if they "
                "were captured at other layers, give it as {layer: row}",
                stacklevel=1,
            )


def check_model(info: Info, vectors: Vectors) -> None:
    """Refuses another model's vectors. So does a server, but not if it already holds them under other metadata."""
    vectors.check_made_for(info.model, info.architecture, info.layers)
    if "architecture" in vectors.metadata:
        return
    name = next(iter(vectors))
    made_on = vectors.metadata.get("model", info.model)
    hint = model_record(vectors.metadata).get(MODEL_HINT)
    if made_on != info.model:
        warnings.warn(
            f"vector {name!r} was made on {made_on}, and its set does not say whether {info.model} is "
            "of the same kind; unless one is a fine-tune of the other, it means nothing here",
            stacklevel=1,
        )
    elif hint is not None and not same_family(hint, info.architecture):
        warnings.warn(
            f"the file of vector {name!r} says that it is for {hint}, and {info.model} is {info.architecture}; "
            "a vector of another model means nothing here",
            stacklevel=1,
        )


async def tokenize(task: Task[TokenizeSpec], encodings: Encodings | None = None) -> list[Tokens]:
    """Returns each row's tokens, and leaves them in any `encodings`.

    A row that is empty, or that no request can hold, has a count of 0.
    """
    task = replace(task, too_long=task.over_a_message())
    by_row = {}
    async for row, sent, tokens in _tokenised(task):
        by_row[row] = _as_record(tokens)
        if encodings and not tokens.too_long:
            encodings.keep(row, sent, tokens)
    for row in task.skipped:
        by_row[row] = Tokens(count=0, choice_tokens=[], token_ids=[], pieces=[], too_long=row in task.too_long)
    return [by_row[row] for row in task.rows]


async def count_tokens(task: Task[CaptureSpec]) -> CountedTask:
    """Tokenises a capture that needs every row, and so refuses a prompt that is too long."""
    encodings = Encodings(task.spec, task.block)
    counting = Task(task.connection, task.info, counting_spec(task.spec), task.block)
    counted = await tokenize(counting, encodings)
    too_long_ids = [task.block.id(row) for row, tokens in zip(task.rows, counted, strict=True) if tokens.too_long]
    if too_long_ids:
        raise SteerlineError(f"{too_long(task.info, too_long_ids)}; shorten them")
    return CountedTask(replace(task, encodings=encodings), counted)


async def check_rows(task: Task[RunSpec], skip_too_long: bool) -> Task[RunSpec]:
    """Returns the task with its prompts' tokens, less the prompts that are too long if those are to be skipped."""
    spec = task.spec
    block = task.block
    longest_prompt = task.info.limits["prompt_tokens"]
    if isinstance(spec, GenerateSpec):
        if spec.sampling.max_tokens >= longest_prompt:
            raise SteerlineError(
                f"max_tokens leaves no room for a prompt in the model's {longest_prompt} tokens; lower it"
            )
        longest_prompt -= spec.sampling.max_tokens
        # This refuses a label that has a column's name.
        labelled_generations(generation_schema(spec).empty_table(), block.labels, block.rows)
    too_long_ids = task.over_a_message()

    async def checked(prompts: PromptBlock, steers: Sequence[Steer]) -> AsyncGenerator[_TokenisedRow]:
        """Yields the rows that can run under these steers, and adds those that are too long to `too_long_ids`."""
        steered = {steer.parsed_positions() for steer in steers}
        counting = Task(task.connection, task.info, counting_spec(spec), prompts, too_long=dict(too_long_ids))
        async for tokenised in _tokenised(counting):
            row, _, tokens = tokenised
            if tokens.too_long or (isinstance(spec, GenerateSpec) and tokens.count > longest_prompt):
                too_long_ids[row] = block.id(row)
                continue
            with error_context(block.name(row)):
                _check_row(spec, steered, prompts.prompts[row], tokens)
            yield tokenised

    cases = cases_in(spec)
    for case in cases.prompted:
        with error_context(f"case {case.name!r}"):
            async for _ in checked(block.with_system(case.system), [*cases.background, *case.steers]):
                pass
    encodings = Encodings(spec, block)
    token_total = 0
    async for row, sent, tokens in checked(block, cases.unprompted_steers if cases.prompted else steers_of(spec)):
        if not cases.prompted:  # or else the server needs the messages
            encodings.keep(row, sent, tokens)
        token_total += tokens.count
    _check_prompted_size(task, too_long_ids)
    if too_long_ids:
        _refuse_or_warn(task, too_long_ids, skip_too_long)
        task = replace(task, too_long=too_long_ids)
    return replace(task, encodings=encodings, token_total=token_total)


def _check_prompted_size(task: Task[RunSpec], too_long_ids: dict[int, str]) -> None:
    """Refuses a row that is too much for a call by itself, under the system prompts of all the cases."""
    for row in task.block.prompts:
        size = task.prompted_bytes(row)
        if size > MOST_PROMPTED_BYTES and row not in too_long_ids:
            raise SteerlineError(
                f"{task.block.name(row)} takes {size} bytes under all the system prompts, and a call holds "
                f"{MOST_PROMPTED_BYTES}; give fewer system prompts at a time"
            )


def _refuse_or_warn(task: Task[RunSpec], too_long_ids: dict[int, str], skip_too_long: bool) -> None:
    rows = sorted(too_long_ids)
    ids = [too_long_ids[row] for row in rows]
    if isinstance(task.spec, GenerateSpec):
        problem = f"with max_tokens {task.spec.sampling.max_tokens}, {too_long(task.info, ids)}"
        remedy = "lower max_tokens"
    elif window_of(task.spec):
        problem = f"prompts over the 4 MB that a request holds: {_named(ids)}"
        remedy = "split them"
    else:
        problem = too_long(task.info, ids)
        remedy = "cut them with --window in a dump or a loss"
    none_is_left = len(ids) == len(task.block.prompts) and not task.block.streamed
    where = task.block.where(rows[0])
    if not skip_too_long:
        raise SteerlineError(f"{where}{problem}; shorten them, {remedy}, or leave them out with --skip-too-long")
    if none_is_left:
        raise SteerlineError(f"{where}{problem}; skipping them would leave none, so shorten them or {remedy}")
    warnings.warn(f"{problem}; skipping them", stacklevel=1)


def too_long(info: Info, ids: Sequence[str]) -> str:
    """Returns the start of a message about the prompts with these ids."""
    return f"prompts over the limit of {info.limits['prompt_tokens']} tokens: {_named(ids)}"


def _named(ids: Sequence[str]) -> str:
    named = "id " + ", ".join(map(repr, ids[:_MOST_IDS_NAMED]))
    if len(ids) > _MOST_IDS_NAMED:
        return f"{named} and {len(ids) - _MOST_IDS_NAMED} more"
    return named


def counting_spec(spec: Spec) -> TokenizeSpec:
    """Returns the spec that asks for the tokens that `spec` runs."""
    return TokenizeSpec(
        choices=choices_of(spec),
        window=window_of(spec),
        template_options=spec.template_options,
        bos=spec.bos,
    )


async def _tokenised(task: Task[TokenizeSpec]) -> AsyncGenerator[_TokenisedRow]:
    for prompts in task.batches(task.rows):
        try:
            reply = await task.connection.unary("Tokenize", task.request_for(prompts), task.info.fingerprint)
        except SteerlineError as error:
            # The server names the prompt by its row, and only we know where that is in the user's files.
            named = re.match(r"prompt (?P<row>\d+)", str(error))
            if named and int(named["row"]) in prompts.rows:
                error.args = (f"{task.block.where(int(named['row']))}{error}",)
            raise
        for row, sent, tokens in zip(prompts.rows, prompts.messages, reply.results, strict=True):
            yield _TokenisedRow(row, sent, tokens)


def _check_row(spec: RunSpec, steered: set[Positions], prompt: Prompt, tokens: pb.Tokens) -> None:
    """Refuses what the run would refuse of this prompt. `steered` has the positions of the spec's steers."""
    if isinstance(spec, CasesSpec) and prompt.steers:
        raise SteerlineError("prompts cannot have steers of their own here; give cases, or a background")
    if isinstance(spec, LossSpec):
        _check_loss(spec, steered, tokens)
        return
    positions = [*steered, *(steer.parsed_positions() for steer in prompt.steers)]
    if isinstance(spec, GenerateSpec):
        _check_can_continue(prompt)
        _check_steers("a steer", positions, tokens, continued=spec.sampling.max_tokens > 1)
        return
    if isinstance(spec, CaptureSpec):
        if spec.window:
            return  # positions are then chosen in each piece
        spec.parsed_positions().bound(_spans(tokens)).check(tokens.count)
    elif isinstance(spec, AttentionSpec):
        for positions_read in spec.positions_and_keys():
            positions_read.bound(_spans(tokens)).check(tokens.count)
    elif not prompt.choices and not spec.choices:
        raise SteerlineError("it has no choices; give some for the call, or for each prompt")
    _check_values(choices_of(spec), values_of(spec), prompt)
    if isinstance(spec, LogitAttributionSpec):
        _check_choices_have_logits(tokens)
    if isinstance(spec, CircuitSpec):
        check_equally_long(tokens.count, tokens.source.count, "a circuit")
    if isinstance(spec, PatchSpec):
        if spec.method == "integrated":
            check_equally_long(tokens.count, tokens.source.count, "the method 'integrated'")
        align(spec.positions, _tokenised_run(tokens), _tokenised_run(tokens.source))
    _check_steers("a steer", positions, tokens, continued=_has_long_choice(tokens))
    if isinstance(spec, PatchSpec):
        _check_steers("a steer on its source", positions, tokens.source, continued=_has_long_choice(tokens.source))


def _check_loss(spec: LossSpec, steered: set[Positions], tokens: pb.Tokens) -> None:
    """Checks the text's first window."""
    length = min(tokens.count, spec.window) if spec.window else tokens.count
    spans = _spans(tokens)
    if predicted := spec.predicted(length, spans):
        for positions in steered:
            check_acts_before(positions.bound(spans), length, predicted[-1])


def _check_choices_have_logits(tokens: pb.Tokens) -> None:
    if len(tokens.choice_tokens) < 2 or _has_long_choice(tokens):
        raise SteerlineError(
            "a difference of logits takes two or more choices of one token each, and its choices have "
            f"{list(tokens.choice_tokens)} tokens; give the token with which each answer begins"
        )


def _check_can_continue(prompt: Prompt) -> None:
    if prompt.ends_with_closed_turn:
        raise SteerlineError(
            "the chat ends with the assistant's finished turn, so there is nothing to continue; "
            "give that text as the prefill, or end with the user's turn"
        )


def _check_values(choices: Sequence[str], values: Sequence[float], prompt: Prompt) -> None:
    """Refuses a prompt with choices of its own that would take the call's `values`, if those are not for them."""
    if not values or not prompt.choices or prompt.values:
        return
    if choices and prompt.choices != choices:
        raise SteerlineError("it has its own choices, which the call's values are not for; give it values too")
    if len(values) != len(prompt.choices):
        raise SteerlineError(f"there are {len(values)} values for its {len(prompt.choices)} choices")


def _check_steers(subject: str, steered: Sequence[Positions], tokens: pb.Tokens, continued: bool) -> None:
    """Refuses a steer that would act on nothing. With `continued`, tokens run through the model after the prompt."""
    spans = _spans(tokens)
    with error_context(subject):
        for positions in steered:
            positions.bound(spans).check(tokens.count, continued)


def _has_long_choice(tokens: pb.Tokens) -> bool:
    return max(tokens.choice_tokens, default=1) > 1


def _tokenised_run(tokens: pb.Tokens) -> Tokenised:
    spans = dict(_spans(tokens))
    if any(span.own_reply for span in tokens.spans):
        spans[OWN_REPLY] = spans["reply"]
    return Tokenised(tokens.count, spans)


def _as_record(tokens: pb.Tokens) -> Tokens:
    return Tokens(
        count=tokens.count,
        choice_tokens=list(tokens.choice_tokens),
        token_ids=list(tokens.token_ids),
        pieces=list(tokens.pieces),
        too_long=tokens.too_long,
        spans=dict(_spans(tokens)),
    )


def _spans(tokens: pb.Tokens) -> Spans:
    return {span.name: range(span.start, span.stop) for span in tokens.spans}
