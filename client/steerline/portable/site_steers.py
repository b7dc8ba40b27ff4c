"""From steers to fixed edits: each steer is cut into one for each of its sites, and its op is written out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steerline.client import Client
from steerline.portable.request import Request
from steerline.records import Info
from steerline_data.errors import SteerlineError
from steerline_data.fixed_edits import Addition, FixedEdit, Projection, Zeroing
from steerline_data.layers import model_layers
from steerline_data.prompt import Prompt
from steerline_data.sae import Sae
from steerline_data.sites import QKV, Site, check_site, parse_heads
from steerline_data.steer import Steer
from steerline_data.subspaces import orthonormal_basis
from steerline_data.vectors import Vectors

_ANY_PROMPT = Prompt(token_ids=[0, 0, 0])


@dataclass(frozen=True)
class SiteSteer:
    """What one steer does at one site: one layer and, if it chooses heads, one head."""

    steer: Steer  # which acts there alone
    site: Site
    columns: slice  # of the whole site's width, on which it acts
    rows: NDArray[np.float32]  # [the steer's vectors, width], and zero outside the columns

    @property
    def is_relative(self) -> bool:
        return self.steer.scale == "relative"

    def fixed_edits(self, state_norm: float) -> list[FixedEdit]:
        """Returns the op's equation from docs/steering.md. A relative dose takes `state_norm` as every state's norm."""
        steer = self.steer
        site = self.site.whole
        if steer.op == "zero":
            return [Zeroing(site, self.columns)]
        units = self.rows / np.linalg.norm(self.rows, axis=1, keepdims=True)
        if steer.op == "project_out":
            return [Projection(site, orthonormal_basis(units), steer.alpha)]

        if self.is_relative:
            addition = Addition(site, steer.alpha * state_norm * units[0])
        elif steer.op == "clamp":
            addition = Addition(site, steer.alpha * units[0])
        else:
            addition = Addition(site, steer.alpha * self.rows[0])
        if steer.op == "clamp":
            return [Projection(site, units, alpha=1.0), addition]
        if steer.op == "replace":
            return [Zeroing(site, self.columns), addition]
        return [addition]


def site_steers_of(client: Client, request: Request) -> list[SiteSteer]:
    """Returns the request's steers site by site, in the order in which they act."""
    _let_the_server_check(client, request)
    info = client.info()
    site_steers = []
    for steer in request.steers:
        if steer.sae_name:
            site_steers.append(_along_a_feature(steer, request.sets))
        else:
            site_steers += _along_vectors(steer, request.sets, info)
    for site_steer in site_steers:
        if site_steer.site.component in QKV:
            raise SteerlineError(
                f"a steer at the site {site_steer.site.component!r} can be neither exported nor baked; serve it"
            )
    return sorted(site_steers, key=lambda site_steer: site_steer.site.order)


def _let_the_server_check(client: Client, request: Request) -> None:
    """Runs the steers once. The server refuses one that does not fit its model or its vectors, so we need not."""
    anywhere = [replace(steer, positions="all") for steer in request.steers]
    client.loss([_ANY_PROMPT], steers=anywhere, vectors=request.sets)


def _along_a_feature(steer: Steer, sets: Sequence[Vectors | Sae]) -> SiteSteer:
    for sae in sets:
        if isinstance(sae, Sae) and sae.name == steer.sae_name:
            decoder_row = sae.weights["w_dec"][steer.feature]
            return SiteSteer(steer, sae.layer_site, slice(None), decoder_row.reshape(1, -1))
    raise SteerlineError(f"only the server has the SAE {steer.sae_name!r}; give it to this call too")


def _along_vectors(steer: Steer, sets: Sequence[Vectors | Sae], info: Info) -> list[SiteSteer]:
    assert steer.layers is not None
    component = check_site(steer.site)
    names = [steer.vector] if isinstance(steer.vector, str) else list(steer.vector or ())
    vectors = [_vector_named(name, sets) for name in names]  # each [layers, width]

    site_steers = []
    for layer in info.by_layer.layers_with(component, model_layers(steer.layers, info.layers)):
        width = info.by_layer.at(layer, component)
        columns_by_heads: dict[tuple[int, ...], slice] = {(): slice(None)}
        if heads := parse_heads(steer.heads):
            head_size = width // info.by_layer.heads_at(layer, component)
            columns_by_heads = {(head,): slice(head * head_size, (head + 1) * head_size) for head in heads}
        row_layer = layer if steer.from_layer is None else steer.from_layer
        for own_heads, columns in columns_by_heads.items():
            rows = np.zeros((len(vectors), width), np.float32)
            for row, vector in zip(rows, vectors, strict=True):
                row[columns] = vector[row_layer, columns]
            alone = replace(steer, layers=[layer], heads=own_heads)
            site_steers.append(SiteSteer(alone, Site(layer, component, own_heads), columns, rows))
    return site_steers


def _vector_named(name: str, sets: Sequence[Vectors | Sae]) -> NDArray[np.float32]:
    for vectors in sets:
        if isinstance(vectors, Vectors) and name in vectors:
            return vectors[name]
    raise SteerlineError(f"only the server has the vector {name!r}; give its set to this call too")
