"""Step 3: every direction at every dose is scored by likelihood, which takes no generation.

A trial's *gain* on a reply is how far it raises that reply's logprob, in nats a token. Its score is

    (gain on the wanted replies - gain on the unwanted ones) + gain on the wanted replies, twice if it is negative

The first term grows with the trait. But it also grows with mere damage, since the unwanted replies are the model's own
and have more to lose. The second term takes that back.
"""

import polars as pl

from steerline.tuning.candidates import Candidates, Trial
from steerline.tuning.workbench import Workbench


async def screen(bench: Workbench, candidates: Candidates) -> dict[Trial, float]:
    """Returns each trial's score."""
    trials = [Trial(direction, alpha) for direction in candidates.directions for alpha in direction.doses]
    scores = await bench.stages.table("screen", lambda: _scores(bench, candidates, trials))
    by_name = dict(scores.select("case", "likelihood").rows())
    return {trial: by_name[trial.name] for trial in trials}


async def _scores(bench: Workbench, candidates: Candidates, trials: list[Trial]) -> pl.DataFrame:
    replies = [reply for pair in candidates.screening_pairs for reply in pair]
    losses = await bench.model.loss(
        replies,
        on="@reply",
        cases={trial.name: [trial.steer(bench.spec.positions)] for trial in trials},
        vectors=candidates.vectors,
        labels={"wanted": [True, False] * len(candidates.screening_pairs)},
        progress=bench.progress("screening"),
    )
    unsteered = losses.filter(pl.col("case").is_null()).select("row", unsteered_nll="nll")
    gain = pl.col("unsteered_nll") - pl.col("nll")
    gains = (
        losses.drop_nulls("case")
        .join(unsteered, on="row", maintain_order="left")
        .group_by("case", maintain_order=True)
        .agg(on_wanted=gain.filter("wanted").mean(), on_unwanted=gain.filter(~pl.col("wanted")).mean())
    )
    on_wanted = pl.col("on_wanted")
    contrast = on_wanted - pl.col("on_unwanted")
    return gains.with_columns(likelihood=contrast + pl.min_horizontal(on_wanted, 2 * on_wanted))
