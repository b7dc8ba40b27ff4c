"""The vectors and SAEs that one request can name."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor
from steerline_data.layers import format_layers
from steerline_data.sae import Sae, check_feature
from steerline_data.sites import STREAM, Site, space_of
from steerline_data.steer import Steer
from steerline_data.subspaces import orthonormal_basis
from steerline_data.vectors import Vectors
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.operators import Direction

Held = TypeVar("Held", bound=Vectors | Sae)
_NAMES_LISTED = 20  # in an error


class PolarVector(NamedTuple):
    """A vector, as its direction and its length."""

    direction: Direction
    norm: float


class VectorResolver:
    """Finds a vector or an SAE by its name, and a vector's row for a site of the model."""

    def __init__(self, model: ModelInfo, sets: Sequence[Vectors | Sae] = ()) -> None:
        self.model = model
        self._owner: dict[str, Vectors] = {}
        self._saes: dict[str, Sae] = {}
        self._resolved: dict[tuple[str, Site, int], PolarVector] = {}
        for held in sets:
            if isinstance(held, Sae):
                first_of_that_name = self._saes.setdefault(held.name, held)
                if first_of_that_name.content != held.content:
                    raise SteerlineError(f"two SAEs are named {held.name!r}; rename one")
            elif clash := sorted(self._owner.keys() & held.keys()):
                raise SteerlineError(f"two vector sets have a vector named {clash[0]!r}; rename one, or leave it out")
            else:
                self._owner |= dict.fromkeys(held, held)

    def owner(self, name: str) -> Vectors:
        if name not in self._owner:
            known = _first_names(self._owner) or "none (pass a vector set)"
            raise SteerlineError(f"vector {name!r} is unknown; known vectors: {known}")
        return self._owner[name]

    def layers(self, name: str) -> list[int]:
        return self.owner(name).layers(name)

    def sae(self, name: str) -> Sae:
        if name not in self._saes:
            known = _first_names(self._saes) or "none (give --sae NAME=PATH, or pass an Sae)"
            raise SteerlineError(f"SAE {name!r} is unknown; known SAEs: {known}")
        return self._saes[name]

    def wants_bos(self, steers_and_monitors: Iterable[Steer | Monitor]) -> bool:
        """Says whether any of them runs an SAE that was trained on texts with a start token."""
        return any(self.sae(each.encoder).settings.bos for each in steers_and_monitors if each.encoder)

    def direction(self, name: str, site: Site, from_layer: int | None = None) -> PolarVector:
        """Returns the vector's row for the site, which is that of the site's layer unless another lends it.

        With chosen heads, that is the row's parts for them, side by side.
        """
        layer = site.layer if from_layer is None else from_layer
        if (name, site, layer) not in self._resolved:
            row = self._row(name, site, layer)
            if site.heads:
                row = row.reshape(self.model.heads_at(site), -1)[list(site.heads)].ravel()
                if not row.any():
                    raise SteerlineError(f"vector {name!r} is zero for head {site.heads[0]} of layer {layer}")
            self._resolved[name, site, layer] = _polar(row)
        return self._resolved[name, site, layer]

    def probe(self, name: str, site: Site) -> NDArray[np.float32]:
        """Returns a unit vector as wide as the whole site, which reads only the chosen heads."""
        unit = self.direction(name, site).direction.unit
        if not site.heads:
            return unit
        whole = np.zeros((self.model.heads_at(site), len(unit) // len(site.heads)), np.float32)
        whole[list(site.heads)] = unit.reshape(len(site.heads), -1)
        return whole.ravel()

    def basis(self, names: Sequence[str], site: Site, from_layer: int | None = None) -> Direction:
        """Returns orthonormal rows that span these vectors."""
        units = [self.direction(name, site, from_layer).direction.unit for name in names]
        return _keyed(orthonormal_basis(units))

    def decoder_row(self, name: str, feature: int) -> PolarVector:
        sae = self.sae(name)
        check_feature(name, feature, sae.features)
        if not sae.weights["w_dec"][feature].any():
            raise SteerlineError(f"feature {feature} of {name!r} has a decoder row of zeros")
        return _polar(sae.weights["w_dec"][feature])

    def _row(self, name: str, site: Site, layer: int) -> NDArray[np.float32]:
        vectors = self.owner(name)
        width = self.model.width(site.whole)
        rows = vectors[name]
        if vectors.site and vectors.space != space_of(site.component):
            raise SteerlineError(
                f"vector {name!r} comes from {vectors.space}, and {site.component!r} is in {space_of(site.component)}; "
                f"use it with the site {vectors.site!r}"
            )
        if vectors.hidden != width:
            where = f" at layer {site.layer}" if site.component in self.model.layer_widths else ""
            raise SteerlineError(
                f"vector {name!r} has the width {vectors.hidden}, and {site.component!r} has {width}{where}"
            )
        if layer >= len(rows) or not rows[layer].any():
            raise SteerlineError(
                f"vector {name!r} has no row at layer {layer}; its layers are "
                f"{format_layers(vectors.layers(name))}, and a steer's from_layer can borrow one"
            )
        row: NDArray[np.float32] = rows[layer]
        return row


def check_fits(held: Held, model: ModelInfo) -> Held:
    """Returns a vector set or an SAE, or refuses one that cannot have been made for this model."""
    if isinstance(held, Sae):
        with error_context(f"SAE {held.name!r}"):
            _check_sae(held, model)
    else:
        _check_vectors(held, model)
    return held


def _check_vectors(vectors: Vectors, model: ModelInfo) -> None:
    vectors.check_made_for(model.model, model.architecture, model.layers)
    width = _expected_width(vectors, model)
    for name, rows in vectors.items():
        if rows.shape[1] == width and len(rows) <= model.layers:
            continue
        advice = "was it made for another model?"
        if rows.shape == (model.layers + 1, model.hidden):
            advice = (
                "if row 0 is for the embeddings, as in transformers' hidden_states, drop it with "
                "`steerline vectors convert FILE OUT.safetensors --drop-embeddings`"
            )
        raise SteerlineError(
            f"vector {name!r} has {len(rows)} layers of width {rows.shape[1]}, but {model.model} has "
            f"{model.layers} layers of width {width}; {advice}"
        )


def _expected_width(vectors: Vectors, model: ModelInfo) -> int:
    """Returns the width that the set must have. One that does not name its site may be as wide as any site."""
    if vectors.site and vectors.space != STREAM:
        with error_context(f"vector {next(iter(vectors))!r}"):
            widths = [model.width(site) for site in model.sites("all", vectors.site)]
        return vectors.hidden if vectors.hidden in widths else widths[0]
    if vectors.site is None and vectors.hidden in chain(model.site_widths.values(), *model.layer_widths.values()):
        return vectors.hidden
    return model.hidden


def _check_sae(sae: Sae, model: ModelInfo) -> None:
    width = model.width(model.site(min(sae.layer, model.layers - 1), sae.site))
    if sae.width != width or sae.layer >= model.layers:
        raise SteerlineError(
            f"it reads {sae.site} of width {sae.width} at layer {sae.layer}, but {model.model} has {model.layers} "
            f"layers, where that has the width {width}; was it made for another model?"
        )
    if sae.settings.module_output and not model.module_outputs:
        raise SteerlineError(
            f"it reads a module's output, which {model.model} norms or scales before it is {sae.site}; "
            "Steerline has no site there"
        )


def _first_names(names: Iterable[str]) -> str:
    """Lists as many of the names as an error shows."""
    return ", ".join(repr(name) for name in list(names)[:_NAMES_LISTED])


def _polar(row: NDArray[np.float32]) -> PolarVector:
    norm = np.linalg.norm(row.astype(np.float64))
    return PolarVector(_keyed(row / norm), float(norm))


def _keyed(unit: NDArray[np.floating]) -> Direction:
    """Returns the direction, keyed by its content, so that the cache knows it under any name."""
    unit = np.ascontiguousarray(unit, np.float32)
    return Direction(hashlib.sha256(unit.data).digest(), unit)
