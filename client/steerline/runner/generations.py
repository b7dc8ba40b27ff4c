"""Many generations, each a call of its own, which the server batches."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import pyarrow as pa

from steerline.records import Info
from steerline_data import schemas
from steerline_data.cases import NamedCase
from steerline_data.errors import SteerlineError
from steerline_data.generating import Token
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
    count = spec.cases.count(info.layers, layers_by_vector.__getitem__)
    limit = info.limits["sweep_grid"]
    if count > limit:
        raise SteerlineError(f"{count} cases are over the limit of {limit}; split them")
    return list(spec.cases.expanded(info.layers, layers_by_vector.__getitem__))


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


def generation_table(spec: GenerateSpec, row: int, id: str, case: NamedCase, mixed: Sequence[Token]) -> pa.Table:
    """Returns a row for each sample of one prompt under one case, from the tokens of all of them."""
    samples: list[list[Token]] = [[] for _ in range(spec.sampling.n)]
    for token in mixed:
        samples[token.sample].append(token)
    records = [
        {
            **case.columns(),
            "row": row,
            "id": id,
            "sample": number,
            "text": "".join(token.text for token in tokens),
            "token_ids": [token.token_id for token in tokens if token.token_id is not None],
            "finish_reason": tokens[-1].finish_reason,
            "readings": [token.readings for token in tokens],
        }
        for number, tokens in enumerate(samples)
    ]
    return pa.Table.from_pylist(records, generation_schema(spec))
