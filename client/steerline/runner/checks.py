"""What is found out about every prompt before the model runs, so that no row waits for its turn to fail."""

import re
import warnings
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from steerline.records import Info, Tokens
from steerline.runner.generations import generation_schema
from steerline.runner.padding import UnmaskedIds
from steerline.runner.task import Task
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.labels import with_labels
from steerline_data.model_records import model_record, same_family
from steerline_data.patching import Tokenised, align
from steerline_data.positions import Positions
from steerline_data.prompt import Prompt
from steerline_data.readers.vectors.gguf_files import MODEL_HINT
from steerline_data.sae import Sae
from steerline_data.specs import (
    CaptureSpec,
    CasesSpec,
    GenerateSpec,
    LossSpec,
    PatchSpec,
    RunSpec,
    Spec,
    TokenizeSpec,
    check_acts_before,
    choices_of,
    steers_of,
    window_of,
)
from steerline_data.store.manifest import FORMAT
from steerline_data.vectors import Vectors


def check_server(info: Info) -> None:
    if (served := info.results_format or 1) != FORMAT:
        raise SteerlineError(
            f"the server gives results of format {served} and this client those of format {FORMAT}, and some requests "
            f"mean different things in the two; upgrade the {'server' if served < FORMAT else 'client'}"
        )


def check_padding(info: Info, batches: Sequence[UnmaskedIds]) -> None:
    for batch in batches:
        batch.check(info.pad_tokens)


def check_sets(info: Info, sets: Sequence[Vectors | Sae]) -> None:
    if (size := sum(one.nbytes for one in sets)) > info.limits["vector_bytes"]:
        raise SteerlineError(
            f"the vectors take {size} bytes, and the server holds {info.limits['vector_bytes']}; "
            "serve with --limit vector_bytes=N"
        )
    for vectors in sets:
        if isinstance(vectors, Vectors):
            check_model(info, vectors)
            _check_axes(info, vectors)
            _warn_of_few_rows(info, vectors)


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
    """A server checks this too, but not for a set that it already holds under other metadata."""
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


async def tokenize(task: Task[TokenizeSpec]) -> list[Tokens]:
    """One for each row. A row that is empty, or that no request can hold, has a count of 0."""
    task = replace(task, too_long=task.over_a_message())
    found = {
        row: Tokens(
            one.count, list(one.choice_tokens), list(one.token_ids), list(one.pieces), one.too_long, _spans(one)
        )
        async for row, one in _tokens(task)
    }
    return [found.get(row) or Tokens(0, [], [], [], row in task.too_long) for row in task.rows]


async def check_rows(task: Task[RunSpec], skip_too_long: bool) -> Task[RunSpec]:
    """The task, less the prompts that are too long if those are to be skipped."""
    spec, limit = task.spec, task.info.limits["prompt_tokens"]
    room = limit - spec.sampling.max_tokens if isinstance(spec, GenerateSpec) else limit
    if room < 1:
        raise SteerlineError(f"max_tokens leaves no room for a prompt in the model's {limit} tokens; lower it")
    if isinstance(spec, GenerateSpec):
        with_labels(generation_schema(spec).empty_table(), task.source.labels)
    found, steered = task.over_a_message(), {steer.parsed_positions() for steer in steers_of(spec)}
    async for row, tokens in _tokens(_counting(replace(task, too_long=dict(found)))):
        if tokens.too_long or (isinstance(spec, GenerateSpec) and tokens.count > room):
            found[row] = task.source.id(row)
        else:
            with error_context(task.source.name(row)):
                _check_row(spec, steered, task.source.prompts[row], tokens)
    if not found:
        return task
    problem, remedy = (
        too_long(task.info, [found[row] for row in sorted(found)]),
        "cut them with --window in a dump or a loss",
    )
    if isinstance(spec, GenerateSpec):
        problem, remedy = f"with max_tokens {spec.sampling.max_tokens}, {problem}", "lower max_tokens"
    elif window_of(spec):
        problem, remedy = f"prompts over the 4 MB that a request holds: {_named(list(found.values()))}", "split them"
    if not skip_too_long or (len(found) == len(task.source.prompts) and not task.source.streamed):
        raise SteerlineError(
            f"{task.source.where(min(found))}{problem}; shorten them, {remedy}, or leave them out with --skip-too-long"
        )
    warnings.warn(f"{problem}; skipping them", stacklevel=1)
    return replace(task, too_long=found)


def too_long(info: Info, ids: Sequence[str]) -> str:
    return f"prompts over the limit of {info.limits['prompt_tokens']} tokens: {_named(ids)}"


def _named(ids: Sequence[str]) -> str:
    return "id " + ", ".join(map(repr, ids[:10])) + f" and {len(ids) - 10} more" * (len(ids) > 10)


def counting_spec(spec: Spec) -> TokenizeSpec:
    """Asks for the tokens that `spec` runs."""
    return TokenizeSpec(
        choices=choices_of(spec),
        window=window_of(spec),
        template_options=spec.template_options,
        bos=spec.bos,
    )


def _counting(task: Task[Spec]) -> Task[TokenizeSpec]:
    return Task(task.connection, task.info, counting_spec(task.spec), task.source, too_long=task.too_long)


async def _tokens(task: Task[TokenizeSpec]) -> AsyncGenerator[tuple[int, pb.Tokens]]:
    # With pieces, a reply is several times its request.
    for rows, prompts in task.batches(task.rows, swell=16 if task.spec.pieces else 1):
        request = task.request(prompts=prompts, first_row=rows.start)
        try:
            reply = await task.connection.unary("Tokenize", request, task.info.fingerprint)
        except SteerlineError as error:
            if (row := re.match(r"prompt (\d+)", str(error))) and int(row[1]) in rows:
                error.args = (f"{task.source.where(int(row[1]))}{error}",)
            raise
        for pair in zip(rows, reply.results, strict=True):
            yield pair


def _check_row(spec: RunSpec, steered: set[Positions], prompt: Prompt, tokens: pb.Tokens) -> None:
    length, spans = tokens.count, _spans(tokens)
    if isinstance(spec, CasesSpec) and prompt.steers:
        raise SteerlineError("prompts cannot have steers of their own here; give cases, or a background")
    if isinstance(spec, LossSpec):
        length = min(length, spec.window or length)  # of its first window
        if predicted := spec.predicted(length, spans):
            for positions in steered:
                check_acts_before(positions.bound(spans), length, predicted[-1])
        return
    if isinstance(spec, CaptureSpec):
        if spec.window:
            return  # positions are then chosen in each piece
        spec.parsed_positions().bound(spans).check(length)
    elif isinstance(spec, GenerateSpec):
        if prompt.messages and prompt.messages[-1]["role"] == "assistant" and not prompt.prefill:
            raise SteerlineError(
                "the chat ends with the assistant's finished turn, so there is nothing to continue; "
                "give that text as the prefill, or end with the user's turn"
            )
    elif not (prompt.choices or spec.choices):
        raise SteerlineError("it has no choices; give some for the call, or for each prompt")
    if not isinstance(spec, GenerateSpec) and spec.values and prompt.choices and not prompt.values:
        if spec.choices and prompt.choices != spec.choices:
            raise SteerlineError("it has its own choices, which the call's values are not for; give it values too")
        if len(spec.values) != len(prompt.choices):
            raise SteerlineError(f"there are {len(spec.values)} values for its {len(prompt.choices)} choices")
    runs = [tokens]
    if isinstance(spec, PatchSpec):
        runs.append(tokens.source)
        align(spec.positions, *(Tokenised(run.count, _spans(run)) for run in runs))
    for run, subject in zip(runs, ("a steer", "a steer on its source"), strict=False):
        longest = spec.sampling.max_tokens if isinstance(spec, GenerateSpec) else max(run.choice_tokens, default=1)
        with error_context(subject):
            for positions in (*steered, *(steer.parsed_positions() for steer in prompt.steers)):
                positions.bound(_spans(run)).check(run.count, longest > 1)


def _spans(tokens: pb.Tokens) -> dict[str, range]:
    return {span.name: range(span.start, span.stop) for span in tokens.spans}
