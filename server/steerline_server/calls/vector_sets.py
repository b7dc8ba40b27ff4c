"""The vector sets that a server holds, and the names that one request can use."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers
from steerline_data.vectors import Vectors
from steerline_server.calls.errors import VectorSetNotFound
from steerline_server.engines.base import ModelInfo
from steerline_server.limits import Busy, OverLimit


class Scope:
    """Finds a vector's rows by name."""

    def __init__(self, sets: Sequence[Vectors]) -> None:
        self._owner: dict[str, Vectors] = {}
        self._units: dict[tuple[str, int], tuple[NDArray[np.float32], float]] = {}
        for vectors in sets:
            if clash := sorted(self._owner.keys() & vectors.keys()):
                raise SteerlineError(f"two vector sets have a vector named {clash[0]!r}; rename one, or leave it out")
            self._owner |= dict.fromkeys(vectors, vectors)

    def owner(self, name: str) -> Vectors:
        if name not in self._owner:
            known = ", ".join(map(repr, list(self._owner)[:20])) or "none (pass a vector set)"
            raise SteerlineError(f"vector {name!r} is unknown; known vectors: {known}")
        return self._owner[name]

    def unit(self, name: str, layer: int) -> tuple[NDArray[np.float32], float]:
        """The row's direction and its norm."""
        if (name, layer) not in self._units:
            rows = self.owner(name)[name]
            if layer >= len(rows) or not rows[layer].any():
                raise SteerlineError(
                    f"vector {name!r} has no row at layer {layer}; its layers are "
                    f"{format_layers(self.owner(name).layers(name))}, and a steer's from_layer can borrow one"
                )
            norm = float(np.linalg.norm(rows[layer].astype(np.float64)))
            self._units[name, layer] = (rows[layer] / np.float64(norm)).astype(np.float32), norm
        return self._units[name, layer]


class VectorSets:
    """The set given at start-up, for good, and uploaded ones until the least recently used must make room."""

    def __init__(self, model: ModelInfo, preloaded: Vectors | None, capacity: int) -> None:
        self._model = model
        self.capacity = capacity
        self._uploaded: OrderedDict[str, Vectors] = OrderedDict()
        self._lock = threading.Lock()
        self._arriving = 0  # bytes, over all uploads that are under way
        self.preloaded = preloaded and self.fitting(preloaded)

    async def upload(self, chunks: AsyncIterator[bytes]) -> str:
        data = bytearray()
        try:
            async for chunk in chunks:
                data += chunk
                self._arriving += len(chunk)
                if len(data) > self.capacity:
                    raise OverLimit(f"the vector set is over this server's limit of {self.capacity} bytes; split it")
                if self._arriving > 2 * self.capacity:
                    raise Busy("too many vector sets are being uploaded at once")
            return await asyncio.to_thread(lambda: self._put(Vectors._from_bytes(bytes(data))))
        finally:
            self._arriving -= len(data)

    def _put(self, vectors: Vectors) -> str:
        key = self.fitting(vectors).hash
        with self._lock:
            self._uploaded[key] = vectors
            self._uploaded.move_to_end(key)
            while sum(rows.nbytes for held in self._uploaded.values() for rows in held.values()) > self.capacity:
                self._uploaded.popitem(last=False)
        return key

    def scope(self, keys: Sequence[str]) -> Scope:
        sets = [self.preloaded] if self.preloaded else []
        with self._lock:
            for key in dict.fromkeys(keys):
                if key not in self._uploaded:
                    raise VectorSetNotFound(f"VECTOR_SET_NOT_FOUND: vector set {key!r}; upload it with PutVectors")
                self._uploaded.move_to_end(key)
                sets.append(self._uploaded[key])
        return Scope(sets)

    def fitting(self, vectors: Vectors) -> Vectors:
        model = self._model
        for name, rows in vectors.items():
            if rows.shape[1] != model.hidden or len(rows) > model.layers:
                raise SteerlineError(
                    f"vector {name!r} has {len(rows)} layers of width {rows.shape[1]}, but {model.model} has "
                    f"{model.layers} layers of width {model.hidden}; was it made for another model?"
                )
        return vectors
