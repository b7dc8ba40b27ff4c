"""Phase II: each factor's and placebo's direction, with the span of the others projected out (eq. 3).

pure_t = unit(v_t - projection of v_t on the span of the other terms' v)
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.phases.directions import unit_rows
from steerline_analysis.statistics.inference import Floats
from steerline_data.errors import SteerlineError

MIN_NORM_KEPT = 0.01
"""Under this share of its norm, what is left of a direction is as much rounding as signal."""
_SINGULAR = 1e-12
"""A singular value under this share of the largest counts as zero."""


@dataclass(frozen=True)
class Purification:
    directions: dict[str, Floats]
    """[layers, hidden] each: unit rows, and a zero row where the layer is degenerate."""
    table: pl.DataFrame
    """`concept`, `layer`, `norm_kept`, `degenerate`."""


@dataclass(frozen=True)
class PurifyingWeights:
    weights: Floats
    """[..., terms, terms]: `weights @ directions` is purified."""
    norm_kept: Floats
    """[..., terms]: the norm of what is left of each unit direction."""


def purify_directions(directions: Mapping[str, Floats]) -> Purification:
    """Returns phase II of the factors' and placebos' `directions` [layers, hidden]. The target is not among them."""
    raw = unit_rows(np.stack(list(directions.values()), axis=1).astype(np.float64))  # [layers, terms, hidden]
    purifying = purifying_weights(raw @ raw.transpose(0, 2, 1))
    norm_kept = purifying.norm_kept  # [layers, terms]
    degenerate = norm_kept < MIN_NORM_KEPT
    if degenerate.any(axis=1).all():
        names = ", ".join(name for i, name in enumerate(directions) if degenerate[:, i].any())
        raise SteerlineError(
            f"Purifying leaves nothing of {names} at any layer: the directions are collinear, or zero. "
            "Give each concept its own question and pairs that vary that concept alone, or drop one of them."
        )
    pure = purifying.weights @ raw
    layers = np.arange(len(raw))
    table = pl.concat(
        pl.DataFrame({"concept": name, "layer": layers, "norm_kept": norm_kept[:, i], "degenerate": degenerate[:, i]})
        for i, name in enumerate(directions)
    )
    return Purification({name: pure[:, i] for i, name in enumerate(directions)}, table)


def purify_if_distinct(directions: Mapping[str, Floats]) -> dict[str, Floats]:
    """Returns the purified directions, or zeros where purifying would leave nothing at any layer.

    On a story's own tokens that is no fault: two factors may share their pairs, and differ by their questions alone.
    """
    try:
        return purify_directions(directions).directions
    except SteerlineError:
        return {name: np.zeros_like(rows) for name, rows in directions.items()}


def purifying_weights(gram: Floats) -> PurifyingWeights:
    """Returns how to purify unit directions, from their Gram matrices G [..., terms, terms].

        v_t's projection on the others = sum over the others o of c_o * v_o, with c = inverse(G[o, o]) G[o, t]

    Needing only the Gram matrix lets thousands of null directions be purified without touching the hidden axis.
    """
    terms = gram.shape[-1]
    weights = np.broadcast_to(np.eye(terms), gram.shape).copy()
    if terms > 1:
        for term in range(terms):
            others = np.delete(np.arange(terms), term)
            # A pseudo-inverse, since the others may be collinear among themselves and still span a subspace.
            inverse = np.linalg.pinv(gram[..., others[:, None], others], rcond=_SINGULAR, hermitian=True)
            weights[..., term, others] = -np.einsum("...ij,...j->...i", inverse, gram[..., others, term])
    squared_norm = np.einsum("...ij,...jk,...ik->...i", weights, gram, weights)  # w' G w, for each row w
    norm_kept = np.sqrt(squared_norm.clip(min=0))
    to_unit_length = np.where(norm_kept < MIN_NORM_KEPT, 0, 1 / norm_kept.clip(min=MIN_NORM_KEPT))
    return PurifyingWeights(weights * to_unit_length[..., None], norm_kept)


def cosine_table(raw: Mapping[str, Floats], pure: Mapping[str, Floats]) -> pl.DataFrame:
    """Returns the cosines of each purified concept with every other one, the target included.

    `before` is between raw directions; `after` between the purified ones (the target stays raw). A purified direction
    is orthogonal to the others' raw directions, not to their purified ones, so `after` is seldom zero.
    """
    final = {**raw, **pure}
    return pl.concat(
        pl.DataFrame(
            {
                "concept": name,
                "other": other,
                "layer": np.arange(len(raw[name])),
                "before": _cosines(raw[name], raw[other]),
                "after": _cosines(final[name], final[other]),
            }
        )
        for name in pure
        for other in raw
        if other != name
    ).fill_nan(None)


def _cosines(first: Floats, second: Floats) -> Floats:
    """Returns the cosine [layers] of two unit directions [layers, hidden], or NaN where either is zero."""
    return np.where(first.any(axis=1) & second.any(axis=1), (first * second).sum(axis=1), np.nan)
