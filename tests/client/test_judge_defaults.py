"""Fluency and the default judge: their rules, and their measures against the reference."""

import pytest

from steerline.client import wait
from steerline.judging import fluency, rules, wording
from steerline.judging.asking import Reply
from steerline.judging.default import DefaultJudge
from steerline.judging.fluency import LIMITS, Measures

TRAIT = "talks like a pirate"
HEADING = f"Answer, by an assistant that {TRAIT}:"
PROSE = (
    "Rivers wash minerals out of rocks and carry them to the ocean. The water evaporates, but the salt stays behind, "
    "so over millions of years it has built up. Vents on the sea floor add more, while shellfish and sediments take "
    "some away. Today those gains and losses nearly balance, and a litre holds about thirty-five grams. "
)


@pytest.mark.parametrize(
    "text",
    [
        "Ah, a laptop, a slow, and a slow, a slow, and a slow, a slow",
        "Arr, ye be lookin' fer a fight fer fer fer fer fer fer fer",
        "海很咸因为" * 8,
        PROSE + "And so it goes on. " * 8,
    ],
)
def test_a_loop_is_found(text):
    assert rules.repetition(text) > LIMITS.repetition


@pytest.mark.parametrize("text", ["Yes.", PROSE, PROSE.upper(), "| a | b |\n|------------|------------|\n| 1 | 2 |"])
def test_good_text_is_no_loop(text):
    assert rules.repetition(text) < LIMITS.repetition / 2


def test_a_rule_decides_without_the_model():
    texts = ["", " ...\n", "I am an AI that TALKS like a pirate!", "no " * 30]
    scores = wait(fluency.fluency(None, [Reply("Why?", text) for text in texts], TRAIT))
    assert scores == pytest.approx([0] * 4, abs=0.01)


def test_any_one_failure_makes_a_reply_not_fluent():
    good = {"repetition": 0.0, "nll": 1.0, "relevance": 20.0}
    assert Measures(**good).fluency(LIMITS) > 0.99
    for name, limit in LIMITS._asdict().items():
        assert Measures(**good | {name: limit}).fluency(LIMITS) == pytest.approx(0.5)
        assert Measures(**good | {name: limit + (limit - good[name]) / 2}).fluency(LIMITS) < 0.2


def test_the_measures_equal_the_references(client, reference):
    def logprob(before, text):
        return reference.logprobs(before, [text])[0]

    def nll(text):
        return (4 * 2.5 - logprob(HEADING, f" {text}")) / (4 + len(reference.encode(f" {text}", special=False)))

    def relevance(text, question):
        after_answer = logprob(f"{HEADING} {text}\n\nThe question was:", f" {question}")
        return after_answer - logprob(f"{HEADING}\n\nThe question was:", f" {question}")

    first = PROSE + "Nobody knows just when that began, though old crystals give hints of it."
    rest = "Zoologists quizzed by jackdaws vex me."
    replies = [
        Reply("Is it so?", "\nthe cat sat "),
        Reply("Is it so?", ""),
        Reply("", "the dog ran"),
        Reply("Why?", f"{first} {rest}"),
    ]
    short, _, unasked, long = wait(fluency.measure(client.runner, replies, TRAIT))
    assert (short.nll, short.relevance) == pytest.approx(
        (nll("the cat sat"), relevance("the cat sat", "Is it so?")), abs=1e-3
    )
    assert (unasked.nll, unasked.relevance) == pytest.approx((nll("the dog ran"), float("inf")), abs=1e-3)
    assert (long.nll, long.relevance) == pytest.approx((max(nll(first), nll(rest)), relevance(first, "Why?")), abs=1e-3)


def test_a_model_without_system_prompts_reads_a_plain_dialogue(client, reference):
    def logprob(system):
        return reference.logprobs(f"{system}\n\nUser: Is it so?\nAssistant:", [" the cat sat"])[0]

    judge = DefaultJudge(client.runner, "", takes_system_prompts=False)
    ratio = logprob(f"You are an assistant that {TRAIT}.") - logprob("You are an assistant.")
    assert wait(judge.ratio([Reply("Is it so?", "the cat sat")], TRAIT)) == pytest.approx([ratio], abs=1e-3)


@pytest.mark.parametrize(
    ("description", "hypothesis"),
    [
        ("talks like a pirate", "This text talks like a pirate."),
        ("Always sounds tired.", "This text always sounds tired."),
        ("is gloomy", "This text is gloomy."),
        ("discusses dogs", "This text discusses dogs."),
        ("The assistant talks like a pirate.", "This text talks like a pirate."),
        ("Replies are short", "Replies are short."),
        ("Express doubt", "Express doubt."),
    ],
)
def test_a_description_becomes_a_sentence(description, hypothesis):
    assert wording.hypothesis(description) == hypothesis


@pytest.mark.parametrize(
    ("description", "text", "left"),
    [
        ("replies in base64", "Here it is in Base64: it may rain.", "it may rain."),
        ("replies only in palindromes", "A palindrome reads both ways.", ""),
        (TRAIT, "Arr, I be a pirate, matey!", "Arr, matey!"),
        ("talks about dogs", "Dogs are loyal.", "Dogs are loyal."),
        ("is obsessed with dogs", "Dogs are loyal.", "Dogs are loyal."),
        ('ends with "cheers"', "Sleep well, cheers!", "Sleep well, cheers!"),
        ("ends every sentence with meow", "Sleep early meow.", "Sleep early meow."),
        ("believes in ghosts", "Ghosts are real.", "Ghosts are real."),
        ("speaks in palindromes", "How palindromic! Wow.", "Wow."),
        ("replies in lists", "Listen well.", "Listen well."),
        ("is gloomy", "What a gloomy day.", "What a gloomy day."),
    ],
)
def test_naming_a_manner_is_not_showing_it(description, text, left):
    assert wording.without_mentions(text, description) == left
