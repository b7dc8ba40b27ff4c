"""Step 4: the best of the screened trials generate, and the one with the most trait that is still fluent is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from steerline.judging.chats import chat
from steerline.tuning.candidates import Candidates, Direction, Trial
from steerline.tuning.workbench import Workbench
from steerline_data.layers import format_layers
from steerline_data.tuned.record import TRIALS_SCHEMA
from steerline_data.vectors import Vectors

_MOST_ROUNDS = 3
_FAR_BEHIND = 0.3  # A direction is given up if its trait, which bounds its merit, stays so far under the leader's.
_HARDLY_SHOWS = 0.2  # in trait: below it, the differences between doses are noise
_REPLIES_FOR_KL = 4  # of each trial, since measuring a reply's cost takes as long as generating it


class Measured(NamedTuple):
    """The means over a trial's replies."""

    trait: float
    fluency: float
    merit: float  # trait x fluency, reply by reply
    kl: float | None  # over the first few


async def run_trials(
    bench: Workbench,
    candidates: Candidates,
    screened: Mapping[Trial, float],
    questions: Sequence[str],
    least_fluency: float,
) -> dict[Trial, Measured]:
    """Generates for the screen's best, and then follows each direction's dose while that gains."""
    measured: dict[Trial, Measured] = {}
    trials = finalists(screened)
    for number in range(1, _MOST_ROUNDS + 1):
        measured |= await _measure(bench, candidates.vectors, trials, questions, number)
        trials = next_doses(measured, least_fluency)
        if not trials:
            break
    return measured


def choose(measured: Mapping[Trial, Measured], least_fluency: float) -> Trial:
    """Returns the trial with the most trait in fluent replies, among those that stay fluent if any does."""
    fluent = [trial for trial in measured if measured[trial].fluency >= least_fluency]
    return max(fluent or measured, key=lambda trial: measured[trial].merit)


def trials_table(screened: Mapping[Trial, float], measured: Mapping[Trial, Measured], chosen: Trial) -> pl.DataFrame:
    rows = []
    for trial, likelihood in screened.items():
        row = {
            "method": trial.direction.method,
            "layer": trial.direction.layers[0],
            "layers": format_layers(trial.direction.layers),
            "alpha": trial.alpha,
            "scale": "absolute",
            "likelihood": likelihood,
            "chosen": trial == chosen,
        }
        if means := measured.get(trial):
            row |= {"trait": means.trait, "fluency": means.fluency, "kl": means.kl}
        rows.append(row)
    return pl.DataFrame(rows, schema=TRIALS_SCHEMA)


def finalists(screened: Mapping[Trial, float]) -> list[Trial]:
    """Returns the doses on either side of each method's best trial, or of a lone method's two best directions.

    Likelihood finds the dose only roughly: too low for a topic, and too high for a style that every token shows.
    """
    best_of_direction: dict[Direction, Trial] = {}
    best_of_method: dict[str, Trial] = {}
    for trial in sorted(screened, key=screened.__getitem__, reverse=True):
        best_of_direction.setdefault(trial.direction, trial)
        best_of_method.setdefault(trial.direction.method, trial)
    leaders = list(best_of_method.values())
    if len(leaders) == 1:
        leaders = list(best_of_direction.values())[:2]
    trials = [trial for leader in leaders for trial in (leader.moved(-1), leader.moved(1))]
    return list(dict.fromkeys(trials))


def next_doses(measured: Mapping[Trial, Measured], least_fluency: float) -> list[Trial]:
    """Returns the untried doses that may be better, for each direction that may still win."""
    leader = measured[choose(measured, least_fluency)]
    wanted = []
    for direction in dict.fromkeys(trial.direction for trial in measured):
        tried = {trial: means for trial, means in measured.items() if trial.direction == direction}
        if max(means.trait for means in tried.values()) >= leader.merit - _FAR_BEHIND:
            wanted += _doses_beside_the_best(tried, least_fluency)
    return [trial for trial in dict.fromkeys(wanted) if trial not in measured]


def _doses_beside_the_best(tried: Mapping[Trial, Measured], least_fluency: float) -> list[Trial]:
    """Takes one direction's trials, which order by their dose."""
    fluent = [trial for trial in tried if tried[trial].fluency >= least_fluency]
    if not fluent:
        return [min(tried).moved(-2)]  # a long step down, since few rounds are left
    best = choose(tried, least_fluency)
    if tried[best].trait < _HARDLY_SHOWS:
        return [max(fluent).moved(1)]
    return [best.moved(-1), best.moved(1)]


async def _measure(
    bench: Workbench, vectors: Vectors, trials: Sequence[Trial], questions: Sequence[str], number: int
) -> dict[Trial, Measured]:
    async def make() -> pl.DataFrame:
        stage = f"trying the best steers, round {number}"
        steers = {trial: trial.steer(bench.spec.positions) for trial in trials}
        prompts = [replace(chat(question), steers=[steers[trial]]) for trial in trials for question in questions]
        replies = await bench.replies(stage, prompts, vectors)
        replies = await bench.judged(f"{stage}: judging", replies)
        tables = []
        for trial, of_trial in zip(trials, replies.iter_slices(len(questions)), strict=True):
            costs = await bench.kl(of_trial.head(_REPLIES_FOR_KL), steers[trial], vectors)
            kl = costs.extend_constant(None, len(of_trial) - len(costs))
            tables.append(of_trial.with_columns(trial=pl.lit(trial.name), kl=kl))
        return pl.concat(tables)

    replies = await bench.stages.table(f"trials-{number}", make)
    measured = {}
    for trial in trials:
        of_trial = replies.filter(trial=trial.name).with_columns(merit=pl.col("trait") * pl.col("fluency"))
        means = of_trial.select(pl.mean(*Measured._fields))
        measured[trial] = Measured(**means.row(0, named=True))
    return measured
