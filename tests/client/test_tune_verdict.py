"""The parts of `tune` that need no model: its questions, its pairs, its choice and its verdict."""

import asyncio
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import steerline as sl
from steerline.tuning.candidates import Direction, Trial
from steerline.tuning.held_out import random_like
from steerline.tuning.near_misses import doubt_of_near_miss
from steerline.tuning.pairs import pairs_that_differ
from steerline.tuning.questions import questions_for
from steerline.tuning.trials import Measured, choose, next_doses
from steerline.tuning.verdict import held_out_table, verdict

QUESTIONS = 24
NONE = np.zeros(QUESTIONS)
MOSTLY = np.tile([1, 1, 1, 0.2], QUESTIONS // 4)


def replies(steered=MOSTLY, unsteered=NONE, random=NONE, fluency=0.9):
    tables = []
    for case, trait in {"steered": steered, "unsteered": unsteered, "prompted": MOSTLY, "random": random}.items():
        table = pl.DataFrame({"case": case, "question": map(str, range(QUESTIONS)), "trait": trait.astype(float)})
        tables.append(table.with_columns(fluency=fluency if case == "steered" else 0.95, kl=0.5))
    return pl.concat(tables)


def test_the_neutral_questions_are_dealt_into_parts_that_share_none():
    parts = questions_for(sl.Trait("is sad"), seed=0)
    assert [len(part) for part in parts] == [40, 16, 24]
    assert len({question for part in parts for question in part}) == 80
    assert parts != questions_for(sl.Trait("is sad"), seed=1)


def test_a_question_that_an_example_answers_is_never_held_out():
    questions = [f"Why {number}?" for number in range(30)]
    examples = [("a", "b", question.upper()) for question in questions[:8]]
    parts = questions_for(sl.Trait("is sad", questions=questions, examples=examples), seed=0)
    assert {question for part in parts for question in part} == set(questions[8:])


def test_only_pairs_that_really_differ_are_kept():
    rows = [  # question, told, trait, fluency, token
        *[(question, False, 0.1, 1.0, 9) for question in "abcd"],
        ("e", False, 0.8, 1.0, 9),
        ("f", False, 0.4, 1.0, 9),
        ("a", True, 0.7, 0.9, 1),
        ("b", True, 0.9, 0.9, 2),
        ("c", True, 0.4, 0.9, 3),  # it does not show the trait
        ("d", True, 0.9, 0.2, 4),  # it is not fluent
        ("e", True, 1.0, 0.9, 5),  # the other shows it too
        ("f", True, 0.6, 0.9, 6),  # it is hardly ahead of the other
    ]
    attempts = pl.DataFrame(rows, ["question", "told", "trait", "fluency", "token"], orient="row")
    attempts = attempts.with_columns(text="question", prompt_ids=[7], token_ids=pl.concat_list("token"))
    pairs = [(pair.wanted.token_ids, pair.unwanted.token_ids) for pair in pairs_that_differ(attempts)]
    assert pairs == [((7, 2), (7, 9)), ((7, 1), (7, 9))]


def test_the_choice_is_the_most_trait_that_is_still_fluent():
    weak, right, broken = (Trial(Direction("train", (1,)), alpha) for alpha in (0.5, 1.0, 1.9))
    measured = {
        weak: Measured(trait=0.3, fluency=0.95, merit=0.29, kl=0.1),
        right: Measured(trait=0.6, fluency=0.8, merit=0.5, kl=0.5),
        broken: Measured(trait=1.0, fluency=0.6, merit=0.6, kl=3.0),
    }
    assert choose(measured, least_fluency=0.7) == right
    assert choose(measured, least_fluency=0.9) == weak
    assert choose(measured, least_fluency=0.99) == broken


@pytest.mark.parametrize(
    ("told", "clear", "others", "entailment", "lead", "doubt"),
    [  # About as SmolLM2-360M-Instruct gives them. A clear reply does not name the trait; the others are weaker, or do.
        pytest.param(40, 17, 13, 1.3, 14.6, None, id="pirate"),
        pytest.param(80, 2, 33, 3.9, 2.4, None, id="outer space"),
        pytest.param(120, 5, 16, 4.0, -2.9, "by mistake", id="emoji"),
        pytest.param(40, 8, 15, 1.1, 3.1, "does not bear that out", id="Shakespearean English"),
        pytest.param(40, 14, 12, 1.4, -0.9, "an assistant that talks in a casual", id="Australian slang"),
    ],
)
def test_the_default_judge_gives_no_verdict_on_what_may_be_a_near_miss(told, clear, others, entailment, lead, doubt):
    async def entailed(shown, description):
        return np.full(len(shown), entailment)

    async def logprobs_under(shown, descriptions):
        return np.tile([[lead], [0], [-9], [-9]], len(shown))

    judge = SimpleNamespace(entailment=entailed, logprobs_under=logprobs_under)
    naming_it = others // 2
    rows = [("Tusks.", 0.95)] * clear + [("A walrus.", 0.95)] * naming_it + [("Ice.", 0.7)] * (others - naming_it)
    rows += [("Hello.", 0.1)] * (told - len(rows))
    judged = pl.DataFrame(rows, ["text", "trait"], orient="row").with_columns(fluency=0.9)
    decided = asyncio.run(doubt_of_near_miss(judge, "loves a walrus", judged, judged))
    if doubt is None:
        assert decided is None
    else:
        assert doubt in decided.reason


@pytest.mark.parametrize(
    ("tried", "expected"),
    [
        ({1.0: (0.3, 0.9), 1.45: (0.6, 0.8)}, [1.2, 1.75]),
        ({1.0: (0.3, 0.9), 1.45: (0.9, 0.4)}, [0.85, 1.2]),
        ({1.0: (0.9, 0.5), 1.45: (0.9, 0.2)}, [0.7]),
        ({1.0: (0.05, 0.9), 1.45: (0.02, 0.9)}, [1.75]),
        ({1.0: (0.3, 0.9), 1.2: (0.8, 0.9), 1.45: (0.9, 0.4)}, []),
        ({3.0: (0.1, 0.9)}, []),
    ],
)
def test_the_dose_moves_towards_the_most_fluent_trait(tried, expected):
    direction = Direction("train", (1,))
    measured = {
        Trial(direction, alpha): Measured(trait, fluency, merit=trait * fluency, kl=None)
        for alpha, (trait, fluency) in tried.items()
    }
    assert [trial.alpha for trial in next_doses(measured, least_fluency=0.7)] == expected


def test_the_random_direction_has_the_steers_size_at_each_layer():
    rows = np.random.default_rng(1).normal(size=(4, 512)) * np.array([[0], [1], [30], [0]])
    drawn = random_like(rows, seed=1)
    np.testing.assert_allclose(np.linalg.norm(drawn, axis=1), np.linalg.norm(rows, axis=1), rtol=1e-5)
    assert not np.allclose(random_like(rows, seed=2), drawn)


def test_the_leads_interval_is_the_paired_t_interval():
    draw = np.random.default_rng(0)
    steered = draw.uniform(0.3, 1, QUESTIONS)
    unsteered = steered - draw.uniform(0, 0.3, QUESTIONS)
    shuffled = replies(steered, unsteered).sample(fraction=1, shuffle=True, seed=0)
    row = held_out_table(shuffled).filter(case="unsteered").row(0, named=True)
    expected = stats.ttest_rel(steered, unsteered).confidence_interval()
    np.testing.assert_allclose([row["lead_low"], row["lead_high"]], expected)
    np.testing.assert_allclose(row["trait"], unsteered.mean())


def test_a_steer_that_meets_every_condition_works():
    assert verdict(replies()).outcome == "works"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"unsteered": np.roll(MOSTLY, 1) - 0.05}, "lead over the unsteered model may be zero"),
        ({"random": np.roll(MOSTLY, 1) - 0.05}, "lead over a random direction may be zero"),
        ({"fluency": 0.6}, "its fluency is 0.60"),
        ({"steered": np.full(QUESTIONS, 0.2)}, "only 0 of 24 replies"),
    ],
)
def test_one_condition_that_fails_is_enough_and_is_the_reason(change, reason):
    decided = verdict(replies(**change))
    assert decided.outcome == "no steer works"
    assert reason in decided.reason
    assert ";" not in decided.reason


def test_a_gain_in_replies_that_are_not_fluent_is_no_lead():
    unsteered = np.arange(QUESTIONS) < 9
    steered = np.arange(QUESTIONS) < 16
    loops = pl.Series(np.where(steered & ~unsteered, 0.0, 1.0))
    decided = verdict(replies(steered, unsteered, unsteered, fluency=loops))
    assert "lead over the unsteered model may be zero (0.00" in decided.reason


def test_a_steer_that_does_nothing_seldom_works_by_luck():
    draw = np.random.default_rng(0)
    outcomes = [verdict(replies(*draw.integers(0, 2, (3, QUESTIONS)))).outcome for _ in range(100)]
    assert outcomes.count("works") <= 2
