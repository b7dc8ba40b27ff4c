"""From a case to the edits and patches that a request carries."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from steerline_data.errors import SteerlineError
from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.arithmetic import effect_tables, only_adds
from steerline_server.engines.edits.edit import Case, Edit
from steerline_server.engines.edits.operators import Patch
from steerline_server.engines.vllm.options import PluginOptions
from steerline_server.engines.vllm.payloads import Instructions, PackedEdit, PackedPatch


class CasePacker:
    def __init__(self, model: ModelInfo, options: PluginOptions) -> None:
        self._model = model
        self._options = options

    def instructions(self, case: Case, prompt_length: int) -> Instructions:
        """Returns instructions that read nothing, or refuses a case for which the workers' tables have no room."""
        edits = []
        patches = []
        for edit in case:
            if isinstance(edit.operator, Patch):
                patches.append(self._packed_patch(edit, edit.operator, prompt_length))
            else:
                edits.append(edit)
        packed_edits = self._packed_edits(edits)
        self._check_room(packed_edits)
        return Instructions(prompt_length, packed_edits, patches)

    def _packed_edits(self, edits: Sequence[Edit]) -> list[PackedEdit]:
        turns = _turns(edits)
        places_by_width = defaultdict(list)
        for place, edit in enumerate(edits):
            places_by_width[self._model.width(edit.site)].append(place)

        packed = {}  # by place
        for width, places in places_by_width.items():
            tables = effect_tables([edits[place] for place in places], width, torch.device("cpu"))
            rows = zip(places, tables.directions.numpy(), tables.terms.numpy(), strict=True)
            for place, directions_row, terms_row in rows:
                edit = edits[place]
                directions = directions_row.tobytes()
                terms = terms_row.tobytes()
                packed[place] = PackedEdit(
                    site=edit.site,
                    turn=turns[place],
                    positions=edit.positions.text,
                    skip_sink=edit.positions.skip_sink,
                    only_adds=only_adds(edit),
                    key=hashlib.sha256(directions + terms).digest(),
                    directions=directions,
                    terms=terms,
                )
        return [packed[place] for place in range(len(edits))]

    def _packed_patch(self, edit: Edit, patch: Patch, prompt_length: int) -> PackedPatch:
        positions = sorted({position for run in edit.positions.ranges(prompt_length) for position in run})
        states = patch.states[patch.state_of_position[positions]]  # [positions, the whole site's width]
        if edit.site.heads:
            [head] = edit.site.heads
            states = states.reshape(len(positions), self._model.heads, -1)[:, head]
        return PackedPatch(edit.site, positions, states.tobytes())

    def _check_room(self, edits: Sequence[PackedEdit]) -> None:
        max_steers = self._options.max_steers
        for edit in edits:
            if edit.turn >= max_steers:
                raise SteerlineError(
                    f"{edit.site.component} at layer {edit.site.layer} has more than {max_steers} steers, with those "
                    "of a head and of the whole site counted together; serve with --limit steers_per_layer=N (in a "
                    "vLLM plugin, max_steers)"
                )
        effects = len({edit.key for edit in edits})
        if effects > self._options.max_effects:
            raise SteerlineError(
                f"the steers have {effects} distinct effects, one for each site and head, and the limit is "
                f"{self._options.max_effects}; raise the plugin's max_effects"
            )


def _turns(edits: Sequence[Edit]) -> list[int]:
    """Returns each edit's earliest turn that keeps the order of those that share a part of the state.

    edits at `heads`   head 0   head 1   head 0   whole   head 1
    turn               0        0        1        2       2
    """
    turns_used: Counter[Site] = Counter()  # at a whole site by any edit, and at a head by its own
    turn_of_whole: Counter[Site] = Counter()  # of the latest edit of each whole site
    turns = []
    for edit in edits:
        whole = edit.site.whole
        if edit.site.heads:
            turn = max(turns_used[edit.site], turn_of_whole[whole])
            turns_used[edit.site] = turn + 1
        else:
            turn = turns_used[whole]
            turn_of_whole[whole] = turn
        turns_used[whole] = max(turns_used[whole], turn + 1)
        turns.append(turn)
    return turns
