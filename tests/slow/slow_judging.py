"""The default judge's agreement with the labelled replies of benchmarks/judges, on the real models."""

import numpy as np

import steerline as sl
from judges.labelled import MODEL, agreement, read_labelled


def test_the_default_judge_agrees_with_the_labels():
    labelled = read_labelled()
    trait = np.zeros(len(labelled.replies))
    fluency = np.zeros(len(labelled.replies))
    with sl.launch(MODEL) as model:
        for description, places in labelled.places_by_description().items():
            questions, texts = zip(*(labelled.replies[place] for place in places), strict=True)
            table = model.judge(texts, description, questions=questions)
            trait[places] = table["trait"]
            fluency[places] = table["fluency"]

    found = agreement(labelled, trait, among=labelled.fluent)
    assert found.auroc > 0.9
    assert found.accuracy > 0.85
    passed = fluency >= 0.5
    assert np.mean(passed == labelled.fluent) > 0.83
    assert passed[labelled.fluent & labelled.shows].mean() > 0.8  # a style is no fault
    assert np.mean((passed & (trait >= 0.5))[labelled.impossible]) < 0.1
