"""The planner gives, on seeded random batches, the very rows that the slow and obvious one does."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from slow_planner import NEVER, Cached, Row, SlowPlan, covers

from steerline_data.sites import Site
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.from_steers import in_order
from steerline_server.engines.generation import Generation, MonitorDirection, Sample
from steerline_server.engines.items import Item
from steerline_server.engines.planner.decoding import only_extends
from steerline_server.engines.planner.forest import RowForest
from steerline_server.engines.planner.indices import NO_ENTRY, NO_ROW, NO_SLOT, int_array
from steerline_server.engines.planner.phases import make_plan
from steerline_server.engines.planner.plan import NOTHING_CACHED, CachedPrefix
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.own_tokens import OwnTokens
from steerline_server.engines.readouts.states import Activations, States
from support.edits import edit

LAYERS = 4
BATCHES = 400
POSITIONS = ["all", "0,all", "prompt", "last", "answer", "1", "2:", "-2"]
COMPONENTS = ["resid_post", "resid_post", "resid_pre", "mlp_out"]


class RandomBatch:
    """Draws from so few tokens and edits that items often have something in common."""

    def __init__(self, rng, share_of_generations=0.3):
        self._rng = rng
        self._edits = [self._edit() for _ in range(4)]
        self._case_lists = [CaseList([self._case() for _ in range(count)]) for count in (1, 1, 2, 4)]
        self._slots = {}  # of a pool that holds every token: by its text, with the effects on each of its tokens
        self.items = []
        self.prefixes = []
        for _ in range(rng.randint(1, 6)):
            if rng.random() < share_of_generations:
                self._add_generation_step()
            else:
                self._add_call()

    def _edit(self):
        rng = self._rng
        return edit(rng.randrange(LAYERS), rng.choice(POSITIONS), rng.choice([1, 2]), rng.choice(COMPONENTS))

    def _case(self):
        return in_order(self._rng.sample(self._edits, self._rng.randint(0, 3)))

    def _tokens(self, shortest, longest):
        length = self._rng.randint(shortest, longest)
        return tuple(self._rng.choices([5, 6], weights=[4, 1], k=length))

    def _add_call(self):
        rng = self._rng
        tokens = self._tokens(3, 6)
        readouts = rng.sample([self._choices, self._own_tokens, self._states], rng.choice([1, 1, 2]))
        item = Item(tokens, rng.choice(self._case_lists), tuple(make(len(tokens)) for make in readouts))
        steered = rng.randint(0, item.read_span.start) if len(item.cases) == 1 else 0
        self.items.append(item)
        self.prefixes.append(self._prefix(item, steered) if rng.random() < 0.6 else NOTHING_CACHED)

    def _add_generation_step(self):
        rng = self._rng
        [case] = rng.choice(self._case_lists[:2])
        monitors = [MonitorDirection(Site(rng.randrange(LAYERS), rng.choice(COMPONENTS)), np.ones(2))]
        generation = Generation(self._tokens(3, 4), case, Sample(monitors=monitors), max_tokens=9)
        stream = SimpleNamespace(generation=generation)
        tokens = generation.prompt + self._tokens(0, 1)
        if rng.random() < 0.7:
            item = Item.decode_step(stream, tokens)
            slots = self._slots_of(item, case, len(tokens) - 1)
            prefix = CachedPrefix(steered=slots, base=slots)
        else:
            item = Item.prefill_step(stream, tokens[: rng.randint(1, len(tokens))])
            prefix = self._prefix(item, steered=rng.randrange(len(item.tokens)))
        self.items.append(item)
        self.prefixes.append(prefix)

    def _choices(self, length):
        return Choices(tuple(self._tokens(1, 3) for _ in range(self._rng.randint(1, 3))))

    def _own_tokens(self, length):
        return OwnTokens(sorted(self._rng.sample(range(1, length), 2)))

    def _states(self, length):
        component = self._rng.choice(COMPONENTS)
        sites = tuple(Site(layer, component) for layer in self._rng.sample(range(LAYERS), 2))
        return States(sites, sorted(self._rng.sample(range(length), 2)), Activations(2))

    def _prefix(self, item, steered):
        steered_slots = self._slots_of(item, item.cases[0], steered)
        if self._rng.random() < 0.3:
            return CachedPrefix(steered_slots, base=steered_slots)
        unsteered = self._rng.randint(steered, item.read_span.stop)
        return CachedPrefix(steered_slots, base=self._slots_of(item, (), unsteered))

    def _slots_of(self, item, case, count):
        slots = []
        path = ()
        for position, token in enumerate(item.tokens[:count]):
            effects = tuple(applied.effect for applied in case if covers(applied, position, item.prompt_length))
            path += ((token, effects),)
            slots.append(self._slots.setdefault(path, len(self._slots)))
        return int_array(slots)


def described_rows(plan, batch):
    """Returns each of the plan's rows as the slow planner would describe it."""
    cached = {}  # by slot
    for prefix in batch.prefixes:
        for slots in (prefix.steered.tolist(), prefix.base.tolist()):
            cached |= {slot: Cached(tuple(slots[: position + 1])) for position, slot in enumerate(slots)}

    def describe(row):
        parent = None
        if plan.parent[row] != NO_ROW:
            parent = describe(plan.parent[row])
        elif plan.prefix[row] != NO_ENTRY:
            parent = Cached(tuple(plan.prefixes[plan.prefix[row]].tolist()))
        source = None
        if plan.source[row] != NO_ROW:
            source = describe(plan.source[row])
        elif plan.source_slot[row] != NO_SLOT:
            source = cached[plan.source_slot[row]]
        effects = tuple(applied.effect for applied in plan.steerings[plan.steering[row]])
        return Row(plan.token[row], plan.position[row], parent, plan.fork_layer[row], source, effects)

    return [describe(row) for row in range(plan.row_count)]


def assert_same_plan(plan, slow, rows):
    assert len(set(rows)) == len(rows), "two rows could have been one"
    last_outputs = {row: layer for row, layer in zip(rows, plan.last_output, strict=True) if layer != NEVER}
    last_kvs = {row: layer for row, layer in zip(rows, plan.last_kv, strict=True) if layer != NEVER}
    assert last_outputs == slow.last_output
    assert last_kvs == slow.last_kv

    for item_reads, expected_reads in zip(plan.reads, slow.reads, strict=True):
        for read, expected in zip(item_reads, expected_reads, strict=True):
            assert [[[rows[row] for row in site] for site in case] for case in read.tolist()] == expected

    for versions, expected_versions in zip(plan.versions, slow.versions, strict=True):
        for version, (fork_layer, expected) in zip(versions, expected_versions, strict=True):
            assert version.fork_layer == fork_layer
            described = [None if row == NO_ROW else rows[row] for row in version.rows]
            assert described == [None if isinstance(row, Cached) else row for row in expected]


def assert_depth_first(plan):
    for row in range(plan.row_count):
        path = [row]
        while plan.parent[path[0]] != NO_ROW:
            path.insert(0, plan.parent[path[0]])
        assert [other for other in range(plan.row_count) if other <= row < plan.subtree_end[other]] == path
        assert plan.prefix[row] == plan.prefix[path[0]]
    for prefix in range(len(plan.prefixes)):
        assert (np.diff(np.flatnonzero(plan.prefix == prefix)) == 1).all()


def kinds_of(row):
    """Names what is special about a row, so that the test can show that it has met each kind."""
    if isinstance(row.source, Cached):
        yield "is loaded" if row.parent is None and row.position > 0 else "forks from the pool"
    if isinstance(row.source, Row) and row.source.source is not None:
        yield "has forked twice"
    if isinstance(row.parent, Cached) and isinstance(row.source, Row) and row.source.parent != row.parent:
        yield "follows another prefix than its source"
    if row.source is None and row.effects:
        yield "is steered without a fork"


def test_the_planner_equals_the_slow_one():
    kinds = Counter()
    for seed in range(BATCHES):
        batch = RandomBatch(random.Random(seed))
        plan = make_plan(batch.items, batch.prefixes, LAYERS)
        rows = described_rows(plan, batch)
        assert_same_plan(plan, SlowPlan(batch.items, batch.prefixes, LAYERS), rows)
        assert_depth_first(plan)
        kinds.update(kind for row in rows for kind in kinds_of(row))
    assert len(kinds) == 5
    assert min(kinds.values()) >= 10, kinds


def test_a_step_that_only_extends_its_generations_equals_the_slow_planners():
    sizes = Counter()
    for seed in range(BATCHES):
        batch = RandomBatch(random.Random(seed), share_of_generations=1)
        plan = make_plan(batch.items, batch.prefixes, LAYERS)
        assert_same_plan(plan, SlowPlan(batch.items, batch.prefixes, LAYERS), described_rows(plan, batch))
        assert_depth_first(plan)
        if only_extends(batch.items, batch.prefixes):
            sizes[len(batch.items)] += 1
    assert min(sizes[1], sizes[2], sizes[3]) >= 5, sizes


@pytest.mark.parametrize("seed", range(20))
def test_the_arithmetic_on_trees_equals_a_walk(seed):
    rng = np.random.default_rng(seed)
    count = 60
    parent = np.array([rng.choice([row - 1, rng.integers(NO_ROW, row)], p=[0.7, 0.3]) for row in range(count)])
    values = rng.integers(99, size=count)

    def subtree(row):
        rows = [row]
        for child in np.flatnonzero(parent == row):
            rows += subtree(child)
        return rows

    forest = RowForest(parent)
    roots = np.flatnonzero(parent == NO_ROW)
    assert forest.depth_first_order().tolist() == [row for root in roots for row in subtree(root)]
    assert forest.subtree_sizes.tolist() == [len(subtree(row)) for row in range(count)]
    assert forest.largest_in_subtree(values).tolist() == [values[subtree(row)].max() for row in range(count)]
    for root in roots:
        assert (forest.roots()[subtree(root)] == root).all()
