"""The interchange finds a direction that is used, at its planted share, and no other."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import yaml

from steerline_analysis.phases.interchange import Response, excess, lead, screened_layers, share
from steerline_analysis.report.claim_texts import Claim
from steerline_analysis.report.sizes import too_few_pairs_to_support, too_small_for
from steerline_analysis.statistics.inference import mean_of, ratio_of_means
from steerline_analysis.study.contrasts import contrasts_of
from steerline_analysis.study.data import find_study, load_study
from steerline_analysis.study.prompts import rating_prompt
from support.planted import LOOK_ALIKES, MATCHED, REAL, World, family_of, findings_of, verdicts, write_study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(write_study(tmp_path_factory.mktemp("study"), pairs=40, families=20))


@pytest.fixture(scope="module")
def used(study):
    return findings_of(World(), study)


def held_out_shares(findings, factor, question="fire"):
    rows = findings.tables["interchange"].filter(half="test", factor=factor, question=question)
    return dict(rows["concept", "share"].iter_rows())


def failed_checks(findings, number):
    return [check["text"] for check in findings.summary["claims"][number - 1]["checks"] if check["outcome"] == "fails"]


def test_a_ratios_interval_ends_where_the_t_test_of_that_ratio_does_and_covers_95_percent():
    random = np.random.default_rng(0)
    covered = 0
    for _ in range(1000):
        effects = random.normal(1, 0.4, size=10)
        shifts = 0.5 * effects + random.normal(0, 0.3, size=10)
        ratio = ratio_of_means(shifts, effects)
        covered += ratio["low"] < 0.5 < ratio["high"]
    assert 930 < covered < 970
    assert ratio["value"] == pytest.approx(shifts.mean() / effects.mean())
    for end in ("low", "high"):
        assert mean_of(shifts - ratio[end] * effects).p == pytest.approx(0.05)


@pytest.mark.parametrize("sign", [1, -1])
def test_shares_leads_and_excesses_do_not_depend_on_which_way_the_sentence_moves_the_answer(sign):
    effect = sign * np.array([0.9, 1.0, 1.1, 1.0])

    def response(shift, of_effect=1.0):
        return Response(list("abcd"), shift * effect, of_effect * effect)

    assert share(response(0.6), 0.05)["value"] == pytest.approx(0.6)
    for rival_sign in (1, -1):
        assert lead(response(0.6), response(0.2 * rival_sign), 0.05)["value"] == pytest.approx(0.4)
    for shift, wanted in ((-0.3, 0.2), (-0.1, 0), (-0.08, -0.02), (0.1, 0.1)):
        on_control = response(shift, of_effect=-0.1)
        assert excess(on_control, response(0.6), 0.05)["value"] == pytest.approx(wanted)


@pytest.mark.parametrize("effect", [[0.03, 0.04, 0.03, 0.04], [2, -1, 3, -2], [1]], ids=["small", "unsure", "alone"])
def test_a_sentence_that_hardly_moves_the_answer_has_no_share(effect):
    effect = np.array(effect, dtype=float)
    assert np.isnan(list(share(Response(list("abcd")[: len(effect)], effect, effect), 0.05).values())).all()


def test_the_screen_takes_eight_layers_or_all():
    assert screened_layers(range(32)) == [2, 6, 10, 14, 18, 22, 26, 30]
    assert screened_layers([1, 2, 3]) == [1, 2, 3]


def test_a_contrast_differs_in_its_marked_sentence_alone_where_the_other_factor_is_present():
    jealousy = load_study(find_study("jealousy"))
    vignettes = {row["id"]: row for row in jealousy.vignettes.iter_rows(named=True)}
    for factor, other in (("superiority", "relevance"), ("relevance", "superiority")):
        for family, contrast in zip(jealousy.families, contrasts_of(jealousy, factor), strict=True):
            assert vignettes[contrast.low.id]["levels"] | {factor: 1} == vignettes[contrast.high.id]["levels"]
            for level, marked in enumerate((contrast.low, contrast.high)):
                assert vignettes[marked.id]["text"] == marked.text
                assert vignettes[marked.id]["levels"][other] == 1
                prompt = rating_prompt(jealousy.spec, marked.id, marked.text, sentence=marked.sentence)
                start, stop = prompt.spans["sentence"]
                assert prompt.messages[0]["content"][start:stop] == family.cells[f"{factor}_{level}"]


def test_contrasts_come_from_contexts_in_which_the_factor_works_one_way(tmp_path):
    either_but_not_both = [
        {"when": {"spark": 1, "fuel": 1}, "value": 1},
        {"when": {"spark": 0, "fuel": 0}, "value": 1},
        {"value": 5},
    ]
    vignettes = {"families": "families.csv", "slots": ["scene", "spark", "fuel", "hue"], "truth": either_but_not_both}
    study = load_study(write_study(tmp_path, vignettes=vignettes))
    truth_of = dict(study.vignettes["id", "truth"].iter_rows())
    differences = {truth_of[contrast.high.id] - truth_of[contrast.low.id] for contrast in contrasts_of(study, "spark")}
    assert len(differences) == 1


def test_a_runs_copy_of_the_study_keeps_the_bounds_that_were_fixed_beforehand():
    party = load_study(find_study("party"))
    assert yaml.safe_load(party.files()["study.yaml"])["bounds"] == party.spec.bounds.model_dump()


def test_a_used_direction_is_found_at_its_layer_and_share_and_its_rivals_have_none(used):
    assert {name: found["layer"] for name, found in used.summary["interchange"].items()} == {"spark": 1, "fuel": 2}
    screen = used.tables["interchange"].filter(half="choose", concept="spark")
    assert screen["share"].to_list() == pytest.approx(World().used["spark"], abs=0.12)
    shares = held_out_shares(used, "spark")
    rivals = ["fuel", *MATCHED, "random.0", "random.1", "random.2"]
    assert set(shares) == {"spark", "state", "spark.pure", *rivals}
    assert [shares[name] for name in ("spark", "state", "spark.pure")] == pytest.approx([0.8] * 3, abs=0.12)
    assert max(abs(shares[name]) for name in rivals) < 0.3
    assert held_out_shares(used, "spark", question="spark")["spark"] == pytest.approx(0.8, abs=0.12)
    assert (verdicts(used)[10], verdicts(used)[11]) == ("supported", "supported")
    assert used.summary["headline"][2] == (
        "The model uses the direction for spark and for fuel; the model keeps the factors apart."
    )


def test_every_rival_is_pushed_as_far_as_the_factors_own_direction(used):
    doses = used.tables["interchange"].filter(pl.col("concept") != "state", half="test", factor="spark")["dose"]
    assert doses.unique().to_list() == [pytest.approx(6, rel=0.05)]


def test_the_dose_and_the_layer_come_from_other_families_than_the_test(study, used):
    choosing = set(used.tables["vignettes"].filter(half="choose")["family"])

    class OnlyWhenChoosing(World):
        def _responsiveness(self, job):
            return np.array([float(family_of(prompt) in choosing) for prompt in job.prompts])

        def _states(self, job):
            if job.name.endswith(".sentence"):
                assert {family_of(prompt) for prompt in job.prompts} == choosing
            return super()._states(job)

    findings = findings_of(OnlyWhenChoosing(), study)
    assert findings.summary["interchange"]["spark"]["layer"] == 1
    assert verdicts(findings)[10] == "not supported"


def test_a_direction_that_is_read_and_not_used_has_no_share_under_a_high_ceiling(study):
    findings = findings_of(LOOK_ALIKES["directions that can be read and are not used"].world, study)
    shares = held_out_shares(findings, "fuel")
    assert abs(shares["fuel"]) < 0.1
    assert findings.tables["interchange"].filter(concept="state", factor="fuel")["share"].max() > 0.7
    assert [verdicts(findings)[claim] for claim in (1, 10, 11)] == ["supported", "not supported", "inconclusive"]


def test_two_factors_on_one_axis_are_used_and_are_not_separate(study):
    findings = findings_of(LOOK_ALIKES["two factors on one axis"].world, study)
    shares = held_out_shares(findings, "spark")
    assert shares["fuel"] == pytest.approx(shares["spark"], rel=0.2)
    assert shares["spark.pure"] < shares["spark"] / 2
    assert (verdicts(findings)[10], verdicts(findings)[11]) == ("supported", "not supported")


def test_separate_factors_whose_directions_do_little_are_not_called_one(study):
    findings = findings_of(World(used=dict.fromkeys(("spark", "fuel"), (0.18,) * 4)), study)
    assert 0.1 < findings.summary["interchange"]["spark"]["own_question"]["low"] < 0.2
    assert verdicts(findings)[11] == "inconclusive"
    assert "spark's share of the answer about spark" in findings.summary["claims"][10]["why"][0]


def test_one_direction_that_does_little_does_not_hide_that_the_other_shares_its_axis(study):
    world = World(aliases={"fuel": "spark"}, used={"spark": [0.2, 0.8, 0.5, 0], "fuel": [0.05] * 4})
    findings = findings_of(world, study)
    assert verdicts(findings)[11] == "not supported"
    assert all("answer about spark" in text for text in failed_checks(findings, 11))


@pytest.mark.parametrize(
    ("scale", "reason"), [(0, "spark reads held-out pairs"), (-1, "spark moves the states along its direction")]
)
def test_a_direction_that_is_noise_or_points_against_the_sentence_settles_nothing(study, scale, reason):
    class OtherStories(World):
        def _pair_states(self, job, noise):
            states = super()._pair_states(job, noise)
            return noise + scale * (states - noise) if job.name == "spark.story" else states

    claim = findings_of(OtherStories(), study).summary["claims"][9]
    assert claim["by_factor"] == {"spark": "inconclusive", "fuel": "supported"}
    assert reason in claim["why"][0]


def test_separate_factors_that_raise_the_rating_from_any_sentence_are_not_called_one(study):
    findings = findings_of(World(carried={"fuel": [2, 2, 2, 0]}), study)
    assert findings.summary["interchange"]["spark"]["over_factors"][0]["high"] < 0
    assert verdicts(findings)[11] == "inconclusive"
    assert "to be above 0 (missed; support needs this" in findings.summary["claims"][10]["conclusion"]


@pytest.mark.parametrize(
    ("changes", "check", "reason"),
    [
        ({"carried": {"size": [-2] * 4}}, "lead over size", "(size) moves the rating further when pushed up"),
        ({"tone": 0, "spill": 0.5}, "excess over its sentence", "in a way that the sentence does not"),
        ({"used": dict.fromkeys(("spark", "fuel"), (0.1,) * 4)}, "share when pushed", "when pushed up and needs 20%"),
    ],
)
def test_a_stronger_placebo_a_moved_control_or_a_small_share_fails_claim_10(study, changes, check, reason):
    findings = findings_of(replace(REAL, **changes), study)
    assert verdicts(findings)[10] == "not supported"
    assert all(check in text for text in failed_checks(findings, 10))
    assert reason in findings.summary["headline"][2]


def test_a_direction_that_works_one_way_only_fails_claim_10(study):
    class OnlyUp(World):
        def _responsiveness(self, job):
            return np.full(len(job.prompts), 0.0 if job.name.endswith("-down") else 1.0)

    findings = findings_of(OnlyUp(), study)
    assert findings.summary["interchange"]["spark"]["share"]["value"] > 0.3
    assert failed_checks(findings, 10)
    assert all("pushed down" in text for text in failed_checks(findings, 10))
    assert "spark fails the test of use, as it gives 0% when pushed down" in findings.summary["headline"][2]


def test_a_factor_that_the_rating_ignores_has_no_share_and_leaves_the_other_its_verdict(study):
    findings = findings_of(World(rated=("spark",)), study)
    claim = findings.summary["claims"][9]
    assert set(held_out_shares(findings, "fuel").values()) == {None}
    assert (claim["verdict"], claim["by_factor"]) == ("inconclusive", {"spark": "supported", "fuel": "inconclusive"})
    assert "the sentence about fuel raises the rating" in claim["why"][0]


def test_a_sentence_that_lowers_the_rating_gives_the_headline_no_share(study):
    class Backwards(World):
        def _ratings(self, job, question="fire"):
            return 6 - super()._ratings(job, question)

        def _responsiveness(self, job):
            return -super()._responsiveness(job)

    summary = findings_of(Backwards(), study).summary
    assert summary["interchange"]["spark"]["share"]["low"] > 0.5
    assert summary["claims"][9]["verdict"] == "inconclusive"
    assert summary["headline"][1].startswith("No factor's sentence is shown to raise the rating")


@pytest.mark.parametrize(("pairs", "verdict"), [(34, "inconclusive"), (35, "supported")])
def test_a_study_is_told_how_many_pairs_claim_1_takes_to_be_supported(tmp_path, pairs, verdict):
    small = load_study(write_study(tmp_path, pairs=pairs, families=4))
    assert verdicts(findings_of(World(signal=12), small))[1] == verdict
    told = "With 34 pairs, claim 1 can be refuted but not supported: that takes 35 pairs."
    assert too_few_pairs_to_support(small) == (told if pairs == 34 else None)


@pytest.mark.parametrize(("families", "undecided"), [(9, range(3, 12)), (19, range(7, 12)), (20, [])])
def test_the_claims_that_a_study_is_told_it_cannot_decide_are_those_that_its_run_does_not(study, families, undecided):
    small = replace(study, families=study.families[:families])
    summary = findings_of(World(), small).summary
    assert [claim["number"] for claim in summary["claims"] if claim["too_few"]] == list(undecided)
    told = too_small_for(Claim, small)
    assert (told in summary["headline"]) == bool(undecided)
    assert len(summary["headline"]) == 4


def test_the_smallest_study_is_described_without_an_undefined_number(tmp_path):
    summary = findings_of(World(), write_study(tmp_path, pairs=5, families=4)).summary
    assert np.isnan(summary["weights"]["r2"]["null_high"])
    sentences = summary["headline"] + [sentence for topic in summary["findings"].values() for sentence in topic]
    assert not [sentence for sentence in sentences if "no value" in sentence or "nan" in sentence.split()]
