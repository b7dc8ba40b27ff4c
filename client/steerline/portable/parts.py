"""From steers to fixed edits: each steer is cut into parts, one for each site, and each part's op is written out."""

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
from steerline_data.sites import Site, check_site, parse_heads
from steerline_data.steer import Steer
from steerline_data.subspaces import orthonormal_basis
from steerline_data.vectors import Vectors

_ANY_PROMPT = Prompt(token_ids=[0, 0, 0])


@dataclass(frozen=True)
class Part:
    """What one steer does at one site: one layer and, if it chooses heads, one head."""

    steer: Steer  # which acts there alone
    site: Site
    columns: slice  # of the whole site's width, on which it acts
    rows: NDArray[np.float32]  # [the steer's vectors, width], and zero outside the columns

    @property
    def is_relative(self) -> bool:
        return self.steer.scale == "relative"

    def fixed_edits(self, state_norm: float = 1.0) -> list[FixedEdit]:
        """Returns the op's equation from docs/steering.md, with `state_norm` in place of each state's own norm."""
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


def parts_of(client: Client, request: Request) -> list[Part]:
    """Returns the parts of the request's steers, in the order in which they act."""
    # The server refuses a steer that does not fit its model or its vectors, so that the rest need not check again.
    anywhere = [replace(steer, positions="all") for steer in request.steers]
    client.loss([_ANY_PROMPT], steers=anywhere, vectors=request.sets)

    info = client.info()
    parts = []
    for steer in request.steers:
        if steer.sae_name:
            parts.append(_along_a_feature(steer, request.sets))
        else:
            parts += _along_vectors(steer, request.sets, info)
    return sorted(parts, key=lambda part: part.site.order)


def _along_a_feature(steer: Steer, sets: Sequence[Vectors | Sae]) -> Part:
    for sae in sets:
        if isinstance(sae, Sae) and sae.name == steer.sae_name:
            decoder_row = sae.weights["w_dec"][steer.feature]
            return Part(steer, Site(sae.layer, sae.site), slice(None), decoder_row.reshape(1, -1))
    raise SteerlineError(f"only the server has the SAE {steer.sae_name!r}; give it to this call too")


def _along_vectors(steer: Steer, sets: Sequence[Vectors | Sae], info: Info) -> list[Part]:
    assert steer.layers is not None
    component = check_site(steer.site)
    width = info.site_widths[component]
    names = [steer.vector] if isinstance(steer.vector, str) else list(steer.vector or ())
    vectors = [_vector_named(name, sets) for name in names]  # each [layers, width]

    columns_by_heads: dict[tuple[int, ...], slice] = {(): slice(None)}
    if heads := parse_heads(steer.heads):
        head_size = width // info.heads
        columns_by_heads = {(head,): slice(head * head_size, (head + 1) * head_size) for head in heads}

    parts = []
    for layer in model_layers(steer.layers, info.layers):
        row_layer = layer if steer.from_layer is None else steer.from_layer
        for own_heads, columns in columns_by_heads.items():
            rows = np.zeros((len(vectors), width), np.float32)
            for row, vector in zip(rows, vectors, strict=True):
                row[columns] = vector[row_layer, columns]
            alone = replace(steer, layers=[layer], heads=own_heads)
            parts.append(Part(alone, Site(layer, component, own_heads), columns, rows))
    return parts


def _vector_named(name: str, sets: Sequence[Vectors | Sae]) -> NDArray[np.float32]:
    for vectors in sets:
        if isinstance(vectors, Vectors) and name in vectors:
            return vectors[name]
    raise SteerlineError(f"only the server has the vector {name!r}; give its set to this call too")
