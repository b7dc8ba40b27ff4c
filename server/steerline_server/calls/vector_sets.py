"""The vector sets and SAEs that a server holds."""

import asyncio
import io
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from weakref import WeakValueDictionary

from steerline_data import sae
from steerline_data.readers.vectors.safetensors_files import parse_safetensors
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors, combined_hash
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.vector_resolver import VectorResolver, check_fits
from steerline_server.errors import VectorSetNotFound
from steerline_server.limits import Busy, OverLimit

_ARRIVING_CAPACITIES = 2  # how many times the capacity may be on its way in


class VectorSets:
    """Holds the sets given at start-up for good, and uploaded ones until the least recently used must make room."""

    def __init__(
        self,
        model: ModelInfo,
        preloaded: Sequence[Vectors | Sae],
        capacity: int,
        fit_sae: Callable[[Sae], Awaitable[Sae]],
    ) -> None:
        self._model = model
        self._fit_sae = fit_sae
        self.capacity = capacity
        self._uploaded: OrderedDict[str, Vectors | Sae] = OrderedDict()
        # By the hashes that calls list. Calls that are under way together share one, and so can share their cases.
        self._resolvers: WeakValueDictionary[tuple[str, ...], VectorResolver] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._arriving = 0  # bytes, over all uploads that are under way
        self.preloaded = [check_fits(held, model) for held in preloaded]
        self.preloaded_hash = combined_hash(*(held.hash for held in preloaded))
        self.resolver(())  # refuses two of one name

    async def fit_preloaded(self) -> None:
        """Fits the SAEs given at start-up to the model. This must end before any call is taken."""
        self.preloaded = [await self._fitted(held) for held in self.preloaded]
        self._resolvers.clear()

    async def upload(self, chunks: AsyncIterator[bytes]) -> str:
        """Reads and keeps a set, and returns the hash by which calls name it."""
        data = io.BytesIO()  # whose value can be had without a copy
        try:
            async for chunk in chunks:
                data.write(chunk)
                self._arriving += len(chunk)
                if data.tell() > self.capacity:
                    raise OverLimit(f"the vector set is over this server's limit of {self.capacity} bytes; split it")
                if self._arriving > _ARRIVING_CAPACITIES * self.capacity:
                    raise Busy("too many vector sets are being uploaded at once")
            key, held = await asyncio.to_thread(self._read, data.getvalue())
            self._put(key, await self._fitted(held))
            return key
        finally:
            self._arriving -= data.tell()

    def _read(self, data: bytes) -> tuple[str, Vectors | Sae]:
        """Returns the set's hash, which takes seconds for a large one, and the set."""
        tensors, metadata = parse_safetensors(data)
        held = Sae._from_stored(tensors, metadata) if sae.KEY in metadata else Vectors._from_stored(tensors, metadata)
        return check_fits(held, self._model).hash, held

    async def _fitted(self, held: Vectors | Sae) -> Vectors | Sae:
        return await self._fit_sae(held) if isinstance(held, Sae) else held

    def _put(self, key: str, vectors: Vectors | Sae) -> None:
        with self._lock:
            self._resolvers.clear()  # a set may come again with other metadata
            self._uploaded[key] = vectors
            self._uploaded.move_to_end(key)
            while sum(held.nbytes for held in self._uploaded.values()) > self.capacity:
                self._uploaded.popitem(last=False)

    def resolver(self, keys: Sequence[str]) -> VectorResolver:
        """Returns what finds vectors by name, among the sets given at start-up and those with these hashes."""
        sets = list(self.preloaded)
        preloaded_keys = {held.hash for held in self.preloaded}
        with self._lock:
            for key in dict.fromkeys(keys):
                if key in preloaded_keys:
                    continue
                if key not in self._uploaded:
                    raise VectorSetNotFound(f"VECTOR_SET_NOT_FOUND: vector set {key!r}; upload it with PutVectors")
                self._uploaded.move_to_end(key)
                sets.append(self._uploaded[key])
            resolver = self._resolvers.get(tuple(keys)) or VectorResolver(self._model, sets)
            self._resolvers[tuple(keys)] = resolver
        return resolver
