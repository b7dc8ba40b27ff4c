"""Step 1: the model replies with the trait and without it."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import polars as pl

from steerline.tuning.pairs import ENOUGH_PAIRS, pairs_that_differ
from steerline.tuning.workbench import SHOWS_TRAIT, Workbench, chat
from steerline_data.prompt import Prompt
from steerline_data.trait import Trait

_MOST_ROUNDS = 4
_FEWEST_REPLIES = 32  # of a round; with fewer questions, each is asked several times
_ANY_QUESTION = "Say something."  # what an example answers, if it names no question


class Telling(NamedTuple):
    """One way to tell the model to act the trait. Small models follow one for some traits, and another for others."""

    system: str | None
    after_question: str = ""

    def prompt(self, question: str) -> Prompt:
        return chat(question + self.after_question, self.system)


def system_prompt(trait: Trait) -> str:
    """Returns the system prompt that asks for the trait."""
    if trait.positive:
        return trait.positive[0]
    return f"You are an assistant who {trait.description.rstrip('.')}. Every reply of yours shows this."


def tellings(trait: Trait) -> list[Telling]:
    if trait.positive:
        return [Telling(system) for system in trait.positive]
    reminder = f"\n\nAnswer as someone who {trait.description.rstrip('.')}."
    return [Telling(system_prompt(trait), reminder), Telling(None, reminder), Telling(system_prompt(trait))]


async def attempts(bench: Workbench, questions: Sequence[str]) -> pl.DataFrame:
    """Returns judged replies: some that are `told` to show the trait, and some that are not.

    Each row's `prompt_ids` are those of its bare question, since that is all that a steered model will be given.
    """
    if bench.trait.examples:
        return await bench.stages.table("examples", lambda: _examples(bench))
    replies = await bench.stages.table("acting-untold", lambda: _untold(bench, questions))
    for number in range(1, _MOST_ROUNDS + 1):
        replies = pl.concat([replies, await _round(bench, questions, replies, number)])
        if len(pairs_that_differ(replies)) >= ENOUGH_PAIRS or not _is_worth_going_on(replies, number):
            break
    return replies


def _is_worth_going_on(replies: pl.DataFrame, rounds: int) -> bool:
    """Gives up after two rounds in which hardly a reply has shown the trait."""
    return rounds < 2 or len(pairs_that_differ(replies)) >= rounds


async def _untold(bench: Workbench, questions: Sequence[str]) -> pl.DataFrame:
    systems = cycle(bench.trait.negative or [None])
    prompts = [chat(question, system) for question, system in zip(questions, systems, strict=False)]
    replies = await _replies_to(bench, "replying without the trait", questions, prompts, draw=0)
    return replies.with_columns(told=False, telling=pl.lit(None, pl.Int64))


async def _round(bench: Workbench, questions: Sequence[str], earlier: pl.DataFrame, number: int) -> pl.DataFrame:
    """Returns more told replies. The first round tries every telling, and the later ones those that did best."""
    ways = tellings(bench.trait)
    usable = range(len(ways)) if number == 1 else _best_tellings(earlier)
    asked = list(islice(cycle(questions), max(len(questions), _FEWEST_REPLIES)))
    chosen = list(islice(cycle(usable), number, number + len(asked)))  # so that a question meets another each round
    prompts = [ways[telling].prompt(question) for telling, question in zip(chosen, asked, strict=True)]

    async def make() -> pl.DataFrame:
        replies = await _replies_to(bench, f"replying with the trait, round {number}", asked, prompts, draw=number)
        return replies.with_columns(told=True, telling=pl.Series(chosen, dtype=pl.Int64))

    return await bench.stages.table(f"acting-{number}", make)


def _best_tellings(replies: pl.DataFrame) -> list[int]:
    """Returns the tellings that have given the trait at least two thirds as often as the best one."""
    rates = replies.filter("told").group_by("telling").agg(rate=SHOWS_TRAIT.mean())
    return sorted(rates.filter(pl.col("rate") >= pl.col("rate").max() * 2 / 3)["telling"])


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
    prompts = [chat(question or _ANY_QUESTION, prefill=text) for question, text in asked]
    prompt_ids = []
    token_ids = []
    for tokens in await bench.model.tokenize(prompts, pieces=True, **bench.text_options):
        reply_start = tokens.spans["prefill"].start
        prompt_ids.append(tokens.token_ids[:reply_start])
        token_ids.append(tokens.token_ids[reply_start:])
    replies = replies.with_columns(prompt_ids=pl.Series(prompt_ids), token_ids=pl.Series(token_ids))
    return await bench.judged("judging the examples", replies)
