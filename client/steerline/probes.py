"""The linear probes behind `fit`. Whatever is fitted, scaling and thresholds too, sees only its training examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, svds
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from steerline.probing.record import HeldOut
from steerline_data.folds import Fold, held_out_predictions

_LOGISTIC_STEPS = 1000
_RIDGE_PENALTIES = np.logspace(-1, 6, 15)
# Leaving out one example at a time takes a dense square matrix, as wide as the examples or the features are few.
_WIDEST_SQUARE = 4096
_PENALTY_FOLDS = 3


@dataclass(frozen=True)
class LabelledStates:
    states: "NDArray[np.float64] | sparse.csr_matrix"
    """[examples, width]. An SAE's features are sparse, and stay so."""
    target: NDArray[np.bool_ | np.float64]
    """[examples]: booleans for two classes, or else numbers."""
    groups: NDArray[np.int64] | None = None
    """[examples], where the user named groups."""

    @property
    def has_classes(self) -> bool:
        return self.target.dtype == np.dtype(bool)

    @property
    def positive(self) -> NDArray[np.bool_]:
        """Which of two classes each example is in."""
        return self.target.astype(bool)

    def subset(self, chosen: NDArray[np.bool_]) -> "LabelledStates":
        groups = None if self.groups is None else self.groups[chosen]
        return LabelledStates(self.states[chosen], self.target[chosen], groups)


@dataclass(frozen=True)
class LinearProbe:
    weights: NDArray[np.float64]
    """[width]"""
    bias: float

    def predict(self, states: "NDArray[np.float64] | sparse.csr_matrix") -> NDArray[np.float64]:
        """Returns a number for each state: the target's value, or a margin that is above 0 for the positive class."""
        predicted: NDArray[np.float64] = states @ self.weights + self.bias
        return predicted


class ValidatedProbe(NamedTuple):
    """The probe from all examples, whose output is `scale * (state @ direction) + bias`."""

    direction: NDArray[np.float64]  # [width]
    scale: float
    bias: float
    held_out: HeldOut


def cross_validated(method: str, examples: LabelledStates, folds: Sequence[Fold]) -> ValidatedProbe:
    """Returns the probe from all examples, and the scores of their held-out predictions."""

    def predict(fold: Fold) -> NDArray[np.float64]:
        probe = _fit_probe(method, examples.subset(fold.train))
        return probe.predict(examples.states[fold.held_out])

    predicted = held_out_predictions(folds, predict)
    if examples.has_classes:
        accuracy = balanced_accuracy_score(examples.target, predicted > 0)
        auroc = mean_auroc(examples.positive, predicted, folds)
        held_out = HeldOut(score=accuracy, auroc=auroc, balanced_accuracy=accuracy)
    else:
        held_out = HeldOut(score=r2_score(examples.target, predicted), auroc=None, balanced_accuracy=None)

    probe = _fit_probe(method, examples)
    length = float(np.linalg.norm(probe.weights))
    unit = probe.weights / (length or 1)
    norm = abs(_move_per_unit_of_target(examples, unit))
    scale = length / norm if norm else 0.0
    return ValidatedProbe(direction=unit * norm, scale=scale, bias=probe.bias, held_out=held_out)


def _move_per_unit_of_target(examples: LabelledStates, unit: NDArray[np.float64]) -> float:
    """Returns how far the states move along `unit` from one class to the other, or for one unit of a number."""
    projections = examples.states @ unit
    if examples.has_classes:
        return float(projections[examples.positive].mean() - projections[~examples.positive].mean())
    return float(np.cov(projections, examples.target)[0, 1] / examples.target.var(ddof=1))


def mean_auroc(positive: NDArray[np.bool_], margins: NDArray[np.float64], folds: Sequence[Fold]) -> float | None:
    """Averages over the folds that hold out both classes. They are not pooled, since their margins differ in scale."""
    aurocs = [
        roc_auc_score(positive[fold.held_out], margins[fold.held_out])
        for fold in folds
        if len(set(positive[fold.held_out])) == 2
    ]
    return float(np.mean(aurocs)) if aurocs else None


def _fit_probe(method: str, examples: LabelledStates) -> LinearProbe:
    states = examples.states
    varying_columns = (states.max(axis=0) != states.min(axis=0)).sum()  # a sparse matrix has no `any`
    if varying_columns == 0:  # as in the embedding of one and the same last token
        bias = 0.0 if examples.has_classes else float(examples.target.mean())
        return LinearProbe(np.zeros(states.shape[1]), bias)
    return METHODS[method](examples)


def mean_state(states: "NDArray[np.float64] | sparse.csr_matrix") -> NDArray[np.float64]:
    """Returns the mean [width] of the states [examples, width]."""
    return np.asarray(states.mean(axis=0)).ravel()


def _mean_difference(examples: LabelledStates) -> LinearProbe:
    states, positive = examples.states, examples.positive
    difference = mean_state(states[positive]) - mean_state(states[~positive])
    return _threshold_at_midpoint(difference / (np.linalg.norm(difference) or 1), examples)


def _first_component(examples: LabelledStates) -> LinearProbe:
    """Takes the first principal component. Where every group has both classes, each group is centred first."""
    states = examples.states
    count, width = states.shape
    if width == 1:
        return _threshold_at_midpoint(np.ones(1), examples)
    groups = examples.groups
    if groups is None or set(groups[examples.positive]) != set(groups[~examples.positive]):
        groups = np.zeros(count, np.int64)  # all are one group, and so are centred together
    _, group_of_example, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    membership = sparse.csr_matrix((np.ones(count), (np.arange(count), group_of_example)))  # [examples, groups]
    means = sparse.diags(1 / sizes) @ membership.T @ states  # [groups, width]
    if sparse.issparse(states):
        # The centred states would be dense, so they are only ever multiplied by.
        centred = aslinearoperator(states) - aslinearoperator(membership) @ aslinearoperator(means)
        _, _, [component] = svds(centred, k=1, random_state=0)
    else:
        [component] = PCA(1, random_state=0).fit(states - means[group_of_example]).components_
    return _threshold_at_midpoint(component, examples)


def _threshold_at_midpoint(unit: NDArray[np.float64], examples: LabelledStates) -> LinearProbe:
    """Returns the probe that gives the distance along `unit` from between the classes' means, toward the positive."""
    positive_mean = mean_state(examples.states[examples.positive]) @ unit
    negative_mean = mean_state(examples.states[~examples.positive]) @ unit
    sign = -1 if positive_mean < negative_mean else 1
    return LinearProbe(sign * unit, -sign * float(positive_mean + negative_mean) / 2)


def _logistic(examples: LabelledStates) -> LinearProbe:
    model = LogisticRegression(class_weight="balanced", max_iter=_LOGISTIC_STEPS)
    return _fit_to_features(model, examples) if sparse.issparse(examples.states) else _fit_to_z_scores(model, examples)


def _ridge(examples: LabelledStates) -> LinearProbe:
    if not sparse.issparse(examples.states):
        return _fit_to_z_scores(RidgeCV(_RIDGE_PENALTIES), examples)
    # Either way, groups are not kept together. That bears only on the penalty: held-out scores have their own folds.
    folds = None  # which leaves out one example at a time
    if min(examples.states.shape) > _WIDEST_SQUARE:
        folds = KFold(_PENALTY_FOLDS, shuffle=True, random_state=0)
    return _fit_to_features(RidgeCV(_RIDGE_PENALTIES, cv=folds), examples)


def _fit_to_z_scores(model: LogisticRegression | RidgeCV, examples: LabelledStates) -> LinearProbe:
    """Fits `model` to the standardised states, and returns it as a probe of the states as they are."""
    scaler = StandardScaler().fit(examples.states)
    model.fit(scaler.transform(examples.states), examples.target)
    weights = model.coef_.ravel() / scaler.scale_
    [intercept] = np.ravel(model.intercept_)
    return LinearProbe(weights, float(intercept - weights @ scaler.mean_))


def _fit_to_features(model: LogisticRegression | RidgeCV, examples: LabelledStates) -> LinearProbe:
    """Fits `model` to an SAE's features, all divided by one typical activation, and returns it as a probe of them.

    Standardised each by itself, a feature that was active once would be huge there. Thousands of those would tell the
    training examples apart, and drown the few features that hold on others.
    """
    typical = np.sqrt(np.mean(np.square(examples.states.data)))  # of the active features
    model.fit(examples.states / typical, examples.target)
    [intercept] = np.ravel(model.intercept_)
    return LinearProbe(model.coef_.ravel() / typical, float(intercept))


METHODS: dict[str, Callable[[LabelledStates], LinearProbe]] = {
    "mean": _mean_difference,
    "pca": _first_component,
    "logistic": _logistic,
    "ridge": _ridge,
}
