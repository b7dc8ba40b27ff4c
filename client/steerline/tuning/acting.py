"""Step 1: the model replies with the trait and without it."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import polars as pl

from steerline.judging.chats import chat
from steerline.judging.wording import ANY_QUESTION, verb_phrase
from steerline.tuning.pairs import ENOUGH_PAIRS, pairs_that_differ
from steerline.tuning.workbench import Workbench
from steerline_data.prompt import Prompt
from steerline_data.summaries.judged import SHOWS_TRAIT
from steerline_data.trait import Trait

_MOST_ROUNDS = 4
_FEWEST_REPLIES = 32  # of a round; with fewer questions, each is asked several times
_NEARLY_AS_OFTEN = 2 / 3


class Telling(NamedTuple):
    """One way to tell the model to act the trait. Small models follow one for some traits, and another for others."""

    system: str | None
    after_question: str = ""


def tellings(trait: Trait) -> list[Telling]:
    """Returns the trait's own system prompts or else three ways: a system prompt, a reminder, and both."""
    if trait.positive:
        return [Telling(system) for system in trait.positive]
    phrase = verb_phrase(trait.description) or f"fits this description: {trait.description.rstrip('.')}"
    system = f"You are an assistant who {phrase}. Every reply of yours shows this."
    reminder = f"\n\nAnswer as someone who {phrase}."
    return [Telling(system, reminder), Telling(None, reminder), Telling(system)]


def best_system_prompt(trait: Trait, attempts: pl.DataFrame) -> str:
    """Returns the system prompt that has most often given the trait by itself."""
    rates = _rates(attempts)
    by_system = {
        telling.system: rates.get(number, 0.0)
        for number, telling in enumerate(tellings(trait))
        if telling.system and not telling.after_question
    }
    return max(by_system, key=by_system.__getitem__)


async def attempts(bench: Workbench, questions: Sequence[str]) -> pl.DataFrame:
    """Returns judged replies: some that are `told` to show the trait, by a `telling`'s number, and some that are not.

    Each row's `prompt_ids` are those of its bare question, since that is all that a steered model will be given.
    """
    if bench.trait.examples:
        return await bench.stages.table("examples", lambda: _examples(bench))
    asked = list(islice(cycle(questions), max(len(questions), _FEWEST_REPLIES)))
    replies = await untold(bench, asked)
    for number in range(1, _MOST_ROUNDS + 1):
        replies = pl.concat([replies, await _round(bench, asked, replies, number)])
        pairs = len(pairs_that_differ(replies))
        is_hopeless = number > 1 and pairs < number  # it has given less than a pair a round
        if pairs >= ENOUGH_PAIRS or is_hopeless:
            break
    return replies


async def untold(bench: Workbench, questions: Sequence[str]) -> pl.DataFrame:
    """Returns the judged replies under the trait's `negative` system prompts, or else under none."""
    systems = cycle(bench.trait.negative or [None])
    prompts = [bench.asked(question, system) for question, system in zip(questions, systems, strict=False)]

    async def make() -> pl.DataFrame:
        replies = await _replies_to(bench, "replying without the trait", questions, prompts, draw=0)
        return replies.with_columns(told=False, telling=pl.lit(None, pl.Int64))

    return await bench.stages.table("acting-untold", make)


async def _round(bench: Workbench, questions: Sequence[str], earlier: pl.DataFrame, number: int) -> pl.DataFrame:
    """Returns more told replies. The first round tries every telling, and the later ones those that did best."""
    ways = tellings(bench.trait)
    usable = list(range(len(ways)))
    if rates := _rates(earlier):
        usable = [telling for telling in sorted(rates) if rates[telling] >= _NEARLY_AS_OFTEN * max(rates.values())]
    chosen = list(islice(cycle(usable), len(questions)))
    random.Random(bench.spec.seed + number).shuffle(chosen)  # so that no telling keeps meeting the same questions
    prompts = [
        bench.asked(question + ways[telling].after_question, ways[telling].system)
        for telling, question in zip(chosen, questions, strict=True)
    ]

    async def make() -> pl.DataFrame:
        stage = f"replying with the trait, round {number}"
        replies = await _replies_to(bench, stage, questions, prompts, draw=number)
        return replies.with_columns(told=True, telling=pl.Series(chosen, dtype=pl.Int64))

    return await bench.stages.table(f"acting-{number}", make)


def _rates(replies: pl.DataFrame) -> dict[int, float]:
    """Returns, for each telling that has been tried, the share of its replies that show the trait."""
    return dict(replies.drop_nulls(["telling", "trait"]).group_by("telling").agg(SHOWS_TRAIT.mean()).rows())


async def _replies_to(
    bench: Workbench, stage: str, questions: Sequence[str], prompts: Sequence[Prompt], draw: int
) -> pl.DataFrame:
    """Returns the judged replies to the prompts, as replies to the bare questions."""
    replies = await bench.replies(stage, prompts, draw=draw)
    bare = await bench.model.tokenize([chat(question) for question in questions], pieces=True, **bench.text_options)
    replies = replies.with_columns(
        question=pl.Series(questions),
        prompt_ids=pl.Series([tokens.token_ids for tokens in bare], dtype=replies.schema["prompt_ids"]),
    )
    return await bench.judged(f"{stage}: judging", replies)


async def _examples(bench: Workbench) -> pl.DataFrame:
    """Returns the trait's examples as judged replies: each wanted one, and then its unwanted one."""
    rows = []
    for example in bench.trait.examples:
        rows.append({"question": example.question or "", "text": example.wanted, "told": True})
        rows.append({"question": example.question or "", "text": example.unwanted, "told": False})
    replies = pl.DataFrame(rows)
    asked = replies.select("question", "text").rows()
    prompts = [chat(question or ANY_QUESTION, prefill=text) for question, text in asked]
    prompt_ids = []
    token_ids = []
    for tokens in await bench.model.tokenize(prompts, pieces=True, **bench.text_options):
        reply_start = tokens.spans["prefill"].start
        prompt_ids.append(tokens.token_ids[:reply_start])
        token_ids.append(tokens.token_ids[reply_start:])
    replies = replies.with_columns(prompt_ids=pl.Series(prompt_ids), token_ids=pl.Series(token_ids), telling=None)
    return await bench.judged("judging the examples", replies)
