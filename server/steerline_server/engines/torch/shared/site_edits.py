"""Sorting a plan's edits into the groups that can be applied together at each site."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from steerline_data.sites import Site
from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.planner.indices import NO_ENTRY
from steerline_server.engines.planner.plan import Plan, Steering
from steerline_server.engines.torch.batched_edits import EditTargets, batching_key
from steerline_server.engines.torch.shared.layer_rows import RowSet, RowsInTurn


class SiteEdits:
    """Edits at one site that can be applied together, of which each steering has at most one."""

    def __init__(self, steering_count: int) -> None:
        self.edits: list[Edit] = []  # each distinct effect once
        self._entry_of_effect: dict[Hashable, int] = {}
        self._entry_of_steering = np.full(steering_count, NO_ENTRY)  # in `edits`

    def add(self, steering: int, edit: Edit) -> None:
        if edit.effect not in self._entry_of_effect:
            self._entry_of_effect[edit.effect] = len(self.edits)
            self.edits.append(edit)
        self._entry_of_steering[steering] = self._entry_of_effect[edit.effect]

    def targets(self, plan: Plan, present: RowSet | RowsInTurn) -> EditTargets:
        """Returns those of the rows at the site whose steering has one of these edits."""
        steering_of_row = plan.steering[present.rows]  # an unsteered row has a steering too, the empty one
        entries = self._entry_of_steering[steering_of_row]
        places = np.flatnonzero(entries != NO_ENTRY)
        return EditTargets(places, plan.position[present.rows[places]], entries[places])


class _GroupKey(NamedTuple):
    edits_before: int  # that the steering has at the same site, and that must be applied first
    batching_key: Hashable


def edits_by_site(steerings: Sequence[Steering]) -> dict[Site, list[SiteEdits]]:
    """Returns each whole site's groups, in an order that applies every steering's edits in its own order."""
    groups: dict[Site, dict[_GroupKey, SiteEdits]] = defaultdict(dict)
    for number, steering in enumerate(steerings):
        edits_so_far: dict[Site, int] = defaultdict(int)
        for edit in steering:
            site = edit.site.whole
            key = _GroupKey(edits_so_far[site], batching_key(edit))
            edits_so_far[site] += 1
            if key not in groups[site]:
                groups[site][key] = SiteEdits(len(steerings))
            groups[site][key].add(number, edit)
    return {
        site: [at_site[key] for key in sorted(at_site, key=lambda key: key.edits_before)]
        for site, at_site in groups.items()
    }
