"""`fit`: a direction for each layer or head of a dump, and how well it predicts the target on states held out.

An example is one stored position of one prompt. `index` is the dump's table at one layer, less the activations: it has
a row for each example.
"""

import hashlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from steerline.chance import balanced_count
from steerline.fitted import Fitted
from steerline.near_copies import near_copies_by_state
from steerline_data.errors import SteerlineError
from steerline_data.folds import Fold, linked_groups, split_by_group
from steerline_data.sites import DEFAULT_SITE
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl

Target = NDArray[np.bool_ | np.float64]
"""[examples]: booleans for two classes, or else numbers."""

_BYTES_AT_ONCE = 1 << 30
_LABELS_SHOWN = 8


def fit(
    results: Results,
    target: str | Sequence[object],
    method: str = "mean",
    *,
    groups: str | Sequence[object] | None = None,
    positive: object = None,
    folds: int = 5,
    seed: int = 0,
    name: str | None = None,
) -> Fitted:
    """Returns the directions that predict `target`, with their held-out scores. docs/vectors.md has the methods.

    `target` and `groups` are kept columns, or a value for each prompt.
    """
    import polars as pl

    manifest = results.manifest
    _check_can_fit(results, method)
    first_layer = manifest.request["layers"][0]
    whole_index = results.scan().filter(pl.col("layer") == first_layer).drop("activation").collect()
    usable = _clear_of_the_sink(whole_index)
    index = whole_index.filter(usable)
    values = _read_target(_read_column(index, target, manifest.rows), positive, numeric=method == "ridge")

    given_groups = index["row"] if groups is None else _read_column(index, groups, manifest.rows)
    linked = _link_exact_copies(results, index, usable, given_groups)
    splits = split_by_group(values, linked, folds, seed)
    if groups is None:
        with_near_copies = _link_near_copies(results, index, usable, linked)
        try:
            splits = split_by_group(values, with_near_copies, folds, seed)
        except SteerlineError:
            warnings.warn(
                f"there are too few prompts to keep near copies together in {folds} folds, so the held-out scores may "
                "be too high or too low; give more prompts, or fewer folds",
                stacklevel=1,
            )

    named_groups = None if groups is None else linked
    directions, scores = _fit_layers(results, usable, method, values, named_groups, splits)
    if not any(direction.any() for direction in directions.values()):
        raise SteerlineError("the states are the same whatever the target is")

    metadata = manifest.model_record() | {"method": method}
    if not usable.all():
        metadata["left_out_at_position_0"] = str((~usable).sum())
    if not name:
        name = target if isinstance(target, str) else "direction"
    site = manifest.request.get("site", DEFAULT_SITE)
    fitted = Fitted({name: directions}, metadata, site, scores, _independent_examples(values, linked))
    fitted.warn_of_chance()
    return fitted


def _check_can_fit(results: Results, method: str) -> None:
    from steerline.probes import METHODS

    if method not in METHODS:
        raise SteerlineError(f"method {method!r:.40} is unknown; use one of {', '.join(METHODS)}")
    manifest = results.manifest
    if manifest.kind != "dump" or any(manifest.request.get(reading) for reading in ("project", "lens", "encode")):
        raise SteerlineError("fit needs a dump of states, without project, lens or encode")


def _clear_of_the_sink(index: "pl.DataFrame") -> NDArray[np.bool_]:
    """Returns which states are not at position 0, where one is a hundred times as long and would decide the fit."""
    usable: NDArray[np.bool_] = index["position"].ne_missing(0).to_numpy()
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


def _read_column(index: "pl.DataFrame", given: str | Sequence[object], prompts: int) -> "pl.Series":
    """Returns a value for each example, from a kept column's name or from a value for each prompt."""
    import polars as pl

    if isinstance(given, str):
        if given not in index.columns:
            raise SteerlineError(f"the dump has no column {given!r}, only {', '.join(index.columns)}; dump with --keep")
        column = index[given]
    elif len(given) != prompts:
        raise SteerlineError(f"there are {len(given)} values for the dump's {prompts} prompts; give one for each")
    else:
        column = pl.Series("target", given, strict=False).gather(index["row"])
    if column.dtype.is_nested():
        raise SteerlineError(f"column {column.name!r} holds lists or objects")
    blank = column.is_null()
    if column.dtype.is_float():
        blank |= ~column.is_finite()
    else:
        blank |= column.cast(pl.String) == ""
    if blank.any():
        raise SteerlineError(f"{column.name!r} is empty or not finite for id {index['id'].filter(blank)[0]!r}")
    return column


def _read_target(column: "pl.Series", positive: object, numeric: bool) -> Target:
    """Returns the column's numbers or its two classes. For a `numeric` method the classes become 0 and 1."""
    from steerline_data.readers.prompts.labels import POSITIVE_LABELS

    if numeric and positive is None and column.dtype.is_numeric() and column.n_unique() > 1:
        return column.to_numpy().astype(np.float64)
    labels = [str(value).strip().lower() for value in column]
    distinct = sorted(set(labels))
    if len(distinct) != 2:
        raise SteerlineError(
            f"{column.name!r} must hold two labels, and holds {len(distinct)}: {distinct[:_LABELS_SHOWN]!r:.200}; "
            "for a number, use the method ridge"
        )
    wanted = POSITIVE_LABELS if positive is None else {str(positive).strip().lower()}
    matching = [label for label in distinct if label in wanted]
    if len(matching) != 1:
        first, second = distinct
        raise SteerlineError(f"say with --positive which label is the positive side: {first!r} or {second!r}")
    is_positive = np.array([label in matching for label in labels])
    return is_positive.astype(np.float64) if numeric else is_positive


def _link_exact_copies(
    results: Results, index: "pl.DataFrame", usable: NDArray[np.bool_], groups: "pl.Series"
) -> NDArray[np.int64]:
    """Returns each example's group, with the groups that share a prompt joined.

    A prompt that is in the dump twice would otherwise be on both sides of a fold. A dump has no texts, so where each
    prompt has one state, its copies are known by their states at the last layer.
    """
    prompts: Sequence[Hashable]
    if index["row"].is_unique().all():
        last_layer = results.manifest.request["layers"][-1]
        prompts = [hashlib.sha256(state.data).digest() for state in results.states([last_layer])[usable]]
    else:
        prompts = index["row"].to_list()
    return linked_groups(
        [[("group", group), ("prompt", prompt)] for group, prompt in zip(groups, prompts, strict=True)]
    )


def _link_near_copies(
    results: Results, index: "pl.DataFrame", usable: NDArray[np.bool_], groups: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Returns each example's group, with the groups of near copies joined.

    Prompts are compared by the state of their last example, at the dump's middle layer.
    """
    layers = results.manifest.request["layers"]
    states = results.states([layers[len(layers) // 2]])[usable, 0]  # [examples, width]
    prompt_of_example = np.unique_inverse(index["row"].to_numpy()).inverse_indices
    last_example = np.zeros(prompt_of_example.max() + 1, np.int64)  # [prompts]
    np.maximum.at(last_example, prompt_of_example, np.arange(len(index)))
    copies = near_copies_by_state(states[last_example])[prompt_of_example]
    return linked_groups([[("group", group), ("copy", copy)] for group, copy in zip(groups, copies, strict=True)])


def _fit_layers(
    results: Results,
    usable: NDArray[np.bool_],
    method: str,
    target: Target,
    groups: NDArray[np.int64] | None,
    folds: Sequence[Fold],
) -> tuple[dict[int, NDArray[np.float32]], "pl.DataFrame"]:
    """Returns each layer's direction, and the table of scores. A head that the dump lacks gets zeros."""
    import polars as pl

    from steerline.probes import LabelledStates, cross_validated

    manifest = results.manifest
    dumped_heads = manifest.request.get("heads") or range(manifest.model_heads)
    heads = dumped_heads or [0]  # the state of a site without heads is fitted whole, as if it were one head
    directions = {}
    scores = []
    for layer, states in _states_by_layer(results, len(usable)):
        by_head = states[usable].reshape(len(target), len(heads), -1)  # [examples, heads, head's width]
        direction = np.zeros((max(manifest.model_heads, 1), by_head.shape[-1]), np.float32)
        for place, head in enumerate(heads):
            examples = LabelledStates(by_head[:, place].astype(np.float64), target, groups)
            direction[head], head_scores = cross_validated(method, examples, folds)
            scores.append({"layer": layer, "head": head, **head_scores})
        directions[layer] = direction.ravel()
    table = pl.DataFrame(scores, schema_overrides={"auroc": pl.Float64})
    return directions, table if dumped_heads else table.drop("head")


def _states_by_layer(results: Results, examples: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Yields each layer with its states [examples, width], reading as many layers at once as `_BYTES_AT_ONCE` holds."""
    import polars as pl

    activation = results.scan().collect_schema()["activation"]
    assert isinstance(activation, pl.Array)
    layer_bytes = examples * activation.size * np.dtype(np.float32).itemsize
    at_once = max(_BYTES_AT_ONCE // layer_bytes, 1)
    layers: list[int] = list(results.manifest.request["layers"])
    for start in range(0, len(layers), at_once):
        batch = layers[start : start + at_once]
        yield from zip(batch, results.states(batch).swapaxes(0, 1), strict=True)


def _independent_examples(target: Target, groups: NDArray[np.int64]) -> int:
    if target.dtype == bool:
        return balanced_count(target.astype(bool), groups)
    return len(np.unique(groups))
