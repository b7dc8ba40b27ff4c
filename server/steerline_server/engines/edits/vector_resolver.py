"""The vectors and SAEs that one request can name."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import format_layers
from steerline_data.sae import Sae
from steerline_data.sites import Site, space_of
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.operators import Direction

Held = TypeVar("Held", bound=Vectors | Sae)
_DEPENDENT = 1e-5  # a singular value below this share of the largest is float32's rounding


class VectorResolver:
    """Finds them by name, for a site of the model."""

    def __init__(self, model: ModelInfo, sets: Sequence[Vectors | Sae] = ()) -> None:
        self.model = model
        self._owner: dict[str, Vectors] = {}
        self._saes: dict[str, Sae] = {}
        self._units: dict[tuple[str, Site], tuple[Direction, float]] = {}
        for held in sets:
            if isinstance(held, Sae):
                if self._saes.setdefault(held.name, held).content != held.content:
                    raise SteerlineError(f"two SAEs are named {held.name!r}; rename one")
            elif clash := sorted(self._owner.keys() & held.keys()):
                raise SteerlineError(f"two vector sets have a vector named {clash[0]!r}; rename one, or leave it out")
            else:
                self._owner |= dict.fromkeys(held, held)

    def owner(self, name: str) -> Vectors:
        if name not in self._owner:
            known = ", ".join(map(repr, list(self._owner)[:20])) or "none (pass a vector set)"
            raise SteerlineError(f"vector {name!r} is unknown; known vectors: {known}")
        return self._owner[name]

    def layers(self, name: str) -> list[int]:
        return self.owner(name).layers(name)

    def sae(self, name: str) -> Sae:
        if name not in self._saes:
            known = ", ".join(map(repr, list(self._saes)[:20])) or "none (give --sae NAME=PATH, or pass an Sae)"
            raise SteerlineError(f"SAE {name!r} is unknown; known SAEs: {known}")
        return self._saes[name]

    def wants_bos(self, steers: Iterable[Steer]) -> bool:
        """Whether any of them runs an SAE that was trained on texts with a start token."""
        return any(self.sae(steer.encoder).settings.bos for steer in steers if steer.encoder)

    def direction(self, name: str, site: Site) -> tuple[Direction, float]:
        """The row's direction and its norm. At a site with heads, those of its parts for them, side by side."""
        if (name, site) not in self._units:
            row = self._row(name, site)
            if site.heads and not (row := row.reshape(self.model.heads, -1)[list(site.heads)].ravel()).any():
                raise SteerlineError(f"vector {name!r} is zero for head {site.heads[0]} of layer {site.layer}")
            self._units[name, site] = _unit(row)
        return self._units[name, site]

    def probe(self, name: str, site: Site) -> NDArray[np.float32]:
        """A unit vector as wide as the whole site, which reads only the chosen heads."""
        unit = self.direction(name, site)[0].unit
        if not site.heads:
            return unit
        whole = np.zeros((self.model.heads, len(unit) // len(site.heads)), np.float32)
        whole[list(site.heads)] = unit.reshape(len(site.heads), -1)
        return whole.ravel()

    def basis(self, names: Sequence[str], site: Site) -> Direction:
        rows = np.array([self.direction(name, site)[0].unit for name in names], np.float64)
        _, sizes, basis = np.linalg.svd(rows, full_matrices=False)
        return _keyed(basis[sizes > _DEPENDENT * sizes[0]])

    def decoder_row(self, name: str, feature: int) -> tuple[Direction, float]:
        sae = self.sae(name)
        if feature >= sae.features:
            raise SteerlineError(f"feature {feature} is out of range; those of {name!r} are 0-{sae.features - 1}")
        if not sae.weights["w_dec"][feature].any():
            raise SteerlineError(f"feature {feature} of {name!r} has a decoder row of zeros")
        return _unit(sae.weights["w_dec"][feature])

    def _row(self, name: str, site: Site) -> NDArray[np.float32]:
        vectors, width = self.owner(name), self.model.site_widths[site.component]
        rows = vectors[name]
        if vectors.site and vectors.space != space_of(site.component):
            raise SteerlineError(
                f"vector {name!r} comes from {vectors.space}, and {site.component!r} is in {space_of(site.component)}; "
                f"use it with the site {vectors.site!r}"
            )
        if vectors.hidden != width:
            raise SteerlineError(f"vector {name!r} has the width {vectors.hidden}, and {site.component!r} has {width}")
        if site.layer >= len(rows) or not rows[site.layer].any():
            raise SteerlineError(
                f"vector {name!r} has no row at layer {site.layer}; its layers are "
                f"{format_layers(vectors.layers(name))}, and a steer's from_layer can borrow one"
            )
        row: NDArray[np.float32] = rows[site.layer]
        return row


def check_fits(held: Held, model: ModelInfo) -> Held:
    if isinstance(held, Sae):
        with error_context(f"SAE {held.name!r}"):
            _check_sae(held, model)
        return held
    held.check_made_for(model.model, model.architecture, model.layers)
    width = model.hidden
    if held.site in ("heads", "neurons"):
        with error_context(f"vector {next(iter(held))!r}"):
            width = model.width(model.site(0, held.site))
    elif held.site is None and held.hidden in model.site_widths.values():
        width = held.hidden
    for name, rows in held.items():
        if rows.shape[1] != width or len(rows) > model.layers:
            embeddings = rows.shape == (model.layers + 1, model.hidden)
            advice = (
                "if row 0 is for the embeddings, as in transformers' hidden_states, drop it with "
                "`steerline vectors convert FILE OUT.safetensors --drop-embeddings`"
                if embeddings
                else "was it made for another model?"
            )
            raise SteerlineError(
                f"vector {name!r} has {len(rows)} layers of width {rows.shape[1]}, but {model.model} has "
                f"{model.layers} layers of width {width}; {advice}"
            )
    return held


def _check_sae(sae: Sae, model: ModelInfo) -> None:
    width = model.width(model.site(0, sae.site))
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


def _unit(row: NDArray[np.float32]) -> tuple[Direction, float]:
    norm = np.linalg.norm(row.astype(np.float64))
    return _keyed(row / norm), float(norm)


def _keyed(unit: NDArray[Any]) -> Direction:
    unit = np.ascontiguousarray(unit, np.float32)
    return Direction(hashlib.sha256(unit.data).digest(), unit)
