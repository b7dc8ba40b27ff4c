"""Many generations, each a call of its own, which the server batches."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import pyarrow as pa

from steerline.records import Info
from steerline.v1 import steerline_pb2 as pb
from steerline_data import schemas
from steerline_data.cases import NamedCase
from steerline_data.errors import SteerlineError
from steerline_data.generating import Token
from steerline_data.labels import with_labels
from steerline_data.positions import reply_start
from steerline_data.sae import Sae
from steerline_data.specs import GenerateSpec
from steerline_data.vectors import Vectors, vector_layers

AT_ONCE = 64  # generations that are under way on each replica
_STARTED_AHEAD = 4 * AT_ONCE
T = TypeVar("T")


class CaseSamples(NamedTuple):
    """The samples of one prompt under one case."""

    row: int
    case: NamedCase
    table: pa.Table


class Asked(NamedTuple):
    """A prompt as it ran under one case."""

    row: int
    id: str
    question: str | None
    encoding: pb.Encoding

    def columns(self) -> dict[str, object]:
        return {
            "row": self.row,
            "id": self.id,
            "question": self.question,
            "prompt_ids": list(self.encoding.context),
            "prefill_tokens": self._prefill_tokens(),
        }

    def _prefill_tokens(self) -> int | None:
        """Counts the prompt's tokens from where its reply starts, or returns None if that could not be found.

        A span `reply` that ends earlier counts to the prompt's end too. A steer at the position `reply` acted on all of
        those tokens, and by this count it does so again when the generated text is read as a prompt.
        """
        spans = {span.name: range(span.start, span.stop) for span in self.encoding.spans}
        if "reply" not in spans:
            return 0
        if not spans["reply"]:
            return None
        return len(self.encoding.context) - reply_start(spans)


def cases_of(spec: GenerateSpec, info: Info, sets: Sequence[Vectors | Sae]) -> list[NamedCase]:
    """Returns the cases under which each prompt is continued. The spec's own steers are the only one."""
    if spec.steers:
        return [NamedCase("steered", spec.steers)]
    if spec.cases is None:
        return [NamedCase(None, ())]
    layers_by_vector = info.vectors | vector_layers(sets)
    for name in spec.cases.vectors:
        if name not in layers_by_vector:
            raise SteerlineError(f"vector {name!r} is unknown; known vectors: {', '.join(layers_by_vector) or 'none'}")
    layers_of = spec.cases.meaning_of_all(info.by_layer, info.layers, layers_by_vector.__getitem__)
    count = spec.cases.count(info.layers, layers_of)
    limit = info.limits["sweep_grid"]
    if count > limit:
        raise SteerlineError(f"{count} cases are over the limit of {limit}; split them")
    return list(spec.cases.expanded(info.layers, layers_of))


async def in_order(works: Iterable[Coroutine[object, None, T]]) -> AsyncGenerator[T]:
    """Yields each result in turn. Several start ahead, so that a long one does not leave the server idle."""
    waiting = iter(works)
    started = deque(map(asyncio.create_task, islice(waiting, _STARTED_AHEAD)))
    try:
        while started:
            yield await started[0]
            started.popleft()
            if work := next(waiting, None):
                started.append(asyncio.create_task(work))
    finally:
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)


def generation_schema(spec: GenerateSpec) -> pa.Schema:
    return schemas.generations(bool(spec.monitors), spec.cases is not None, sampled=spec.sampling.n > 1)


def labelled_generations(table: pa.Table, labels: pa.Table | None, rows: range) -> pa.Table:
    """Adds the labels of `rows`. One that is named as a column of `schemas.GENERATED_FROM` takes its place."""
    label_names = set() if labels is None else {name.lower() for name in labels.column_names}
    for name, other in (("prompt_ids", "prefill_tokens"), ("prefill_tokens", "prompt_ids")):
        if name in label_names:  # the other is emptied, so that no reader takes the label for the prompt
            field = table.schema.field(other)
            table = table.set_column(table.column_names.index(other), field, pa.nulls(len(table), field.type))
    replaced = [name for name in schemas.GENERATED_FROM.names if name in label_names]
    return with_labels(table.drop_columns(replaced), labels, rows)


def generation_table(spec: GenerateSpec, asked: Asked, case: NamedCase, mixed: Sequence[Token]) -> pa.Table:
    """Returns a row for each sample of one prompt under one case, from the tokens of all of them."""
    samples: list[list[Token]] = [[] for _ in range(spec.sampling.n)]
    for token in mixed:
        samples[token.sample].append(token)
    records = [
        {
            **case.columns(),
            **asked.columns(),
            "sample": number,
            "text": "".join(token.text for token in tokens),
            "token_ids": [token.token_id for token in tokens if token.token_id is not None],
            "finish_reason": tokens[-1].finish_reason,
            "readings": [token.readings for token in tokens],
        }
        for number, tokens in enumerate(samples)
    ]
    return pa.Table.from_pylist(records, generation_schema(spec))
