"""Lens: the tokens that directions of the residual stream promote."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steerline_data import schemas
from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, model_layers
from steerline_data.sae import check_feature
from steerline_data.sites import STREAM, Site, space_of
from steerline_data.specs import check_lens
from steerline_server.calls.common import Backend, NextRows
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.direction_lens import DirectionLens, TopTokens
from steerline_server.scheduling.chunks import Usage

_FEATURE = re.compile(r"(?P<sae>.+)/(?P<feature>[0-9]{1,10})", re.DOTALL)  # as `feature_name` writes it


class _Directions(NamedTuple):
    """What one name stands for."""

    layers: Sequence[int]
    units: NDArray[np.float32] | None  # [layers, hidden], or None for a feature that is no direction of the stream


async def lens(
    backend: Backend, resolver: VectorResolver, names: Sequence[str], layers: LayerSpec, count: int, usage: Usage
) -> AsyncGenerator[NextRows]:
    """Yields a table for each name: a vector's, or `SAE/N` for the decoder row of that SAE's feature N.

    `layers="all"` means those at which a vector has a row. A feature is read at its SAE's layer.
    """
    check_count(backend, check_lens(count))
    by_name = {name: _of_feature(resolver, name) or _of_vector(backend, resolver, name, layers) for name in names}
    if not by_name or not all(directions.layers for directions in by_name.values()):
        raise SteerlineError("the lens needs one or more vectors, none of which is zero at every layer")
    for done, (name, directions) in enumerate(by_name.items(), 1):
        if directions.units is None:
            tops = TopTokens(np.empty((1, 0), np.float32), np.empty((1, 0), np.int32))
        else:
            item = Item((), CaseList([()]), (DirectionLens(directions.units, count),))
            async with aclosing(backend.scheduler.run([item], usage)) as stream:
                [output] = await anext(stream)
            tops = output.of(TopTokens)
        keys = [pa.repeat(name, len(directions.layers)), np.array(directions.layers, np.int32)]
        yield NextRows(pa.table([*keys, *lens_columns(backend, tops)], schema=schemas.VECTOR_LENS), done)


def _of_vector(backend: Backend, resolver: VectorResolver, name: str, layers: LayerSpec) -> _Directions:
    vectors = resolver.owner(name)
    if vectors.site and vectors.space != STREAM:
        raise SteerlineError(f"the lens reads the residual stream, and vector {name!r} comes from {vectors.space}")
    chosen = resolver.layers(name) if layers == "all" else model_layers(layers, backend.model.layers)
    return _Directions(chosen, np.array([resolver.direction(name, Site(layer)).direction.unit for layer in chosen]))


def _of_feature(resolver: VectorResolver, name: str) -> _Directions | None:
    """Returns None unless the name is that of a known SAE and a number."""
    match = _FEATURE.fullmatch(name)
    if not match:
        return None
    try:
        sae = resolver.sae(match["sae"])
    except SteerlineError:
        return None
    feature = int(match["feature"])
    check_feature(sae.name, feature, sae.features)
    if space_of(sae.site) != STREAM or not sae.weights["w_dec"][feature].any():
        return _Directions([sae.layer], None)
    unit = resolver.decoder_row(sae.name, feature).direction.unit
    return _Directions([sae.layer], unit[np.newaxis])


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
