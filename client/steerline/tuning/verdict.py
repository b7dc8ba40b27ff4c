"""From the replies to the held-out questions to their table, and to whether the steer works."""

from typing import NamedTuple

import polars as pl

from steerline_data.summaries.estimates import estimate
from steerline_data.summaries.judged import IS_FLUENT, SHOWS_TRAIT, THRESHOLD
from steerline_data.tuned.description import Outcome
from steerline_data.tuned.record import HELD_OUT_SCHEMA

# The shares of the unsteered model's fluency that a steer must keep.
_FLUENCY_TO_BE_CHOSEN = 0.75
_FLUENCY_TO_WORK = 2 / 3
_LEAST_SHOWN = 1 / 3  # the share of all replies that must be fluent and show the trait, for a user to see it
_CONTROLS = {"unsteered": "the unsteered model", "random": "a random direction"}


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


def fluency_to_be_chosen(unsteered_fluency: float) -> float:
    """Returns the mean fluency that a trial needs. It is above the verdict's, since the best trial has had luck."""
    return max(_FLUENCY_TO_BE_CHOSEN * unsteered_fluency, THRESHOLD)


def held_out_table(replies: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each case: its means over the questions, and the steer's lead over it, with 95% intervals.

    For the lead, the trait counts only in a fluent reply, or a steer could gain by loops that the judge likes.
    """
    fluent_trait = pl.col("trait") * IS_FLUENT
    steered = replies.filter(case="steered").select("question", of_steer=fluent_trait)
    lead = pl.when(pl.col("case") != "steered").then(pl.col("of_steer") - fluent_trait)
    replies = replies.join(steered, on="question", maintain_order="left").with_columns(lead=lead)
    table = replies.group_by("case", maintain_order=True).agg(replies=pl.len())
    bounds = {"trait": (0, 1), "fluency": (0, 1), "kl": (0, None), "lead": (-1, 1)}
    for measure, (lowest, highest) in bounds.items():
        values = replies.drop_nulls(measure).select("case", _amount=measure, _weight=1)
        estimates = estimate(values, ["case"], measure).select(
            "case", measure, pl.col("low", "high").clip(lowest, highest).name.prefix(f"{measure}_")
        )
        table = table.join(estimates, on="case", how="left", maintain_order="left")
    return table.select(HELD_OUT_SCHEMA.names()).cast(HELD_OUT_SCHEMA)


def verdict(replies: pl.DataFrame) -> Verdict:
    """Decides from the held-out replies. Each condition that fails is a part of the reason."""
    cases = held_out_table(replies).rows_by_key("case", named=True, unique=True)
    steered = cases["steered"]
    shown = len(replies.filter(SHOWS_TRAIT, IS_FLUENT, case="steered"))
    showing = f"{shown} of {steered['replies']} replies to new questions are fluent and show the trait"

    faults = []
    for case, control in _CONTROLS.items():
        if not cases[case]["lead_low"] > 0:
            faults.append(f"its lead over {control} may be zero ({_lead(cases[case])})")
    needed_fluency = max(_FLUENCY_TO_WORK * cases["unsteered"]["fluency"], THRESHOLD)
    if steered["fluency"] < needed_fluency:
        faults.append(f"its fluency is {steered['fluency']:.2f}, under the {needed_fluency:.2f} that is needed")
    if shown < _LEAST_SHOWN * steered["replies"]:
        faults.append(f"only {showing}")
    if faults:
        return Verdict("no steer works", f"The best steer that was found fails: {'; '.join(faults)}.")

    leads = " and ".join(f"{control} by {_lead(cases[case])}" for case, control in _CONTROLS.items())
    return Verdict("works", f"Under the steer, {showing}. It leads {leads}.")


def _lead(case: dict[str, float]) -> str:
    return f"{case['lead']:.2f} [{case['lead_low']:.2f}, {case['lead_high']:.2f}]"
