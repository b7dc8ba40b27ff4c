"""The whole analysis finds what was planted, and nothing else."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from planted import World, findings_of, verdicts, write_study

from steerline_analysis.overrides import as_published
from steerline_analysis.study import load_study
from steerline_data.errors import SteerlineError


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(write_study(tmp_path_factory.mktemp("study"), pairs=80, families=20))


@pytest.fixture(scope="module")
def additive(study):
    return findings_of(World(), study)


def published(study):
    return replace(study, spec=as_published(study.spec, World.name))


def test_planted_directions_and_weights_are_recovered_and_beat_their_nulls(additive):
    for name in ("fire", "spark", "fuel", "hue", "spark.pure"):
        assert (additive.directions[name] * World().axis(name.removesuffix(".pure"))).sum(axis=1).min() > 0.95
    betas = additive.summary["weights"]["beta"]
    for name, planted in {"spark": 0.6, "fuel": 0.8, "hue": 0}.items():
        assert betas[name]["value"] == pytest.approx(planted, abs=0.06)
    assert max(betas["spark"]["p_null"], betas["fuel"]["p_null"]) <= 0.025 < betas["hue"]["p_null"]
    assert [verdicts(additive)[claim] for claim in (1, 2, 3, 4, 5, 7, 9)] == ["supported"] * 7


def test_planted_steering_is_found_at_its_layer_and_size(additive):
    steering = additive.summary["steering"]
    assert (steering["best_layer"], steering["zone"]) == (2, [2, 3])
    assert additive.summary["answers"]["steering"].startswith("Yes, at layer 2")
    shifts = additive.tables["steering"].filter(concept="fuel", layer=2)
    assert shifts["intervention"].to_list() == ["amplify", "suppress", "knockout"]
    assert np.allclose(shifts["delta"], [2 * 0.15, -2 * 0.15, -2 * 0.1], rtol=0.15)
    dose = additive.tables["dose"].filter(concept="fuel")
    assert np.allclose(dose["delta"] / dose["alpha"], 2, rtol=0.2)


def test_the_layer_is_chosen_and_tested_on_different_families(study, additive):
    choosing = set(additive.tables["vignettes"].filter(half="choose")["family"])

    class OnlyWhenChoosing(World):
        def _responsiveness(self, job):
            return np.array([float(prompt.id.split(":")[0] in choosing) for prompt in job.prompts])

    findings = findings_of(OnlyWhenChoosing(), study)
    assert findings.summary["steering"]["best_layer"] == 2
    assert findings.tables["held_out"]["delta"].abs().max() < 0.02
    assert verdicts(findings)[7] != "supported"


def test_an_interaction_is_found_where_it_is_planted_and_not_in_an_additive_world(study, additive):
    def intervals(findings):
        weights = findings.summary["weights"]
        return [(found["low"], found["high"]) for found in (weights["products"][0], weights["interactions"][0])]

    assert all(low < 0 < high for low, high in intervals(additive))
    product, contrast = intervals(findings_of(World(interaction=0.5), study))
    planted = 0.5 / np.sqrt(0.6**2 + 0.8**2 + 0.5**2)
    assert np.allclose(product, planted, atol=0.05)
    assert np.allclose(contrast, 4 * planted, atol=0.2)


def test_a_planted_trend_and_asymmetry_are_supported_and_their_opposites_are_not(study):
    class Lopsided(World):
        def _gain(self, job, name):
            return super()._gain(job, name) * (1.5 if (name == "fuel") == ("amplify" in job.name) else 1)

    weights = {"spark": [1, 1, 0.9, 0.4], "fuel": [0.5, 0.5, 0.6, 1]}
    world = Lopsided(weights=weights)
    assert [verdicts(findings_of(world, study))[claim] for claim in (6, 8)] == ["supported"] * 2
    swapped = study.spec.theory.model_copy(update={"trigger": "fuel", "amplifier": "spark"})
    opposite = replace(study, spec=study.spec.model_copy(update={"theory": swapped}))
    assert [verdicts(findings_of(world, opposite))[claim] for claim in (6, 8)] == ["not supported"] * 2


def test_a_placebo_that_steers_disqualifies_its_layer_except_as_published(study):
    world = World(gains={"spark": [0, 0, 3, 1], "fuel": [0, 0, 3, 1], "hue": [0, 0, -5, 0]})
    ours, theirs = findings_of(world, study), findings_of(world, published(study))
    assert not ours.tables["layer_choice"].filter(layer=2)["qualifies"].item()
    assert (ours.summary["steering"]["best_layer"], verdicts(ours)[7]) == (3, "supported")
    assert (theirs.summary["steering"]["best_layer"], verdicts(theirs)[7]) == (2, "not supported")


def test_no_layer_may_qualify_and_a_placebo_may_have_weight(study):
    world = World(weights={"spark": [1] * 4, "fuel": [1] * 4, "hue": [1] * 4}, gains={"hue": [3] * 4})
    findings = findings_of(world, study)
    assert findings.summary["steering"]["best_layer"] is None
    assert findings.summary["answers"]["layers"].endswith("from layer 0; no layer qualifies for steering.")
    assert [verdicts(findings)[claim] for claim in (4, 7, 9)] == ["not supported", "not supported", "inconclusive"]


def test_a_degenerate_layer_is_neither_fitted_nor_steered_and_is_reported(study):
    class BlankAtFirst(World):
        def _states(self, job):
            states = super()._states(job)
            states[:, 0] = 1
            return states

    findings = findings_of(BlankAtFirst(), study)
    assert findings.tables["regression"].drop_nulls("beta")["layer"].unique().to_list() == [1, 2, 3]
    assert findings.tables["steering"]["layer"].unique().to_list() == [1, 2, 3]
    assert findings.summary["findings"]["cautions"] == ["Left out as degenerate (constant or collinear): layers 0."]
    assert verdicts(findings)[7] == "supported"


def test_a_fit_that_any_directions_would_give_is_not_taken_for_evidence(study):
    findings = findings_of(World(scenery=0), study)
    assert findings.summary["weights"]["r2"]["value"] > 0.95
    assert verdicts(findings)[3] == "inconclusive"


@pytest.mark.parametrize(
    ("world", "claims"),
    [
        (World(signal=0), range(1, 10)),
        (World(weights={}, gains={}), (3, 5, 6, 7, 8, 9)),
        (World(), (6, 8)),
    ],
    ids=["noise", "readable but unrelated", "no trend and no asymmetry"],
)
def test_with_no_effect_planted_supported_stays_within_the_level(tmp_path, world, claims):
    study = load_study(write_study(tmp_path, pairs=30, families=20, placebos=()))
    runs = [verdicts(findings_of(replace(world, seed=seed), study)) for seed in range(20)]
    supported = Counter(claim for run in runs for claim in claims if run[claim] == "supported")
    assert max(supported.values(), default=0) <= 0.05 * len(runs), supported


def test_under_ten_families_only_the_claims_about_pairs_get_a_verdict(study):
    findings = findings_of(World(), replace(study, families=study.families[:9]))
    assert list(verdicts(findings).values()) == ["supported"] * 2 + ["inconclusive"] * 7


def test_a_model_that_ignores_the_reversed_scale_is_said_to(study, additive):
    assert "4 of those 4 pushes keep their meaning." in additive.summary["findings"]["steering"][-1]
    said = findings_of(World(follows_scale=False), study).summary["findings"]["steering"][-1]
    assert "0 of those 4" in said
    assert "does not follow" in said


def test_as_published_uses_the_papers_settings_and_the_familys_alpha(study):
    findings = findings_of(World(), published(study))
    settings = findings.summary["settings"]
    assert (settings["filter"], settings["sets"], settings["best_layer"]) == ("strict", "fixed", "largest")
    assert settings["dose"] == {"scale": "absolute", "alpha": 0.3, "positions": "last"}
    # Ratings are near 1.6, 2.2 and 2.8: at 2.5, the six cells without both factors are low, and the other two high.
    assert (findings.summary["rating"]["low_set"], findings.summary["rating"]["high_set"]) == (6 * 20, 2 * 20)
    assert as_published(study.spec, "org/An-OTHER-7B").settings.dose.alpha == 3000
    with pytest.raises(SteerlineError, match="Give --alpha"):
        as_published(study.spec, "/home/other/unknown")


@pytest.mark.parametrize(
    ("world", "message"),
    [
        (World(floor=3), r"low set is empty: 120 vignettes have truth <= 2, and 0 of them .* settings\.sets"),
        (World(floor=1), r"high set is empty: 40 vignettes have truth >= 5, and 0 of them"),
        (World(lean=50), r"`strict` filter keeps 0 of 80 pairs of fire.*settings\.filter"),
    ],
)
def test_an_empty_set_stops_the_published_method_with_its_counts_but_not_the_default(study, world, message):
    with pytest.raises(SteerlineError, match=message):
        findings_of(world, published(study))
    assert verdicts(findings_of(world, study))[7] == "supported"


def test_three_factors_are_crossed_weighed_and_paired(tmp_path):
    weights = {"spark": [1] * 4, "fuel": [2] * 4, "air": [2] * 4}
    world = World(weights=weights, gains={name: [0, 0, 2, 1] for name in weights})
    summary = findings_of(world, write_study(tmp_path, pairs=80, families=10, factors=tuple(weights))).summary
    assert summary["vignettes"] == 10 * 2**4
    assert [summary["weights"]["beta"][name]["value"] for name in weights] == pytest.approx(
        [1 / 3, 2 / 3, 2 / 3], abs=0.07
    )
    assert len(summary["weights"]["products"]) == 3
