"""Turning relative doses into absolute ones, by the norms of the states that the live steer meets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline.client import Client
from steerline.portable.parts import Part
from steerline.portable.replies import Reply
from steerline.portable.request import Request
from steerline_data.fixed_edits import FixedEdit
from steerline_data.sites import Site


class StateNorm(NamedTuple):
    site: Site
    norm: float


class Fixed(NamedTuple):
    edits: list[FixedEdit]  # in the order in which they act
    state_norms: list[StateNorm]  # for each part that had a relative dose


def with_absolute_doses(client: Client, request: Request, parts: Sequence[Part], replies: Sequence[Reply]) -> Fixed:
    steered_replies = [reply for reply in replies if reply.is_steered]
    relative_parts = sum(part.is_relative for part in parts)
    progress = request.progress("reading the states' norms") if relative_parts else None
    edits = []
    state_norms = []
    for place, part in enumerate(parts):
        if not part.is_relative:
            edits += part.fixed_edits()
            continue
        norm = _typical_norm(client, request, part.site, parts[:place], steered_replies)
        edits += part.fixed_edits(norm)
        state_norms.append(StateNorm(part.site, norm))
        if progress:
            progress(len(state_norms), relative_parts)
    return Fixed(edits, state_norms)


def _typical_norm(
    client: Client, request: Request, site: Site, earlier: Sequence[Part], replies: Sequence[Reply]
) -> float:
    """Returns the median norm of the replies' states at the site, once the earlier parts have acted.

    A mean would follow the few tokens that are attention sinks, whose norm is a hundred times the others'.
    """
    earlier_steers = [part.steer for part in earlier]
    captured = client.capture(
        [reply.as_prompt(earlier_steers) for reply in replies],
        layers=site.layer,
        site=site.component,
        heads=site.heads,
        positions="@reply",
        vectors=request.sets,
    )
    states = captured.to_numpy()  # [tokens, 1, width]
    return float(np.median(np.linalg.norm(states, axis=-1)))
