"""The linear probes behind `fit`. Whatever is fitted, scaling and thresholds too, sees only its training examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from steerline_data.folds import Fold, held_out_predictions

_LOGISTIC_STEPS = 1000
_RIDGE_PENALTIES = np.logspace(-1, 6, 15)


@dataclass(frozen=True)
class LabelledStates:
    states: NDArray[np.float64]
    """[examples, width]"""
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

    def predict(self, states: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns a number for each state: the target's value, or a margin that is above 0 for the positive class."""
        return states @ self.weights + self.bias


class ProbeScores(TypedDict):
    """The columns of `Fitted.scores` that follow the layer and the head."""

    metric: str
    score: float
    auroc: float | None
    norm: float


def cross_validated(
    method: str, examples: LabelledStates, folds: Sequence[Fold]
) -> tuple[NDArray[np.float64], ProbeScores]:
    """Returns the direction [width] from all examples, and the scores of their held-out predictions."""

    def predict(fold: Fold) -> NDArray[np.float64]:
        probe = _fit_probe(method, examples.subset(fold.train))
        return probe.predict(examples.states[fold.held_out])

    predicted = held_out_predictions(folds, predict)
    weights = _fit_probe(method, examples).weights
    unit = weights / (np.linalg.norm(weights) or 1)
    norm = abs(_move_per_unit_of_target(examples, unit))
    if examples.has_classes:
        accuracy = balanced_accuracy_score(examples.target, predicted > 0)
        auroc = _mean_auroc(examples.positive, predicted, folds)
        scores = ProbeScores(metric="balanced accuracy", score=accuracy, auroc=auroc, norm=norm)
    else:
        scores = ProbeScores(metric="r2", score=r2_score(examples.target, predicted), auroc=None, norm=norm)
    return unit * norm, scores


def _move_per_unit_of_target(examples: LabelledStates, unit: NDArray[np.float64]) -> float:
    """Returns how far the states move along `unit` from one class to the other, or for one unit of a number."""
    projections = examples.states @ unit
    if examples.has_classes:
        return float(projections[examples.positive].mean() - projections[~examples.positive].mean())
    return float(np.cov(projections, examples.target)[0, 1] / examples.target.var(ddof=1))


def _mean_auroc(positive: NDArray[np.bool_], margins: NDArray[np.float64], folds: Sequence[Fold]) -> float | None:
    """Averages over the folds that hold out both classes. They are not pooled, since their margins differ in scale."""
    aurocs = [
        roc_auc_score(positive[fold.held_out], margins[fold.held_out])
        for fold in folds
        if len(set(positive[fold.held_out])) == 2
    ]
    return float(np.mean(aurocs)) if aurocs else None


def _fit_probe(method: str, examples: LabelledStates) -> LinearProbe:
    states = examples.states
    if (states == states[0]).all():  # as the embedding of one and the same last token is
        bias = 0.0 if examples.has_classes else float(examples.target.mean())
        return LinearProbe(np.zeros(states.shape[1]), bias)
    return METHODS[method](examples)


def _mean_difference(examples: LabelledStates) -> LinearProbe:
    states, positive = examples.states, examples.positive
    difference = states[positive].mean(axis=0) - states[~positive].mean(axis=0)
    return _threshold_at_midpoint(difference, examples)


def _first_component(examples: LabelledStates) -> LinearProbe:
    """Takes the first principal component. Where every group has both classes, each group is centred first."""
    states = examples.states
    groups = examples.groups
    if groups is not None and set(groups[examples.positive]) == set(groups[~examples.positive]):
        _, group_of_example, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), states.shape[1]))  # [groups, width]
        np.add.at(sums, group_of_example, states)
        means = sums / sizes[:, None]
        states = states - means[group_of_example]
    [component] = PCA(1, random_state=0).fit(states).components_
    return _threshold_at_midpoint(component, examples)


def _threshold_at_midpoint(direction: NDArray[np.float64], examples: LabelledStates) -> LinearProbe:
    """Returns the probe that points along `direction` to the positive class, and is 0 between the classes' means."""
    positive_mean = examples.states[examples.positive].mean(axis=0) @ direction
    negative_mean = examples.states[~examples.positive].mean(axis=0) @ direction
    sign = -1 if positive_mean < negative_mean else 1
    return LinearProbe(sign * direction, -sign * (positive_mean + negative_mean) / 2)


def _logistic(examples: LabelledStates) -> LinearProbe:
    return _fit_to_z_scores(LogisticRegression(class_weight="balanced", max_iter=_LOGISTIC_STEPS), examples)


def _ridge(examples: LabelledStates) -> LinearProbe:
    return _fit_to_z_scores(RidgeCV(_RIDGE_PENALTIES), examples)


def _fit_to_z_scores(model: LogisticRegression | RidgeCV, examples: LabelledStates) -> LinearProbe:
    """Fits `model` to the standardised states, and returns it as a probe of the states as they are."""
    scaler = StandardScaler().fit(examples.states)
    model.fit(scaler.transform(examples.states), examples.target)
    weights = model.coef_.ravel() / scaler.scale_
    [intercept] = np.ravel(model.intercept_)
    return LinearProbe(weights, float(intercept - weights @ scaler.mean_))


METHODS: dict[str, Callable[[LabelledStates], LinearProbe]] = {
    "mean": _mean_difference,
    "pca": _first_component,
    "logistic": _logistic,
    "ridge": _ridge,
}
