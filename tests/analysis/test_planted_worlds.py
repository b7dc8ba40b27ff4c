"""The whole analysis finds what was planted, and nothing else."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from steerline_analysis.study.data import load_study
from steerline_analysis.study.overrides import as_published
from steerline_analysis.summary_fields import StudySummary
from steerline_data.errors import SteerlineError
from support.declared_keys import assert_has_declared_keys
from support.planted import LOOK_ALIKES, NO_EFFECT, REAL, World, family_of, findings_of, verdicts, write_study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(write_study(tmp_path_factory.mktemp("study"), pairs=80, families=20))


@pytest.fixture(scope="module")
def additive(study):
    return findings_of(World(), study)


@pytest.fixture(scope="module")
def uncontrolled(study):
    return with_spec(study, control_questions=[], matched_placebos=[])


def with_spec(study, **changes):
    return replace(study, spec=study.spec.model_copy(update=changes))


def claim_of(findings, number):
    return findings.summary["claims"][number - 1]


def verdicts_on(findings, *numbers):
    return [claim_of(findings, number)["verdict"] for number in numbers]


def published(study):
    return replace(study, spec=as_published(study.spec, World.name))


def test_the_summary_of_two_factors_and_a_theory_has_the_keys_that_its_type_declares(additive):
    assert additive.summary["weights"]["trend"] is not None
    assert_has_declared_keys(additive.summary, StudySummary)


def test_planted_directions_and_weights_are_recovered_and_beat_their_nulls(additive):
    for name in ("fire", "spark", "fuel", "hue", "spark.pure"):
        cosines = (additive.directions[name] * World().axis(name.removesuffix(".pure"))).sum(axis=1)
        assert cosines.min() > 0.95
    betas = additive.summary["weights"]["beta"]
    for name, planted in {"spark": 0.6, "fuel": 0.8, "hue": 0}.items():
        assert betas[name]["value"] == pytest.approx(planted, abs=0.06)
    assert max(betas["spark"]["p_null"], betas["fuel"]["p_null"]) <= 0.025 < betas["hue"]["p_null"]
    assert verdicts_on(additive, 1, 2, 3, 4, 5, 7, 9) == ["supported"] * 7


def test_planted_steering_is_found_at_its_layer_and_size(additive):
    steering = additive.summary["steering"]
    assert (steering["best_layer"], steering["zone"]) == (2, [2, 3])
    shifts = additive.tables["steering"].filter(concept="fuel", layer=2)
    assert shifts["intervention"].to_list() == ["amplify", "suppress", "knockout"]
    assert np.allclose(shifts["delta"], [2 * 0.15, -2 * 0.15, -2 * 0.1], rtol=0.15)
    dose = additive.tables["dose"].filter(concept="fuel")
    assert np.allclose(dose["delta"] / dose["alpha"], 2, rtol=0.2)


def test_the_layer_is_chosen_and_tested_on_different_families(study, additive):
    choosing = set(additive.tables["vignettes"].filter(half="choose")["family"])

    class OnlyWhenChoosing(World):
        def _responsiveness(self, job):
            return np.array([float(family_of(prompt) in choosing) for prompt in job.prompts])

    findings = findings_of(OnlyWhenChoosing(), study)
    assert findings.summary["steering"]["best_layer"] == 2
    assert findings.tables["held_out"]["delta"].abs().max() < 0.02
    assert verdicts(findings)[7] != "supported"


def test_an_interaction_is_found_where_it_is_planted_and_not_in_an_additive_world(study, additive):
    def intervals(findings):
        weights = findings.summary["weights"]
        estimates = [weights["products"][0], weights["interactions"][0]]
        return [(estimate["low"], estimate["high"]) for estimate in estimates]

    assert all(low < 0 < high for low, high in intervals(additive))
    product, contrast = intervals(findings_of(World(interaction=0.5), study))
    planted = 0.5 / np.sqrt(0.6**2 + 0.8**2 + 0.5**2)
    assert np.allclose(product, planted, atol=0.05)
    assert np.allclose(contrast, 4 * planted, atol=0.2)


def test_a_planted_trend_and_asymmetry_are_supported_and_their_opposites_are_not(study):
    class Lopsided(World):
        def _gain(self, name, sign):
            stronger = "fuel" if sign > 0 else "spark"
            gain = super()._gain(name, sign)
            return 1.5 * gain if name == stronger else gain

    weights = {"spark": [1, 1, 0.9, 0.4], "fuel": [0.5, 0.5, 0.6, 1]}
    world = Lopsided(weights=weights)
    assert verdicts_on(findings_of(world, study), 6, 8) == ["supported"] * 2
    swapped = study.spec.theory.model_copy(update={"trigger": "fuel", "amplifier": "spark"})
    opposite = with_spec(study, theory=swapped)
    assert verdicts_on(findings_of(world, opposite), 6, 8) == ["not supported"] * 2


def test_a_placebo_that_steers_disqualifies_its_layer_except_as_published(study):
    world = World(gains={"spark": [0, 0, 3, 1], "fuel": [0, 0, 3, 1], "hue": [0, 0, -5, 0]})
    ours, theirs = findings_of(world, study), findings_of(world, published(study))
    assert not ours.tables["layer_choice"].filter(layer=2)["qualifies"].item()
    assert (ours.summary["steering"]["best_layer"], verdicts(ours)[7]) == (3, "supported")
    assert (theirs.summary["steering"]["best_layer"], verdicts(theirs)[7]) == (2, "not supported")


def test_no_layer_may_qualify_and_a_placebo_may_have_weight(study):
    weights = {"spark": [1] * 4, "fuel": [1] * 4, "hue": [1] * 4}
    world = World(weights=weights, rated=tuple(weights), gains={"hue": [3] * 4})
    findings = findings_of(world, study)
    assert findings.summary["steering"]["best_layer"] is None
    assert findings.summary["findings"]["layers"][0].startswith("No layer qualifies for steering")
    assert verdicts_on(findings, 4, 7, 9) == ["not supported", "not supported", "inconclusive"]


def test_a_layer_needs_an_effect_of_some_size_except_in_a_run_of_an_earlier_format(study):
    world = World(gains=dict.fromkeys(("spark", "fuel"), (0, 0, 0.25, 0)))  # 0.25 * 0.15 is under 0.05 of a point
    lax = with_spec(study, bounds=study.spec.bounds.model_copy(update={"least_effect": 0.02}))
    runs = [findings_of(world, study), findings_of(world, lax), findings_of(world, study, format_version=2)]
    assert [findings.summary["steering"]["best_layer"] for findings in runs] == [None, 2, 2]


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


@pytest.mark.parametrize("name", NO_EFFECT | LOOK_ALIKES)
def test_neither_noise_nor_a_look_alike_is_supported(study, name):
    """tests/slow/slow_planted_rates.py has the rates over many seeds."""
    decoy = (NO_EFFECT | LOOK_ALIKES)[name]
    for seed in (1, 2):
        verdict = verdicts(findings_of(replace(decoy.world, seed=seed), study))
        assert [claim for claim in decoy.false_claims if verdict[claim] == "supported"] == []


@pytest.mark.parametrize("seed", [1, 2])
def test_a_real_mechanism_is_supported_beside_a_push_that_raises_any_rating(study, seed):
    findings = findings_of(replace(REAL, seed=seed), study)
    assert verdicts_on(findings, 3, 5, 7, 9, 10, 11) == ["supported"] * 6
    assert findings.summary["steering"]["best_layer"] == 2
    assert any("steers fire itself" in sentence for sentence in findings.summary["conclusions"]["can"])


def test_a_push_that_raises_any_rating_is_caught_by_the_matched_placebos_and_passes_without_them(study, uncontrolled):
    world = LOOK_ALIKES["a direction that raises every rating"].world
    findings = findings_of(world, study)
    steering = findings.summary["steering"]
    table = findings.tables["specificity"]
    assert (steering["best_layer"], verdicts(findings)[7]) == (None, "not supported")
    assert table["layer"].unique().to_list() == [steering["tested_layer"]]
    assert findings.tables["manipulation"]["layer"].drop_nulls().unique().to_list() == [steering["tested_layer"]]
    assert f"layer {steering['tested_layer']}, which came closest" in findings.summary["findings"]["layers"][0]
    pushed = dict(table.filter(intervention="amplify", question="fire")["concept", "delta"].iter_rows())
    assert pushed["size"] > pushed["spark"] > 0.1

    claim = claim_of(findings_of(world, uncontrolled), 7)
    assert {check["outcome"] for check in claim["checks"]} == {"holds"}
    assert claim["verdict"] == "inconclusive"
    assert "2 of `kind: unrelated` to `control_questions`" in claim["why"][0]


@pytest.mark.parametrize("pliancy", [{"hunger": 1.3}, {"sleep": -1.3}, {"calm": 1.3}], ids=str)
def test_a_control_question_that_moves_further_disqualifies_a_layer_and_fails_the_claim(study, pliancy):
    loose = dict.fromkeys(("spark", "fuel"), (0, 0, 4, 0))
    world = World(gains=dict.fromkeys(loose, (0, 0, 0, 1)), any_rating=loose, pliancy=World().pliancy | pliancy)
    ours, theirs = findings_of(world, study), findings_of(world, published(study))
    assert ours.tables["layer_choice"].filter(layer=2)["margin"].item() == pytest.approx(-0.3 * 4 * 0.15, abs=0.05)
    assert (ours.summary["steering"]["best_layer"], verdicts(ours)[7]) == (3, "supported")
    assert theirs.summary["steering"]["best_layer"] == 2
    [question] = pliancy
    for claim in (claim_of(theirs, 7), claim_of(theirs, 9)):
        failed = [check["text"] for check in claim["checks"] if check["outcome"] == "fails"]
        assert claim["verdict"] == "not supported"
        assert all(f"margin over {question}" in text for text in failed)


def test_the_specificity_table_has_the_planted_shifts_of_every_direction_and_question(additive):
    table = additive.tables["specificity"]
    assert table.columns == ["concept", "layer", "intervention", "question", "kind", "delta", "low", "high"]
    assert len(table) == len(table.drop_nulls()) == 6 * 4 * 4  # directions, interventions and questions
    rows = table.filter(concept="fuel", intervention="amplify")
    assert rows["kind"].to_list() == ["target", "unrelated", "unrelated", "opposite"]
    assert np.allclose(rows["delta"], [0.3, 0, 0, -0.3], atol=0.05)
    # A vignette lies at 3 or -3 on the axis, and the high set at 3.
    levels = additive.tables["vignettes"].filter("steered", half="test")["levels"].struct.field("fuel")
    knocked = dict(table.filter(concept="fuel", question="fire")["intervention", "delta"].iter_rows())
    mean_sign = 2 * levels.mean() - 1
    assert knocked["mean_knockout"] / knocked["knockout"] == pytest.approx(1 - mean_sign, abs=0.06)
    held_out = additive.tables["held_out"].filter(concept="fuel")
    assert held_out["delta"].to_list() == pytest.approx(list(knocked.values()))
    assert np.allclose(held_out["kl"], held_out["delta"] ** 2, rtol=0.15)  # as the world defines it


def test_where_a_projection_is_negative_only_the_knockout_to_the_mean_lowers_the_rating(study):
    class BelowZero(World):
        def _states(self, job):
            states = super()._states(job)
            if job.prompts[0].text.startswith("From"):  # a rating question
                states -= 6 * (self.axis("spark") + self.axis("fuel"))
            return states

    findings = findings_of(BelowZero(), study)
    assert findings.tables["held_out"].filter(concept="fuel", intervention="knockout")["low"].item() > 0
    assert verdicts(findings)[9] == "supported"
    assert verdicts(findings_of(BelowZero(), published(study)))[9] == "not supported"


def test_one_large_axis_gives_large_betas_and_fails_the_check_that_the_claims_name(study):
    findings = findings_of(LOOK_ALIKES["one large axis under all projections"].world, study)
    weights = findings.summary["weights"]
    table = findings.tables["manipulation"]
    assert weights["beta"]["fuel"]["low"] > 0.2 > abs(weights["design"]["projection"]["fuel"]["weight"]["value"])
    assert table.columns == ["measure", "layer", "factor", "r", "low", "high", "passes"]
    follows_own_factor = dict(table.filter(pl.col("measure") == pl.col("factor"))["factor", "passes"].iter_rows())
    assert follows_own_factor == {"spark": True, "fuel": False, "hue": False}
    for claim in (claim_of(findings, 3), claim_of(findings, 7)):
        assert claim["verdict"] == "inconclusive"
        assert "the fuel projection follows its own factor" in claim["why"][0]
    assert any("the fuel projection follows" in sentence for sentence in findings.summary["conclusions"]["cannot"])


def test_a_weight_needs_the_beta_and_the_design_to_agree(study):
    def claim_3(world):
        claim = claim_of(findings_of(world, study), 3)
        weight_of_fuel = next(check for check in claim["checks"] if check["text"].startswith("fuel beta"))
        return claim["verdict"], weight_of_fuel["outcome"]

    ignored = LOOK_ALIKES["a factor that the model ignores"].world
    assert claim_3(ignored) == ("inconclusive", "open")  # it is in the projection, and not in the rating
    assert claim_3(replace(ignored, weights={"spark": [1] * 4})) == ("not supported", "fails")


def test_a_rating_that_does_not_follow_the_truth_withholds_every_verdict_about_the_vignettes(study):
    findings = findings_of(World(rated=()), study)
    assert list(verdicts(findings).values()) == ["supported"] * 2 + ["inconclusive"] * 9
    assert all("the rating follows the truth" in claim["why"][0] for claim in findings.summary["claims"][2:9])
    assert not findings.tables["manipulation"].filter(measure="rating", factor="truth")["passes"].item()


def test_a_factor_that_is_lost_under_the_targets_question_is_found_where_asked_and_on_the_story(study):
    class Preoccupied(World):
        def _states(self, job):
            states = super()._states(job)
            if job.name == "vignettes":
                axis = self.axis("fuel")
                states -= (states * axis).sum(axis=-1, keepdims=True) * axis
            return states

    findings = findings_of(Preoccupied(weights={"spark": [1] * 4}), study)
    late = findings.summary["manipulation"]["late"]
    passes = {readout: checks["fuel"]["fuel"]["passes"] for readout, checks in late.items()}
    assert passes == {"target": False, "asked": True, "story": True}
    assert (findings.directions["fuel.story"] * World().axis("fuel")).sum(axis=1).min() > 0.9


def test_a_model_that_rates_the_opposite_like_the_target_is_said_to(study, additive):
    assert additive.summary["findings"]["cautions"] == []
    [caution] = findings_of(World(knows_opposite=False), study).summary["findings"]["cautions"]
    assert "rates the high set higher on calm too" in caution


def test_the_sets_follow_the_truth_alone_and_their_sample_takes_the_crossings_in_turn(additive):
    vignettes = additive.tables["vignettes"]
    assert vignettes["set"].to_list() == ["high" if truth == 5 else "low" for truth in vignettes["truth"]]
    steered = vignettes.filter("steered")
    assert steered.group_by("family", "set").len()["len"].to_list() == [1] * 2 * 20
    assert sorted(steered.filter(set="low")["levels"].value_counts()["count"]) == [3, 3, 3, 3, 4, 4]


def test_under_ten_families_only_the_claims_about_pairs_get_a_verdict(study):
    findings = findings_of(World(), replace(study, families=study.families[:9]))
    assert list(verdicts(findings).values()) == ["supported"] * 2 + ["inconclusive"] * 9


def test_without_an_opposite_question_a_model_that_ignores_the_reversed_scale_is_said_to(uncontrolled):
    sentence = findings_of(World(), uncontrolled).summary["findings"]["steering"][-1]
    assert "4 of those 4 pushes keep their meaning." in sentence
    sentence = findings_of(World(follows_scale=False), uncontrolled).summary["findings"]["steering"][-1]
    assert "0 of those 4" in sentence
    assert "does not follow" in sentence


def test_as_published_uses_the_papers_settings_and_the_familys_alpha(study):
    findings = findings_of(World(), published(study))
    settings = findings.summary["settings"]
    assert (settings["filter"], settings["sets"], settings["best_layer"]) == ("strict", "fixed", "largest")
    assert (settings["steered"], settings["knockout"]) == ("all", "zero")
    assert findings.tables["steering"].filter(intervention="amplify")["n"].unique().to_list() == [6 * 20]
    assert settings["dose"] == {"scale": "absolute", "alpha": 0.3, "positions": "last"}
    # Ratings are near 1.6, 2.2 and 2.8: at 2.5, the six crossings without both factors are low, the other two high.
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
    betas = [summary["weights"]["beta"][name]["value"] for name in weights]
    assert betas == pytest.approx([1 / 3, 2 / 3, 2 / 3], abs=0.07)
    assert len(summary["weights"]["products"]) == 3
