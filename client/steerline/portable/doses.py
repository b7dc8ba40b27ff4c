"""Turning relative doses into absolute ones, by the norms of the states that the live steer meets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerline.client import Client
from steerline.portable.replies import Reply
from steerline.portable.request import Request
from steerline.portable.site_steers import SiteSteer
from steerline_data.fixed_edits import FixedEdit
from steerline_data.sites import Site


class StateNorm(NamedTuple):
    site: Site
    norm: float


class AbsoluteEdits(NamedTuple):
    edits: list[FixedEdit]  # in the order in which they act
    state_norms: list[StateNorm]  # for each site at which a steer had a relative dose


def with_absolute_doses(
    client: Client, request: Request, site_steers: Sequence[SiteSteer], replies: Sequence[Reply]
) -> AbsoluteEdits:
    steered_replies = [reply for reply in replies if reply.is_steered]
    relative_count = sum(site_steer.is_relative for site_steer in site_steers)
    progress = request.progress("reading the states' norms") if relative_count else None
    edits = []
    state_norms = []
    for place, site_steer in enumerate(site_steers):
        if not site_steer.is_relative:
            edits += site_steer.fixed_edits(state_norm=math.nan)  # which an absolute dose does not use
            continue
        norm = _typical_norm(client, request, site_steer.site, site_steers[:place], steered_replies)
        edits += site_steer.fixed_edits(norm)
        state_norms.append(StateNorm(site_steer.site, norm))
        if progress:
            progress(len(state_norms), relative_count)
    return AbsoluteEdits(edits, state_norms)


def _typical_norm(
    client: Client, request: Request, site: Site, earlier: Sequence[SiteSteer], replies: Sequence[Reply]
) -> float:
    """Returns the median norm of the replies' states at the site, once the earlier steers have acted.

    A mean would follow the few tokens that are attention sinks, whose norm is a hundred times the others'.
    """
    earlier_steers = [site_steer.steer for site_steer in earlier]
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
