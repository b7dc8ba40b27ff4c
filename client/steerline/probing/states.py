"""Applying a vector set's rows to a dump of states, a few rows of the dump at a time."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline.probing.examples import state_width
from steerline.probing.probe import ROWS_AT_ONCE, Outputs, Place
from steerline_data.errors import SteerlineError
from steerline_data.layers import format_layers
from steerline_data.sites import DEFAULT_SITE
from steerline_data.store.manifest import Manifest
from steerline_data.store.results import Results


class PlacedProbe(NamedTuple):
    """One layer's or one head's probe. Its output is `scale * (state @ row) + bias`."""

    place: Place
    row: NDArray[np.float32]  # [hidden]: the whole layer's, of which a head's probe takes that head's slice
    scale: float
    bias: float


def heads_in(manifest: Manifest) -> list[int]:
    """Returns the heads that a dump's states are made of, in their order there. Other sites have none."""
    return list(manifest.request.get("heads") or range(manifest.model_heads))


def check_same_site(site: str | None, hidden: int, results: Results) -> None:
    """Refuses a dump of features, of another site than the set's if it records one, or of another width."""
    manifest = results.manifest
    if sae := manifest.sae_name:
        raise SteerlineError(
            f"the probe reads states, and the dump holds the features of the SAE {sae!r}; dump without --encode"
        )
    dumped_site = manifest.request.get("site", DEFAULT_SITE)
    if site is not None and site != dumped_site:
        raise SteerlineError(
            f"the probe was fitted at the site {site!r}, and the dump is of {dumped_site!r}; dump with --site {site}"
        )
    width = state_width(results)
    if manifest.model_heads:
        width = width // len(heads_in(manifest)) * manifest.model_heads
    if width != hidden:
        raise SteerlineError(f"the probe is {hidden} wide and the dump's states are {width}; it is of another model")


def readable(probes: Sequence[PlacedProbe], manifest: Manifest) -> list[PlacedProbe]:
    """Returns the probes whose layer and head the dump has. It must have some, and any others get a warning."""
    layers = sorted({probe.place.layer for probe in probes})
    _check_overlap("layers", layers, manifest.request["layers"])
    probes = [probe for probe in probes if probe.place.layer in manifest.request["layers"]]

    dumped_heads = heads_in(manifest)
    heads = sorted({probe.place.head for probe in probes if probe.place.head is not None})
    if heads:
        _check_overlap("heads", heads, dumped_heads)
        return [probe for probe in probes if probe.place.head in dumped_heads]
    if len(dumped_heads) < manifest.model_heads:
        raise SteerlineError(
            f"the probe reads all of a layer's heads together, and the dump has only heads "
            f"{format_layers(sorted(dumped_heads))}; dump without --heads"
        )
    return probes


def outputs_on_states(probes: Sequence[PlacedProbe], results: Results) -> Outputs:
    """Returns the outputs of `readable` probes, in the order of their layers. It reads the dump once."""
    by_layer: dict[int, list[PlacedProbe]] = {}
    for probe in sorted(probes, key=lambda probe: probe.place.layer):
        by_layer.setdefault(probe.place.layer, []).append(probe)
    weights = {  # each [the dump's width, the layer's probes]
        layer: np.column_stack([_weights(probe, results.manifest) for probe in of_layer])
        for layer, of_layer in by_layer.items()
    }

    products: dict[int, list[NDArray[np.float64]]] = {layer: [] for layer in by_layer}
    for batch in results.batches(ROWS_AT_ONCE):
        states = batch["activation"].to_numpy()  # [rows, the dump's width]
        layer_of_row = batch["layer"].to_numpy()
        for layer in by_layer:
            products[layer].append(states[layer_of_row == layer] @ weights[layer])

    ordered = [probe for of_layer in by_layer.values() for probe in of_layer]
    values = np.hstack([np.concatenate(products.pop(layer)) for layer in by_layer])  # [examples, probes]
    values += [probe.bias for probe in ordered]
    return Outputs([probe.place for probe in ordered], values)


def _weights(probe: PlacedProbe, manifest: Manifest) -> NDArray[np.float64]:
    """Returns the probe's weights [the dump's width]. A dump of heads may have some of them, in any order."""
    weights = probe.scale * probe.row.astype(np.float64)
    if not manifest.model_heads:
        return weights
    by_head = weights.reshape(manifest.model_heads, -1)
    if probe.place.head is not None:
        by_head[np.arange(manifest.model_heads) != probe.place.head] = 0
    return by_head[heads_in(manifest)].ravel()


def _check_overlap(what: str, of_probe: Sequence[int], of_dump: Sequence[int]) -> None:
    """Refuses a dump that has none of the probe's layers or heads, and warns of one that lacks some."""
    missing = [number for number in of_probe if number not in of_dump]
    if len(missing) == len(of_probe):
        raise SteerlineError(
            f"the probe is for {what} {format_layers(of_probe)}, and the dump has {what} "
            f"{format_layers(sorted(of_dump))}; dump with --{what} {format_layers(of_probe)}"
        )
    if missing:
        warnings.warn(f"the dump lacks the probe's {what} {format_layers(missing)}, which are left out", stacklevel=1)
