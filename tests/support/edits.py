"""Edits for tests of the planner, which looks at where an edit acts and never applies it."""

import numpy as np

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.edits.edit import Edit
from steerline_server.engines.edits.operators import Direction, RankOne


def edit(layer, positions, alpha=1.0, component="resid_post"):
    direction = Direction("v", np.ones(2, np.float32))
    return Edit(Site(layer, component), parse_positions(positions), RankOne(direction, alpha))
