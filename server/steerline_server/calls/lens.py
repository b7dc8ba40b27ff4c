"""Lens: the tokens that directions of the residual stream promote."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, model_layers
from steerline_data.sites import Site
from steerline_data.specs import check_lens
from steerline_server.calls.common import Backend, Progress
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.items import Item, Promoted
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
        item = Item((), CaseList([()]), promoted=Promoted(directions, count))
        async with aclosing(backend.scheduler.run([item], usage)) as stream:
            tops = np.concatenate([o.states[:, 0] async for some in stream for o in some if o.states is not None])
        columns = [pa.repeat(name, len(its)), np.array(its, np.int32), *lens_columns(backend, tops)]
        yield Progress(pa.table(columns, schema=schemas.VECTOR_LENS), done)


def check_count(backend: Backend, count: int) -> None:
    backend.model.require("lens")
    if count > backend.model.vocabulary:
        raise SteerlineError(f"lens {count} is more than the model's {backend.model.vocabulary} tokens")


def lens_columns(backend: Backend, tops: NDArray[np.float32]) -> list[pa.Array]:
    """The ids, texts and scores of the top tokens, from the engine's [rows, their scores and then their ids]."""
    scores, ids_as_floats = (part.ravel() for part in np.split(tops, 2, axis=1))
    ids = ids_as_floats.astype(np.int32)
    texts = pa.array(map(backend.tokenizer.text, ids.tolist()), pa.string())
    offsets = np.arange(len(tops) + 1, dtype=np.int32) * (tops.shape[1] // 2)
    return [pa.ListArray.from_arrays(offsets, values) for values in (ids, texts, scores)]
