"""How often the study says yes in made-up models whose truth is known. Run with -rP to see each rate."""

from collections import Counter
from dataclasses import replace

import pytest

from steerline_analysis.study.data import load_study
from support.planted import LOOK_ALIKES, NO_EFFECT, REAL, findings_of, verdicts, write_study

SEEDS = range(100, 140)
DECOYS = LOOK_ALIKES | NO_EFFECT


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(write_study(tmp_path_factory.mktemp("study"), pairs=80, families=20))


def supported(world, study, claims):
    """Returns, for each claim, the share of the seeds under which the study supports it."""
    runs = [verdicts(findings_of(replace(world, seed=seed), study)) for seed in SEEDS]
    for claim in claims:
        print(f"claim {claim}: {dict(Counter(run[claim] for run in runs))}")
    return [sum(run[claim] == "supported" for run in runs) / len(runs) for claim in claims]


def test_a_real_mechanism_is_supported(study):
    assert min(supported(REAL, study, (3, 5, 7, 9, 10, 11))) >= 0.8


@pytest.mark.parametrize("name", DECOYS)
def test_a_false_claim_is_supported_no_more_often_than_the_level(study, name):
    decoy = DECOYS[name]
    assert max(supported(decoy.world, study, decoy.false_claims)) <= 0.05
