"""A random SAE as files, for what takes --sae NAME=PATH."""

import numpy as np


def write_sae(parent, width, features, seed=0):
    """Writes an SAE of resid_post at layer 1 in Gemma Scope's layout, and returns its folder."""
    folder = parent / "resid_post" / "layer_1"
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    np.savez(
        folder / "params.npz",
        W_enc=rng.normal(size=(width, features)) / width**0.5,
        W_dec=rng.normal(size=(features, width)) / width**0.5,
        b_enc=np.zeros(features),
        b_dec=np.zeros(width),
        threshold=np.zeros(features),
    )
    return folder
