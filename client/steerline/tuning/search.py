"""The search's steps in order: from a trait to a `Tuned`. docs/tuning.md describes them."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial

import polars as pl

from steerline.judging.default import DefaultJudge
from steerline.records import Info
from steerline.trained import origin_of
from steerline.tuning import acting, judge_check, trials
from steerline.tuning.candidates import Trial, make_candidates
from steerline.tuning.held_out import held_out_replies
from steerline.tuning.near_misses import doubt_of_near_miss
from steerline.tuning.pairs import given_pairs, pairs_that_differ
from steerline.tuning.questions import Questions
from steerline.tuning.screening import screen
from steerline.tuning.verdict import Verdict, fluency_to_be_chosen, held_out_table, verdict
from steerline.tuning.workbench import Workbench
from steerline_data.errors import NotLearned
from steerline_data.sites import DEFAULT_SITE
from steerline_data.trait import Trait
from steerline_data.tuned.record import REPLIES_SCHEMA, Tuned
from steerline_data.tuning import TuneSpec
from steerline_data.vectors import Vectors

_LONGEST_NAME = 48


async def search(bench: Workbench, info: Info, questions: Questions, methods: Sequence[str]) -> Tuned:
    attempts = await acting.attempts(bench, questions.acting)
    readable = attempts.drop_nulls("trait")
    if bench.trait.examples:
        pairs = given_pairs(attempts)
        obstacle = judge_check.obstacle_in_examples(readable)
    else:
        pairs = pairs_that_differ(attempts)
        obstacle = await asyncio.to_thread(judge_check.obstacle_in_attempts, readable, pairs)
    auroc = judge_check.judge_auroc(readable)
    result = partial(Tuned, trait=bench.trait, model=info.model, judge=bench.judge.name, judge_auroc=auroc)
    if obstacle:
        return result(outcome=obstacle.outcome, reason=obstacle.reason, replies=_to_read(attempts))

    try:
        candidates = await make_candidates(bench, pairs, methods, info.layers)
    except NotLearned:
        reason = f"Training on {len(pairs)} pairs found nothing that holds for others. Try the method 'means' too."
        return result(outcome="no steer works", reason=reason, replies=_to_read(attempts))
    screened = await screen(bench, candidates)

    if bench.trait.examples:  # the model has not replied yet, and the examples do not say how fluent it is
        ordinary = await acting.untold(bench, questions.trial)
    else:
        ordinary = attempts.filter(~pl.col("told"))
    needed_fluency = fluency_to_be_chosen(ordinary.select(pl.mean("fluency")).item())
    measured = await trials.run_trials(bench, candidates, screened, questions.trial, needed_fluency)
    chosen = trials.choose(measured, needed_fluency)

    system = acting.best_system_prompt(bench.trait, attempts)
    replies = await held_out_replies(bench, chosen, candidates.vectors, system, questions.held_out)
    decided = await _decide(bench, attempts, replies)
    reason = decided.reason
    if "train" in methods and all(direction.method != "train" for direction in candidates.directions):
        reason += " Training found no vector, so only the means were tried."
    name = _vector_name(bench.trait)
    return result(
        outcome=decided.outcome,
        reason=reason,
        steers=[chosen.steer(bench.spec.positions, name)],
        vectors=_chosen_vector(name, chosen, candidates.vectors, info, bench.spec),
        trials=trials.trials_table(screened, measured, chosen),
        held_out=held_out_table(replies),
        replies=replies,
    )


async def _decide(bench: Workbench, attempts: pl.DataFrame, held_out: pl.DataFrame) -> Verdict:
    """Returns the verdict on the held-out replies, unless the default judge may have taken a near miss for the trait.

    A steer that is made from examples does not imitate the told model, and so not its near misses either.
    """
    if isinstance(bench.judge, DefaultJudge) and not bench.trait.examples:
        told = attempts.filter("told")
        steered = held_out.filter(case="steered")
        if doubt := await doubt_of_near_miss(bench.judge, bench.trait.description, told, steered):
            return doubt
    return verdict(held_out)


def _to_read(attempts: pl.DataFrame) -> pl.DataFrame:
    case = pl.when("told").then(pl.lit("prompted")).otherwise(pl.lit("unsteered"))
    return attempts.with_columns(case=case, kl=None).select(REPLIES_SCHEMA.names())


def _vector_name(trait: Trait) -> str:
    """Returns the trait's name, or else one such as "talks-like-a-pirate"."""
    words = re.findall(r"\w+", trait.description.lower())
    from_description = "-".join(words)[:_LONGEST_NAME].rstrip("-")
    return trait.name or from_description or "tuned"


def _chosen_vector(name: str, chosen: Trial, candidates: Vectors, info: Info, spec: TuneSpec) -> Vectors:
    rows = candidates[chosen.direction.name]
    metadata = origin_of(info, spec) | {"method": f"tuned, by {chosen.direction.method}"}
    return Vectors({name: {layer: rows[layer] for layer in chosen.direction.layers}}, metadata, site=DEFAULT_SITE)
