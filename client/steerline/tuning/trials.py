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
_SATURATED = 0.95  # the trait at which a higher dose has nothing to add
_FAR_BEHIND = 0.3  # in trait: a direction that far behind the leader is given up
_REPLIES_FOR_KL = 4  # of each trial, since measuring a reply's cost takes as long as generating it


class Measured(NamedTuple):
    """The means over a trial's replies."""

    trait: float
    fluency: float
    kl: float | None  # over the first few


async def run_trials(
    bench: Workbench,
    candidates: Candidates,
    screened: Mapping[Trial, float],
    questions: Sequence[str],
    least_fluency: float,
) -> dict[Trial, Measured]:
    """Generates for the screen's best, and then moves each direction's dose to the highest that is fluent."""
    measured: dict[Trial, Measured] = {}
    trials = finalists(screened)
    for number in range(1, _MOST_ROUNDS + 1):
        measured |= await _measure(bench, candidates.vectors, trials, questions, number)
        trials = next_doses(measured, least_fluency)
        if not trials:
            break
    return measured


def choose(measured: Mapping[Trial, Measured], least_fluency: float) -> Trial:
    """Returns the trial with the most trait among those that are fluent. If none is, the best of both together."""
    fluent = [trial for trial in measured if measured[trial].fluency >= least_fluency]
    if not fluent:
        return max(measured, key=lambda trial: measured[trial].trait * measured[trial].fluency)
    return max(fluent, key=lambda trial: measured[trial].trait)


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
    trials = [trial for leader in leaders for trial in (leader, leader.moved(2))]
    return list(dict.fromkeys(trials))


def next_doses(measured: Mapping[Trial, Measured], least_fluency: float) -> list[Trial]:
    """Returns, for each direction that may still win, the dose above its highest fluent one, or else a lower one."""
    fluent = [trial for trial in measured if measured[trial].fluency >= least_fluency]
    best_fluent_trait = max((measured[trial].trait for trial in fluent), default=0.0)
    wanted = []
    for direction in dict.fromkeys(trial.direction for trial in measured):
        tried = sorted(trial for trial in measured if trial.direction == direction)  # by dose
        if max(measured[trial].trait for trial in tried) < best_fluent_trait - _FAR_BEHIND:
            continue
        still_fluent = [trial for trial in tried if trial in fluent]
        if not still_fluent:
            wanted.append(tried[0].moved(-1))
        elif measured[still_fluent[-1]].trait < _SATURATED:
            wanted.append(still_fluent[-1].moved(1))
    return [trial for trial in wanted if trial not in measured]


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
            kl = costs.extend_constant(None, len(of_trial) - len(costs))
            tables.append(of_trial.with_columns(trial=pl.lit(trial.name), kl=kl))
        return pl.concat(tables)

    replies = await bench.stages.table(f"trials-{number}", make)
    measured = {}
    for trial in trials:
        means = replies.filter(trial=trial.name).select(pl.mean(*Measured._fields))
        measured[trial] = Measured(**means.row(0, named=True))
    return measured
