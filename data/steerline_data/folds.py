"""Cross-validation, for `fit`, `extract`, `calibrate` and a study's phase I.

An example is whatever is held out whole: a pair, a prompt or a state. There are two ways to deal examples into folds:

- `assign_folds` looks at no label, and gives each example's fold as a number, which `split_by_fold` takes.
- `split_by_group` leaves the dealing to scikit-learn, and keeps two classes in proportion.

`held_out_predictions` then runs a model over the folds of either. scikit-learn is slow to import, so only the functions
that use it import it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError

Predicted = TypeVar("Predicted", bound=np.generic)


@dataclass(frozen=True)
class Fold:
    """One round of cross-validation. Each example is held out in exactly one."""

    number: int
    """Its place among the folds, from 0."""
    train: NDArray[np.bool_]
    """[examples]"""
    held_out: NDArray[np.bool_]
    """[examples]"""


def linked_groups(examples: Sequence[Iterable[Hashable]]) -> NDArray[np.int64]:
    """Returns each example's group, counted from 0, given each example's keys.

    Examples that share a key, directly or through others, share a group: ab, cd, bc and ef give 0, 0, 0 and 1.
    """
    parent = list(range(len(examples)))  # a union-find forest, in which each group is a tree

    def root(example: int) -> int:
        while parent[example] != example:
            parent[example] = parent[parent[example]]
            example = parent[example]
        return example

    first_with_key: dict[Hashable, int] = {}
    for example, keys in enumerate(examples):
        for key in keys:
            first = first_with_key.setdefault(key, example)
            parent[root(example)] = root(first)
    roots = [root(example) for example in range(len(examples))]
    return np.unique_inverse(roots).inverse_indices


def assign_folds(examples: Sequence[Iterable[Hashable]], count: int, seed: int) -> NDArray[np.int64]:
    """Returns each example's fold, from 0 to `count` - 1. Examples in one of the `linked_groups` share a fold.

    The largest group goes first, each to the emptiest fold, and the seed orders groups of equal size. scikit-learn's
    `GroupKFold` either evens the folds out or takes a seed, but not both.
    """
    group_of_example = linked_groups(examples)
    group_sizes = np.bincount(group_of_example)
    groups = len(group_sizes)
    if groups < count:
        raise SteerlineError(f"{count} folds need {count} or more examples that share no text, and there are {groups}")
    shuffled = np.random.default_rng(seed).permutation(groups)
    fold_of_group = np.empty(groups, np.int64)
    fold_sizes = np.zeros(count, np.int64)
    for group in sorted(shuffled, key=lambda group: -group_sizes[group]):
        emptiest = fold_sizes.argmin()
        fold_of_group[group] = emptiest
        fold_sizes[emptiest] += group_sizes[group]
    return fold_of_group[group_of_example]


def split_by_fold(fold_of_example: NDArray[np.integer]) -> list[Fold]:
    """Returns a fold for each distinct value of `fold_of_example` [examples], which must have two or more."""
    from sklearn.model_selection import LeaveOneGroupOut

    splits = LeaveOneGroupOut().split(fold_of_example, groups=fold_of_example)
    return _as_folds(splits, len(fold_of_example))


def split_by_group(target: NDArray[np.generic], groups: NDArray[np.int64], count: int, seed: int) -> list[Fold]:
    """Returns `count` folds that keep each group whole. Both arrays are [examples]; a boolean target is stratified."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    if isinstance(count, bool) or not isinstance(count, int) or count < 2:
        raise SteerlineError(f"folds must be a whole number from 2, not {count!r}")
    if target.dtype == bool:
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        available = min(len(set(groups[target == side])) for side in (True, False))
        needed = "groups of distinct prompts on each side"
    else:
        splitter = GroupKFold(count, shuffle=True, random_state=seed)
        available = len(set(groups))
        needed = "groups of distinct prompts"
    if available < count:
        raise SteerlineError(
            f"{count} folds need {count} or more {needed}, and there are {available}; give more prompts, or fewer folds"
        )
    folds = _as_folds(splitter.split(target, target, groups), len(target))
    if not target_varies_in_training(target, folds):
        raise SteerlineError("a fold would be fitted to one value of the target alone; give more groups")
    return folds


def target_varies_in_training(target: NDArray[np.generic], folds: Iterable[Fold]) -> bool:
    """Returns whether every fold trains on two or more values of `target` [examples]."""
    return all(len(set(target[fold.train])) > 1 for fold in folds)


def held_out_predictions(folds: Sequence[Fold], predict: Callable[[Fold], NDArray[Predicted]]) -> NDArray[Predicted]:
    """Returns each example's prediction [examples, ...], from the fold that holds it out.

    `predict` fits a model to a fold's training examples, and returns its predictions [held-out examples, ...].
    """
    by_fold = np.concatenate([predict(fold) for fold in folds])
    examples = np.concatenate([np.flatnonzero(fold.held_out) for fold in folds])
    predictions = np.empty_like(by_fold, order="C")
    predictions[examples] = by_fold
    return predictions


def _as_folds(splits: Iterable[tuple[NDArray[np.intp], NDArray[np.intp]]], examples: int) -> list[Fold]:
    """Turns a splitter's indices of training and held-out examples into masks."""
    every_example = np.arange(examples)
    return [
        Fold(number, train=np.isin(every_example, train), held_out=np.isin(every_example, held_out))
        for number, (train, held_out) in enumerate(splits)
    ]
