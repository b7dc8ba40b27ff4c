"""The planner, as a sequence of pure functions. docs/architecture.md follows one small batch through them."""

from collections.abc import Sequence

from steerline_server.engines.items import Item
from steerline_server.engines.planner.decoding import only_extends, plan_extension
from steerline_server.engines.planner.forest import RowForest
from steerline_server.engines.planner.forks import fork_rows
from steerline_server.engines.planner.liveness import find_liveness
from steerline_server.engines.planner.numbering import number_rows
from steerline_server.engines.planner.plan import CachedPrefix, Plan
from steerline_server.engines.planner.stages import cut_into_stages
from steerline_server.engines.planner.unsteered import make_unsteered_rows
from steerline_server.engines.planner.uses import find_uses


def make_plan(items: Sequence[Item], prefixes: Sequence[CachedPrefix], layers: int) -> Plan:
    """Plans a batch for a model of so many layers. No item is empty, and `prefixes` has an entry for each."""
    if only_extends(items, prefixes):
        return plan_extension(items, prefixes, layers)
    staged = cut_into_stages(items, prefixes)
    unsteered = make_unsteered_rows(staged.items)
    forked = fork_rows(staged.items, unsteered)
    uses = find_uses(staged.items, forked, layers)
    forest = RowForest(uses.draft.parent)  # no phase of its own, but an index of ancestors for the last two
    liveness = find_liveness(uses, forest)
    return number_rows(uses, liveness, forest, unsteered.cached_slots, staged.steerings)
