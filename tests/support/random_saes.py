"""Small random SAEs, for tests of what the engines do with one."""

import numpy as np

import steerline as sl
from steerline_data.sae_settings import SaeSettings

FEATURES = 24
KINDS = [
    {},
    {"k": 5},
    {"k": 4, "groupmax": True, "center": True},
    {"normalize": "layer_norm"},
    {"normalize": "constant_norm_rescale"},
]


def random_sae(site, layer, width, kind=0, name=None):
    """Returns an SAE with the settings `KINDS[kind]`. The kind is also the seed of its weights."""
    rng = np.random.default_rng(kind)
    weights = {
        "w_enc": rng.normal(size=(width, FEATURES)) / width**0.5,
        "w_dec": rng.normal(size=(FEATURES, width)) / width**0.5,
        "b_in": rng.normal(size=width) / 4,
        "b_enc": rng.normal(size=FEATURES) / 4,
        "threshold": rng.random(FEATURES) / 4,
    }
    return sl.Sae(weights, SaeSettings(site=site, layer=layer, **KINDS[kind]), name)
