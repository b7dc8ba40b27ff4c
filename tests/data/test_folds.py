"""The cross-validation that `fit`, `extract`, `calibrate` and a study share."""

import subprocess
import sys

import numpy as np
import pytest

from steerline_data.folds import assign_folds, held_out_predictions, linked_groups, split_by_fold, split_by_group


def test_examples_are_linked_through_the_keys_of_others():
    assert linked_groups(["ab", "cd", "bc", "ef"]).tolist() == [0, 0, 0, 1]


def test_a_seed_gives_the_folds_that_stored_runs_have():
    assert assign_folds(["ab", "cd", "bc", "e", "f", "g", "h", "hi"], 3, seed=0).tolist() == [0, 0, 0, 1, 2, 2, 1, 1]


@pytest.mark.parametrize("labels", [[2, 0, 1, 0, 2, 2], [-1, 7, 7, -1, 3, 3]])
def test_each_example_is_predicted_by_the_fold_that_trains_on_all_other_labels(labels):
    labels = np.array(labels)
    values = 10 ** np.arange(6)

    def predict(fold):
        return values[fold.held_out] + 2 * values[fold.train].sum()

    expected = [value + 2 * values[labels != label].sum() for value, label in zip(values, labels, strict=True)]
    assert held_out_predictions(split_by_fold(labels), predict).tolist() == expected


@pytest.mark.parametrize("dtype", [bool, float])
def test_a_group_is_held_out_whole_and_once(dtype):
    groups = np.arange(12).repeat(3)
    folds = split_by_group((groups % 2).astype(dtype), groups, 3, seed=0)
    assert sum(fold.held_out for fold in folds).tolist() == [1] * 36
    for fold in folds:
        assert set(groups[fold.train]).isdisjoint(groups[fold.held_out])


def test_importing_the_sdk_does_not_import_scikit_learn():
    code = "import sys, steerline, steerline_data.folds; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
