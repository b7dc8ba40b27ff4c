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
from steerline_server.calls.common import Backend, NextRows
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.direction_lens import DirectionLens, TopTokens
from steerline_server.scheduling.chunks import Usage


async def lens(
    backend: Backend, resolver: VectorResolver, names: Sequence[str], layers: LayerSpec, count: int, usage: Usage
) -> AsyncGenerator[NextRows]:
    """Yields a table for each vector. `layers="all"` means those at which it has a row."""
    check_count(backend, check_lens(count))
    layers_by_vector = {
        name: resolver.layers(name) if layers == "all" else model_layers(layers, backend.model.layers) for name in names
    }
    if not layers_by_vector or not all(layers_by_vector.values()):
        raise SteerlineError("the lens needs one or more vectors, none of which is zero at every layer")
    for done, (name, vector_layers) in enumerate(layers_by_vector.items(), 1):
        directions = [resolver.direction(name, Site(layer)).direction.unit for layer in vector_layers]
        item = Item((), CaseList([()]), (DirectionLens(np.array(directions), count),))
        async with aclosing(backend.scheduler.run([item], usage)) as stream:
            [output] = await anext(stream)
        keys = [pa.repeat(name, len(vector_layers)), np.array(vector_layers, np.int32)]
        table = pa.table([*keys, *lens_columns(backend, output.of(TopTokens))], schema=schemas.VECTOR_LENS)
        yield NextRows(table, done)


def check_count(backend: Backend, count: int) -> None:
    """Refuses a lens that this engine or this model cannot give."""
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
