"""Before each step, leaves the requests' patches where the hooks will find them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline_data.sites import Site
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.vllm.payloads import PackedPatch, floats
from steerline_server.engines.vllm.plugin.kept_states import KeptStates, WantedStates
from steerline_server.engines.vllm.plugin.step_table import RequestSpan


class _Patched(NamedTuple):
    """The part of one patch that lies in this step."""

    site: Site
    wanted: WantedStates
    states: NDArray[np.float32]  # [its rows, the width of the site, or of its head]


class StepPatcher:
    """In each step, `plan` comes before the states get their places, and `write` after."""

    def __init__(self, kept: KeptStates) -> None:
        self._kept = kept
        self._patched: list[_Patched] = []
        self._has_written = False

    def plan(self, spans: Sequence[RequestSpan], requests: Sequence[Sequence[PackedPatch]]) -> list[WantedStates]:
        """Returns the states that this step patches. After a preemption, a position is patched again."""
        self._patched = []
        for span, patches in zip(spans, requests, strict=True):
            for patch in patches:
                in_step = slice(bisect_left(patch.positions, span.start), bisect_left(patch.positions, span.stop))
                if positions := patch.positions[in_step]:
                    states = floats(patch.states).reshape(len(patch.positions), -1)
                    wanted = WantedStates(span.rows(positions), [patch.site])
                    self._patched.append(_Patched(patch.site, wanted, states[in_step]))
        return [patched.wanted for patched in self._patched]

    def write(self) -> None:
        kept = self._kept
        if self._has_written:
            kept.is_patched.zero_()
        self._has_written = bool(self._patched)

        alike = defaultdict(list)  # by their head, if any, and their width: they fill the same part of their places
        for patched in self._patched:
            alike[patched.site.heads, patched.states.shape[1]].append(patched)
        for (heads, width), group in alike.items():
            places = kept.index(np.concatenate([kept.places(patched.wanted)[:, 0] for patched in group]))
            states = upload(np.concatenate([patched.states for patched in group]), kept.states.device)
            if heads:
                [head] = heads
                kept.states[places, head * width : (head + 1) * width] = states.to(kept.states.dtype)
                kept.is_patched[places, head] = True
            else:
                kept.states[places, :width] = states.to(kept.states.dtype)
                kept.is_patched[places] = True
