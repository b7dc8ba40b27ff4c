"""Many generations, each a call of its own, which the server batches."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

import pyarrow as pa

from steerline.records import Info
from steerline_data import schemas
from steerline_data.cases import NamedCase
from steerline_data.errors import SteerlineError
from steerline_data.generating import Token
from steerline_data.sae import Sae
from steerline_data.specs import GenerateSpec
from steerline_data.vectors import Vectors

AT_ONCE = 64
T = TypeVar("T")


def cases_of(spec: GenerateSpec, info: Info, sets: Sequence[Vectors | Sae]) -> list[NamedCase]:
    if spec.cases is None or spec.steers:
        return [NamedCase("steered" if spec.steers else None, spec.steers)]
    known = info.vectors | {name: one.layers(name) for one in sets if isinstance(one, Vectors) for name in one}
    if unknown := [name for name in spec.cases.vectors if name not in known]:
        raise SteerlineError(f"vector {unknown[0]!r} is unknown; known vectors: {', '.join(known) or 'none'}")
    if (count := spec.cases.count(info.layers, known.__getitem__)) > (limit := info.limits["sweep_grid"]):
        raise SteerlineError(f"{count} cases are over the limit of {limit}; split them")
    return list(spec.cases.expanded(info.layers, known.__getitem__))


async def in_order(works: Iterable[Coroutine[Any, Any, T]]) -> AsyncGenerator[T]:
    """Starts several ahead of the one that it waits for, so that a long one leaves no slot idle."""
    waiting = iter(works)
    ahead = deque(map(asyncio.create_task, islice(waiting, 4 * AT_ONCE)))
    try:
        while ahead:
            yield await ahead[0]
            ahead.popleft()
            ahead.extend(map(asyncio.create_task, islice(waiting, 1)))
    finally:
        for task in ahead:
            task.cancel()
        await asyncio.gather(*ahead, return_exceptions=True)


def generation_schema(spec: GenerateSpec) -> pa.Schema:
    return schemas.generations(bool(spec.monitors), spec.cases is not None, sampled=spec.sampling.n > 1)


def generation_table(spec: GenerateSpec, row: int, id: str, case: NamedCase, mixed: Sequence[Token]) -> pa.Table:
    """A row for each sample of one prompt under one case, from the tokens of all of them."""
    samples: list[list[Token]] = [[] for _ in range(spec.sampling.n)]
    for token in mixed:
        samples[token.sample].append(token)
    records = [
        case.columns()
        | {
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
