"""`fit`: a probe for each layer or head of a dump, and how well it predicts the target on states held out.

probing/examples.py says what an example and `index` are.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from steerline.chance import balanced_count
from steerline.fitted import Fitted
from steerline.near_copies import near_copies_by_state, state_hashes
from steerline.probing import examples
from steerline.probing.examples import Column, Examples, Target
from steerline.probing.features import FeatureProbe
from steerline.probing.record import ProbeRecord, Source, StoredProbe, row_hash
from steerline.probing.states import heads_in
from steerline_data.errors import SteerlineError
from steerline_data.folds import Fold, linked_groups, split_by_group
from steerline_data.sites import DEFAULT_SITE
from steerline_data.store.results import Results

if TYPE_CHECKING:
    import polars as pl
    from scipy.sparse import csr_matrix

    from steerline.probes import ValidatedProbe

    _States: TypeAlias = NDArray[np.float32] | csr_matrix  # [examples, width], which is sparse for features

_BYTES_AT_ONCE = 1 << 30
_ALL_ALIKE = "the states are the same whatever the target is"


@dataclass(frozen=True)
class _Problem:
    """What is the same for every layer and head of one fit."""

    results: Results
    usable: NDArray[np.bool_]  # [the dump's states at one layer]: which of them are examples
    method: str
    target: Target
    groups: NDArray[np.int64]  # [examples], with those that share a prompt joined
    groups_are_named: bool
    folds: Sequence[Fold]

    def probe_of(self, states: "_States") -> "ValidatedProbe":
        """Fits and cross-validates a probe of `states` [examples, width]."""
        from steerline.probes import LabelledStates, cross_validated

        named_groups = self.groups if self.groups_are_named else None
        labelled = LabelledStates(states.astype(np.float64), self.target.values, named_groups)
        return cross_validated(self.method, labelled, self.folds)

    def metadata(self, parts: list[StoredProbe]) -> dict[str, str]:
        manifest = self.results.manifest
        values = self.target.values
        has_classes = values.dtype == bool
        record = ProbeRecord(
            metric="balanced accuracy" if has_classes else "r2",
            sides=self.target.sides,
            examples=balanced_count(values.astype(bool), self.groups) if has_classes else len(np.unique(self.groups)),
            source=Source.of(manifest),
            parts=parts,
        )
        metadata = manifest.model_record() | {"method": self.method} | record.as_metadata()
        if not self.usable.all():
            metadata["left_out_at_position_0"] = str((~self.usable).sum())
        return metadata


class _ActiveFeatures(NamedTuple):
    """The features that are active in any example. The others could have no weight, and an SAE may have a million."""

    numbers: NDArray[np.int32]  # [features], ascending
    activations: "csr_matrix"  # [examples, features]


def fit(
    results: Results,
    target: Column,
    method: str = "mean",
    *,
    groups: Column | None = None,
    positive: object = None,
    folds: int = 5,
    seed: int = 0,
    name: str | None = None,
) -> Fitted | FeatureProbe:
    """Returns the probes that predict `target`, with their held-out scores. docs/probes.md has the methods.

    `target` and `groups` are kept columns, or a value for each prompt. A dump of states gives a `Fitted`, which is also
    a vector set, and a dump of an SAE's features a `FeatureProbe`.
    """
    from steerline.probes import METHODS

    if method not in METHODS:
        raise SteerlineError(f"method {method!r:.40} is unknown; use one of {', '.join(METHODS)}")
    examples.check_is_dump(results, "fit")
    dumped = Examples.of(results)
    labels = examples.target_to_fit(dumped.column(target), positive, numeric=method == "ridge")
    given_groups = dumped.groups(groups)
    features = _read_features(results, dumped.usable) if results.manifest.sae_name else None

    def states_at(layer: int) -> "_States":
        """Returns the examples' states at a layer. A dump of features has only one, which is in memory already."""
        return features.activations if features else results.states([layer])[dumped.usable, 0]

    layers = examples.layers_of(results)
    linked = _link_exact_copies(dumped.table, given_groups, lambda: states_at(layers[-1]))
    splits = split_by_group(labels.values, linked, folds, seed)
    if groups is None:
        with_near_copies = _link_near_copies(dumped.table, linked, states_at(layers[len(layers) // 2]))
        try:
            splits = split_by_group(labels.values, with_near_copies, folds, seed)
        except SteerlineError:
            warnings.warn(
                f"there are too few prompts to keep near copies together in {folds} folds, so the held-out scores may "
                "be too high or too low; give more prompts, or fewer folds",
                stacklevel=1,
            )

    problem = _Problem(
        results, dumped.usable, method, labels, linked, groups_are_named=groups is not None, folds=splits
    )
    if not name:
        name = target if isinstance(target, str) else "direction"
    fitted = _fit_features(problem, features) if features else _fit_layers(problem, name)
    fitted.warn_of_chance()
    return fitted


def _link_exact_copies(
    index: "pl.DataFrame", groups: "pl.Series", read_last_layer: "Callable[[], _States]"
) -> NDArray[np.int64]:
    """Returns each example's group, with the groups that share a prompt joined.

    A prompt that is in the dump twice would otherwise be on both sides of a fold. A dump has no texts, so where each
    prompt has one state, its copies are known by their states at the last layer.
    """
    prompts: Sequence[Hashable] = index["row"].to_list()
    if index["row"].is_unique().all():
        prompts = state_hashes(read_last_layer())
    return linked_groups(
        [[("group", group), ("prompt", prompt)] for group, prompt in zip(groups, prompts, strict=True)]
    )


def _link_near_copies(index: "pl.DataFrame", groups: NDArray[np.int64], states: "_States") -> NDArray[np.int64]:
    """Returns each example's group, with the groups of near copies joined.

    Prompts are compared by the state of their last example. `states` are those at the dump's middle layer.
    """
    prompt_of_example = np.unique_inverse(index["row"].to_numpy()).inverse_indices
    last_example = np.zeros(prompt_of_example.max() + 1, np.int64)  # [prompts]
    np.maximum.at(last_example, prompt_of_example, np.arange(len(index)))
    copies = near_copies_by_state(states[last_example])[prompt_of_example]
    return linked_groups([[("group", group), ("copy", copy)] for group, copy in zip(groups, copies, strict=True)])


def _read_features(results: Results, usable: NDArray[np.bool_]) -> _ActiveFeatures:
    rows = results.scan().select("features", "activations").collect().filter(usable)
    numbers = rows["features"].explode(empty_as_null=False).unique().sort().to_numpy()
    if not len(numbers):
        raise SteerlineError("no feature is active in any state of the dump")
    return _ActiveFeatures(numbers, examples.feature_matrix(rows, numbers))


def _fit_layers(problem: _Problem, name: str) -> Fitted:
    """Returns a direction for each layer, made of its heads' if it has any. A head that the dump lacks gets zeros."""
    manifest = problem.results.manifest
    heads = heads_in(manifest)
    directions = {}
    parts = []
    for layer, all_states in _states_by_layer(problem.results, len(problem.usable)):
        states = all_states[problem.usable]  # [examples, width]
        if heads:
            by_head = states.reshape(len(states), len(heads), -1)  # [examples, heads, head's width]
            probes = {head: problem.probe_of(by_head[:, place]) for place, head in enumerate(heads)}
            direction = np.zeros((manifest.model_heads, by_head.shape[-1]))
            direction[heads] = [probe.direction for probe in probes.values()]
            directions[layer] = direction.ravel()
            parts += [_stored_probe(probe, layer, head, directions[layer]) for head, probe in probes.items()]
        else:
            probe = problem.probe_of(states)
            directions[layer] = probe.direction
            parts.append(_stored_probe(probe, layer, None, probe.direction))
    if not any(direction.any() for direction in directions.values()):
        raise SteerlineError(_ALL_ALIKE)
    return Fitted({name: directions}, problem.metadata(parts), site=manifest.request.get("site", DEFAULT_SITE))


def _fit_features(problem: _Problem, active: _ActiveFeatures) -> FeatureProbe:
    """Returns the probe of a dump of features, with the table of what each adds to it."""
    import polars as pl

    from steerline.probes import mean_state

    probe = problem.probe_of(active.activations)
    if not probe.direction.any():
        raise SteerlineError(_ALL_ALIKE)
    weights = (probe.scale * probe.direction).astype(np.float32)  # [features]

    # The output's covariance with the target is the sum of each feature's, times its weight.
    activations = active.activations.astype(np.float64)
    target = problem.target.values.astype(np.float64)
    covariances = activations.T @ (target - target.mean()) / len(target)  # [features]
    contributions = weights * covariances
    variances = mean_state(activations.power(2)) - mean_state(activations) ** 2
    spreads = np.sqrt(variances.clip(0)) * target.std()
    features = pl.DataFrame(
        {
            "feature": active.numbers,
            "share": contributions / contributions.sum(),
            "weight": weights,
            "correlation": np.divide(covariances, spreads, out=np.zeros_like(spreads), where=spreads > 0),
            "active": activations.getnnz(axis=0) / len(target),
        }
    )
    [layer] = examples.layers_of(problem.results)
    part = _stored_probe(probe._replace(scale=1.0), layer, None, weights)
    return FeatureProbe(features, problem.metadata([part]))


def _stored_probe(probe: "ValidatedProbe", layer: int, head: int | None, row: NDArray[np.floating]) -> StoredProbe:
    """Returns what a file keeps of a probe. `row` is its whole layer's."""
    return StoredProbe(
        layer=layer,
        head=head,
        row_hash=row_hash(row),
        scale=probe.scale,
        bias=probe.bias,
        norm=float(np.linalg.norm(probe.direction)),
        held_out=probe.held_out,
    )


def _states_by_layer(results: Results, count: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Yields each layer with its states [count, width], reading as many layers at once as `_BYTES_AT_ONCE` holds."""
    layer_bytes = count * examples.state_width(results) * np.dtype(np.float32).itemsize
    at_once = max(_BYTES_AT_ONCE // layer_bytes, 1)
    layers: list[int] = list(results.manifest.request["layers"])
    for start in range(0, len(layers), at_once):
        batch = layers[start : start + at_once]
        yield from zip(batch, results.states(batch).swapaxes(0, 1), strict=True)
