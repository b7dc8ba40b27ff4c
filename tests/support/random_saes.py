"""Small random SAEs, for tests of what the engines do with one."""

import numpy as np

import steerline as sl
from steerline_data.sae_settings import SaeSettings

KINDS = [{}, {"k": 5}, {"k": 4, "groupmax": True, "center": True}]
KINDS += [{"normalize": "layer_norm"}, {"normalize": "constant_norm_rescale"}]


def random_sae(site, layer, width, kind=0, name=None):
    rng = np.random.default_rng(kind)
    weights = {"w_enc": rng.normal(size=(width, 24)) / width**0.5, "w_dec": rng.normal(size=(24, width)) / width**0.5}
    weights |= {"b_in": rng.normal(size=width) / 4, "b_enc": rng.normal(size=24) / 4, "threshold": rng.random(24) / 4}
    return sl.Sae(weights, SaeSettings(site=site, layer=layer, **KINDS[kind]), name)
