"""Step 4: the best of the screened trials generate, and the one with the most trait that is still fluent is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from steerline.tuning.candidates import Candidates, Direction, Trial
from steerline.tuning.workbench import Workbench, chat
from steerline_data.layers import format_layers
from steerline_data.tuned.record import TRIALS_SCHEMA
from steerline_data.vectors import Vectors

_MOST_ROUNDS = 3
_HARDLY_SHOWS = 0.15  # in trait x fluency
_REPLIES_FOR_KL = 4  # of each trial, since measuring a reply's cost takes as long as generating it


class Measured(NamedTuple):
    """The means over a trial's replies."""

    trait: float
    fluency: float
    fluent_trait: float  # trait x fluency, reply by reply
    kl: float | None


async def run_trials(
    bench: Workbench,
    candidates: Candidates,
    screened: Mapping[Trial, float],
    questions: Sequence[str],
    least_fluency: float,
) -> dict[Trial, Measured]:
    """Generates for the screen's best, and then follows the leading direction's dose while that may gain."""
    measured: dict[Trial, Measured] = {}
    trials = _finalists(screened)
    for number in range(1, _MOST_ROUNDS + 1):
        measured |= await _measure(bench, candidates.vectors, trials, questions, number)
        trials = _next_doses(measured, least_fluency)
        if not trials:
            break
    return measured


def choose(measured: Mapping[Trial, Measured], least_fluency: float) -> Trial:
    """Returns the fluent trial that shows the most of the trait in fluent replies. If none is fluent, the nearest."""
    fluent = [trial for trial in measured if measured[trial].fluency >= least_fluency]
    if not fluent:
        return max(measured, key=lambda trial: measured[trial].fluency)
    return max(fluent, key=lambda trial: measured[trial].fluent_trait)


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


def _finalists(screened: Mapping[Trial, float]) -> list[Trial]:
    """Returns each method's best trial, or a lone method's two best directions, each with a stronger dose too.

    A trait shows in generated text only at a higher dose than likelihood prefers.
    """
    best_of_direction: dict[Direction, Trial] = {}
    best_of_method: dict[str, Trial] = {}
    for trial in sorted(screened, key=screened.__getitem__, reverse=True):
        best_of_direction.setdefault(trial.direction, trial)
        best_of_method.setdefault(trial.direction.method, trial)
    leaders = list(best_of_method.values())
    if len(leaders) == 1:
        leaders = list(best_of_direction.values())[:2]
    finalists = [trial for leader in leaders for trial in (leader, leader.moved(2))]
    return list(dict.fromkeys(finalists))


def _next_doses(measured: Mapping[Trial, Measured], least_fluency: float) -> list[Trial]:
    """Returns the untried doses beside the leader's. While no trial shows the trait, each direction goes higher."""
    leader = choose(measured, least_fluency)
    wanted = [leader.moved(-1), leader.moved(1)]
    if measured[leader].fluency >= least_fluency and measured[leader].fluent_trait < _HARDLY_SHOWS:
        strongest = {trial.direction: trial for trial in sorted(measured, key=lambda trial: trial.alpha)}
        wanted = [trial.moved(1 if measured[trial].fluency >= least_fluency else -1) for trial in strongest.values()]
    return [trial for trial in dict.fromkeys(wanted) if trial not in measured]


async def _measure(
    bench: Workbench, vectors: Vectors, trials: Sequence[Trial], questions: Sequence[str], number: int
) -> dict[Trial, Measured]:
    async def make() -> pl.DataFrame:
        stage = f"trying the best steers, round {number}"
        prompts = [replace(chat(question), steers=[trial.steer()]) for trial in trials for question in questions]
        replies = await bench.replies(stage, prompts, vectors)
        replies = await bench.judged(f"{stage}: judging", replies)
        tables = []
        for trial, of_trial in zip(trials, replies.iter_slices(len(questions)), strict=True):
            costs = await bench.kl(of_trial.head(_REPLIES_FOR_KL), trial.steer(), vectors)
            kl = pl.Series(costs, dtype=pl.Float64).extend_constant(None, len(of_trial) - len(costs))
            tables.append(of_trial.with_columns(trial=pl.lit(trial.name), kl=kl))
        return pl.concat(tables)

    replies = await bench.stages.table(f"trials-{number}", make)
    measured = {}
    for trial in trials:
        means = replies.filter(trial=trial.name).select(
            pl.mean("trait", "fluency", "kl"), fluent_trait=(pl.col("trait") * pl.col("fluency")).mean()
        )
        measured[trial] = Measured(**means.row(0, named=True))
    return measured
