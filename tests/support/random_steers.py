"""Random steers of every operator and site, and an engine that holds the vectors which they name."""

import numpy as np

import steerline as sl
from support.in_process import InProcess
from support.random_saes import FEATURES

STEM = np.random.default_rng(0).integers(2, 300, 20).tolist()  # token ids, from which tests cut their prompts


def served_with_vectors(folder, **options):
    """Returns an engine with two random vectors for each site, named as in `a-heads` and `b-heads`.

    It also returns those vectors for the reference, as a dict from each name to its rows [layers, the site's width].
    """
    served = InProcess(folder, None, **options)
    rng = np.random.default_rng(1)
    vectors = {}
    for site, width in served.info.site_widths.items():
        rows = {f"{name}-{site}": rng.normal(size=(served.info.layers, width)) / 3 for name in "ab"}
        vector_set = sl.Vectors(rows, site=site)
        served.sets.append(vector_set)
        vectors.update(vector_set.items())
    return served, vectors


def random_steer(rng, info, saes):
    """Returns a steer of one of the `saes`, or of the vectors that `served_with_vectors` makes."""

    def pick(*options):
        return options[rng.integers(len(options))]

    positions = pick("all", "last", "answer", "2:", "1", "0,-2", "1:3,answer")
    fields = {"positions": positions, "alpha": pick(0.5, -0.7, 1.0), "keep_norm": rng.random() < 0.2}
    if rng.random() < 0.15:
        sae = pick(*saes)
        feature = int(rng.integers(FEATURES))
        return sl.Steer(sae=sae, feature=feature, op=pick("add", "clamp", "clamp"), **fields)

    site = pick(*info.site_widths)
    layer_count = min(pick(1, 1, 1, 2), len(info.layers_with(site)))
    layers = rng.choice(info.layers_with(site), layer_count, replace=False).tolist()
    heads = ()
    if site in ("q", "heads"):
        heads = pick((), [1], [3, 0])
    elif site in ("k", "v"):
        heads = pick((), [0], [info.kv_heads - 1])
    gate = {"vector": f"b-{site}", pick("above", "below"): 0.01}
    fields.update(layers=layers, site=site, heads=heads, when=pick(None, None, None, gate))

    op = pick("add", "add", "clamp", "project_out", "subspace", "replace", "zero")
    if op == "zero":
        # The stream itself is never zeroed, since the next norm would blow its rounding up.
        inner_sites = [name for name in info.site_widths if not name.startswith("resid")]
        site = pick(*inner_sites)
        layers = info.by_layer.layers_with(site, layers) or info.layers_with(site)
        return sl.Steer(layers=layers, site=site, op="zero", positions=positions)
    if op == "subspace":
        return sl.Steer([f"a-{site}", f"b-{site}", f"a-{site}"], op="project_out", **fields)
    scale = "absolute" if op == "project_out" else pick("absolute", "relative")
    return sl.Steer(f"a-{site}", op=op, scale=scale, **fields)
