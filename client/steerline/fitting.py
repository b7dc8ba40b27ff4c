"""`fit`: a direction for each layer or head of a dump, and how well it predicts the target on rows held out."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from steerline.chance import balanced_count
from steerline.fitted import Fitted
from steerline.near_copies import near_copies_by_state
from steerline_data.errors import SteerlineError
from steerline_data.folds import linked_groups
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl

_BYTES_AT_ONCE = 1 << 30


def fit(
    results: Results,
    target: str | Sequence[Any],
    method: str = "mean",
    *,
    groups: str | Sequence[Any] | None = None,
    positive: object = None,
    folds: int = 5,
    seed: int = 0,
    name: str | None = None,
) -> Fitted:
    """`target` and `groups` are kept columns, or a value for each prompt. docs/vectors.md describes the methods."""
    import polars as pl

    from steerline import probes

    manifest, request = results.manifest, results.manifest.request
    if method not in probes.METHODS:
        raise SteerlineError(f"method {method!r:.40} is unknown; use one of {', '.join(probes.METHODS)}")
    if manifest.kind != "dump" or any(request.get(reading) for reading in ("project", "lens", "encode")):
        raise SteerlineError("fit needs a dump of states, without project, lens or encode")
    every_key = results.scan().filter(pl.col("layer") == request["layers"][0]).drop("activation").collect()
    usable = _clear_of_the_sink(every_key)
    keys = every_key.filter(usable)
    y = _target(_column(keys, target, manifest.rows), positive, numeric=method == "ridge")
    own = keys["row"] if groups is None else _column(keys, groups, manifest.rows)
    # A prompt that is in the dump twice would be on both sides of a fold.
    once = keys["row"].is_unique().all()
    twins = (
        [hashlib.sha256(row.data).digest() for row in results.states(request["layers"][-1:])[usable]]
        if once
        else keys["row"]
    )
    linked = linked_groups([(("group", group), twin) for group, twin in zip(own, twins, strict=True)])
    splits = probes.split(y, linked, folds, seed)
    pairs = None if groups is None else linked
    if groups is None:
        middle = request["layers"][len(request["layers"]) // 2]
        copies = _near_copies_of_rows(keys, results.states([middle])[usable, 0])
        with_copies = linked_groups([(group, ("copy", copy)) for group, copy in zip(linked, copies, strict=True)])
        try:
            splits = probes.split(y, with_copies, folds, seed)
        except SteerlineError:
            warnings.warn(
                f"there are too few prompts to keep near copies together in {folds} folds, so the held-out scores may "
                "be too high or too low; give more prompts, or fewer folds",
                stacklevel=1,
            )

    site, heads = request.get("site", "resid_post"), request.get("heads") or range(manifest.model_heads)
    rows, records = {}, []
    for layer, states in _layers(results, len(every_key)):
        parts = states[usable].reshape(len(keys), max(len(heads), 1), -1)
        whole = np.zeros((max(manifest.model_heads, 1), parts.shape[2]), np.float32)
        for slot, head in enumerate(heads or [0]):
            whole[head], scores = probes.cross_validated(method, parts[:, slot], y, pairs, splits)
            records.append({"layer": layer} | ({"head": head} if heads else {}) | scores)
        rows[layer] = whole.ravel()
    if not any(row.any() for row in rows.values()):
        raise SteerlineError("the states are the same whatever the target is")
    metadata = manifest.model_record() | {"method": method}
    if not usable.all():
        metadata["left_out_at_position_0"] = str((~usable).sum())
    name = name or (target if isinstance(target, str) else "direction")
    examples = balanced_count(y, linked) if y.dtype == bool else len(np.unique(linked))
    held_out = pl.DataFrame(records, schema_overrides={"auroc": pl.Float64})
    fitted = Fitted({name: rows}, metadata, site, held_out, examples)
    fitted.warn_of_chance()
    return fitted


def _clear_of_the_sink(keys: "pl.DataFrame") -> NDArray[np.bool_]:
    """Which states are not at position 0. That one is a hundred times as long as the others, and would be the fit."""
    usable: NDArray[np.bool_] = keys["position"].ne_missing(0).to_numpy()
    remedy = "dump with bos=True (--bos) to put a start token there"
    if not usable.any():
        raise SteerlineError(f"every state is at position 0, the attention sink; {remedy}, or read later positions")
    if not usable.all():
        warnings.warn(
            f"{(~usable).sum():,} of {len(usable):,} states are at position 0, the attention sink, and are left out; "
            f"to keep those tokens, {remedy}",
            stacklevel=1,
        )
    return usable


def _near_copies_of_rows(keys: "pl.DataFrame", states: NDArray[np.float32]) -> NDArray[np.int64]:
    """Returns a group for each state. A dump has no texts, so prompts are compared by the last state of each."""
    _, prompt_of_state = np.unique(keys["row"].to_numpy(), return_inverse=True)
    last_state = np.zeros(prompt_of_state.max() + 1, np.int64)
    np.maximum.at(last_state, prompt_of_state, np.arange(len(keys)))
    return near_copies_by_state(states[last_state])[prompt_of_state]


def _layers(results: Results, count: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    layers: list[int] = list(results.manifest.request["layers"])
    step = max(_BYTES_AT_ONCE // (4 * count * results.scan().collect_schema()["activation"].size), 1)  # type: ignore[attr-defined]
    for start in range(0, len(layers), step):
        some = layers[start : start + step]
        yield from zip(some, results.states(some).swapaxes(0, 1), strict=True)


def _column(keys: "pl.DataFrame", given: str | Sequence[Any], prompts: int) -> "pl.Series":
    import polars as pl

    if isinstance(given, str):
        if given not in keys.columns:
            raise SteerlineError(f"the dump has no column {given!r}, only {', '.join(keys.columns)}; dump with --keep")
        column = keys[given]
    elif len(given) != prompts:
        raise SteerlineError(f"there are {len(given)} values for the dump's {prompts} prompts; give one for each")
    else:
        column = pl.Series("target", given, strict=False).gather(keys["row"])
    if column.dtype.is_nested():
        raise SteerlineError(f"column {column.name!r} holds lists or objects")
    blank = column.is_null() | (~column.is_finite() if column.dtype.is_float() else column.cast(pl.String) == "")
    if blank.any():
        raise SteerlineError(f"{column.name!r} is empty or not finite for id {keys['id'].filter(blank)[0]!r}")
    return column


def _target(column: "pl.Series", positive: object, numeric: bool) -> NDArray[Any]:
    """Booleans for two classes, or else numbers."""
    from steerline_data.readers.prompts.labels import POSITIVE_LABELS

    if numeric and positive is None and column.dtype.is_numeric() and column.n_unique() > 1:
        return column.to_numpy().astype(np.float64)
    labels = np.array([str(value).strip().lower() for value in column])
    if len(found := sorted(set(labels.tolist()))) != 2:
        raise SteerlineError(
            f"{column.name!r} must hold two labels, and holds {len(found)}: {found[:8]!r:.200}; "
            "for a number, use the method ridge"
        )
    wanted = {str(positive).strip().lower()} if positive is not None else POSITIVE_LABELS
    if len(chosen := wanted & set(found)) != 1:
        raise SteerlineError(f"say with --positive which label is the positive side: {found[0]!r} or {found[1]!r}")
    sides: NDArray[Any] = labels == chosen.pop()
    return sides.astype(np.float64) if numeric else sides
