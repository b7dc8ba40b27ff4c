"""Lens: the tokens that directions of the residual stream promote."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
import pyarrow as pa

from steerline_data import schemas
from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, model_layers
from steerline_data.sites import Site
from steerline_data.specs import check_lens
from steerline_server.calls.common import Backend, Progress
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.direction_lens import DirectionLens, TopTokens
from steerline_server.scheduling.chunks import Usage


async def lens(
    backend: Backend, resolver: VectorResolver, names: Sequence[str], layers: LayerSpec, count: int, usage: Usage
) -> AsyncGenerator[Progress]:
    """`layers="all"` means those at which each vector has a row."""
    check_count(backend, check_lens(count))
    chosen = {
        name: resolver.layers(name) if layers == "all" else model_layers(layers, backend.model.layers) for name in names
    }
    if not chosen or not all(chosen.values()):
        raise SteerlineError("the lens needs one or more vectors, none of which is zero at every layer")
    for done, (name, its) in enumerate(chosen.items(), 1):
        directions = np.array([resolver.direction(name, Site(layer))[0].unit for layer in its])
        item = Item((), CaseList([()]), (DirectionLens(directions, count),))
        async with aclosing(backend.scheduler.run([item], usage)) as stream:
            [output] = await anext(stream)
        columns = [pa.repeat(name, len(its)), np.array(its, np.int32), *lens_columns(backend, output.of(TopTokens))]
        yield Progress(pa.table(columns, schema=schemas.VECTOR_LENS), done)


def check_count(backend: Backend, count: int) -> None:
    backend.model.require("lens")
    if count > backend.model.vocabulary:
        raise SteerlineError(f"lens {count} is more than the model's {backend.model.vocabulary} tokens")


def lens_columns(backend: Backend, tops: TopTokens) -> list[pa.Array]:
    """Returns the ids, the texts and the scores of the top tokens, each as a column of lists."""
    rows, count = tops.ids.shape
    ids = tops.ids.ravel()
    texts = pa.array(map(backend.tokenizer.text, ids.tolist()), pa.string())
    offsets = np.arange(rows + 1, dtype=np.int32) * count
    return [pa.ListArray.from_arrays(offsets, values) for values in (ids, texts, tops.scores.ravel())]
