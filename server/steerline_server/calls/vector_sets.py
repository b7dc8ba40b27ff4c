"""The vector sets and SAEs that a server holds."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence

from steerline_data import sae
from steerline_data.readers.vectors.safetensors_files import parse_safetensors
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors, combined_hash
from steerline_server.calls.errors import VectorSetNotFound
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.vector_resolver import VectorResolver, check_fits
from steerline_server.limits import Busy, OverLimit


class VectorSets:
    """Those given at start-up, for good, and uploaded ones until the least recently used must make room."""

    def __init__(self, model: ModelInfo, preloaded: Sequence[Vectors | Sae], capacity: int) -> None:
        self._model = model
        self.capacity = capacity
        self._uploaded: OrderedDict[str, Vectors | Sae] = OrderedDict()
        self._lock = threading.Lock()
        self._arriving = 0  # bytes, over all uploads that are under way
        self.preloaded = [check_fits(held, model) for held in preloaded]
        self.preloaded_hash = combined_hash(*(held.hash for held in preloaded))
        self.resolver(())  # refuses two of one name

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
            return await asyncio.to_thread(self._put, data)
        finally:
            self._arriving -= len(data)

    def _put(self, data: bytearray) -> str:
        tensors, metadata = parse_safetensors(bytes(data))
        vectors = (
            Sae._from_stored(tensors, metadata) if sae.KEY in metadata else Vectors._from_stored(tensors, metadata)
        )
        key = check_fits(vectors, self._model).hash
        with self._lock:
            self._uploaded[key] = vectors
            self._uploaded.move_to_end(key)
            while sum(held.nbytes for held in self._uploaded.values()) > self.capacity:
                self._uploaded.popitem(last=False)
        return key

    def resolver(self, keys: Sequence[str]) -> VectorResolver:
        sets, known = list(self.preloaded), {held.hash for held in self.preloaded}
        with self._lock:
            for key in dict.fromkeys(key for key in keys if key not in known):
                if key not in self._uploaded:
                    raise VectorSetNotFound(f"VECTOR_SET_NOT_FOUND: vector set {key!r}; upload it with PutVectors")
                self._uploaded.move_to_end(key)
                sets.append(self._uploaded[key])
        return VectorResolver(self._model, sets)
