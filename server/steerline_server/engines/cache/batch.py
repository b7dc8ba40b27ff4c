"""One batch's dealings with the KV pool: what it finds there, and what it leaves for later batches."""

from collections.abc import Sequence

from steerline_server.engines.cache.holdings import Holdings
from steerline_server.engines.cache.kv_cache import KVCache
from steerline_server.engines.cache.lookup import Found, Lookup
from steerline_server.engines.cache.pool_stream import PassedToken, PoolStream
from steerline_server.engines.cache.storing import PlannedItem, Storing
from steerline_server.engines.cache.transfers import Packing, Transfers
from steerline_server.engines.items import Item
from steerline_server.engines.planner.plan import CachedPrefix, Plan


class CachedBatch:
    """Its methods are called in this order:

        look_up     before the batch is planned
        reserve     with the plan. The model then runs, and carries out `transfers`.
        publish     once the model's work is queued
        commit      only if all of the results are finite
        close       in any event, and from any point

    Other batches may run before `publish`. Between `publish` and `commit` none may run, but a later batch may be
    planned, and count on what this one has published. If this one does not commit, close the later one before it.
    """

    def __init__(self, cache: KVCache, items: Sequence[Item], layers: int, state_slots: int) -> None:
        """The model has `layers` layers, and a token's hidden states take `state_slots` slots."""
        self.transfers = Transfers()
        self._cache = cache
        self._items = items
        self._layers = layers
        self._state_slots = state_slots
        self._holdings = Holdings(cache)
        self._found: list[Found] = []  # for each item
        self._passed: dict[PoolStream, list[PassedToken]] = {}  # by the sliding window, in each generation

    def look_up(self) -> list[CachedPrefix]:
        """Returns what the pool holds of each item."""
        lookup = Lookup(self._cache, self._holdings, self.transfers, self._layers)
        self._found = [lookup.find(item) for item in self._items]
        return [found.prefix for found in self._found]

    def reserve(self, plan: Plan) -> None:
        """Takes slots for what is worth keeping, and fills in `transfers`."""
        storing = Storing(self._holdings, self.transfers, plan, self._layers, self._state_slots)
        planned_items = list(map(PlannedItem, self._items, self._found, plan.versions))
        # Generations go first, and never give way. The slots that they take here use up some of the batch's allowance.
        for planned in planned_items:
            if isinstance(planned.item.stream, PoolStream):
                storing.store_generation(planned, planned.item.stream)
                self._plan_packing(planned.item.stream)
        if not self._cache.keeps_prefixes:
            return
        for planned in planned_items:
            storing.store_unsteered(planned)  # for a prefill too, so that other steers of its prompt can fork from it
            has_steered_version = len(planned.versions) > 1  # the planner lists those only for an item with one case
            if has_steered_version and not isinstance(planned.item.stream, PoolStream):
                storing.store_steered(planned)

    def publish(self) -> None:
        """Lets the batches that are planned from now on find what this one stores."""
        self._holdings.publish()

    def commit(self) -> None:
        """Keeps what has been stored, and hands each generation its new tokens."""
        self._holdings.commit()
        for item in self._items:
            if isinstance(item.stream, PoolStream):
                item.stream.release_passed(self._passed[item.stream])
                item.stream.extend(item.tokens, stop=len(item.tokens))  # pins the nodes that it does not hold yet

    def close(self) -> None:
        self._holdings.close()

    def _plan_packing(self, stream: PoolStream) -> None:
        """Of a token that a sliding window has passed, only a few layers are still needed, so several share one slot.

        The first of them stays in its slot. Each other must move to an *address*, which is a part of that slot.
        """
        self._passed[stream] = stream.passed_tokens()
        for token in self._passed[stream]:
            if token.must_move:
                self.transfers.packings.append(Packing(token.slot, token.address))
