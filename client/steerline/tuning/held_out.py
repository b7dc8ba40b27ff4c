"""Step 5: the chosen steer on new questions, beside the unsteered model, the prompted model and a random direction."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from steerline.judging.chats import chat
from steerline.tuning.candidates import Trial
from steerline.tuning.workbench import Workbench
from steerline_data.cases import CaseFields
from steerline_data.tuned.record import REPLIES_SCHEMA
from steerline_data.vectors import Rows, Vectors


async def held_out_replies(
    bench: Workbench, chosen: Trial, vectors: Vectors, system: str, questions: Sequence[str]
) -> pl.DataFrame:
    """Returns each case's judged reply to each question, with its cost. `system` is the prompted model's prompt."""
    return await bench.stages.table("held-out", lambda: _replies(bench, chosen, vectors, system, questions))


def random_like(rows: Rows, seed: int) -> Rows:
    """Returns rows [layers, hidden] that point anywhere, and have the same norm as these at each layer."""
    drawn = np.random.default_rng(seed).standard_normal(rows.shape)
    scale = np.linalg.norm(rows, axis=1, keepdims=True) / np.linalg.norm(drawn, axis=1, keepdims=True)
    return np.asarray(drawn * scale, np.float32)


async def _replies(
    bench: Workbench, chosen: Trial, candidates: Vectors, system: str, questions: Sequence[str]
) -> pl.DataFrame:
    layers = list(chosen.direction.layers)
    rows = candidates[chosen.direction.name][layers]
    by_case = {"steered": rows, "random": random_like(rows, bench.spec.seed)}
    vectors = Vectors({case: dict(zip(layers, of_case, strict=True)) for case, of_case in by_case.items()})
    steers = {case: chosen.steer(bench.spec.positions, case) for case in vectors}

    # A question has the same random numbers in every case, so its replies differ only by the case.
    stage = "testing on new questions"
    bare = [chat(question) for question in questions]
    replies = await bench.replies(stage, bare, vectors, cases={case: [steers[case]] for case in vectors})
    prompted = await bench.replies(f"{stage}: prompting", [bench.asked(question, system) for question in questions])
    prompted = prompted.with_columns(case=pl.lit("prompted"), question=pl.Series(questions))
    replies = pl.concat([replies.with_columns(pl.col("case").fill_null("unsteered")), prompted])
    replies = await bench.judged(f"{stage}: judging", replies)

    bench.progress(f"{stage}: measuring the costs")
    costs = {
        "steered": await bench.kl(replies.filter(case="steered"), steers["steered"], vectors),
        "unsteered": pl.zeros(len(questions), eager=True),
        "prompted": await _kl_of_system_prompt(bench, prompted, system),
        "random": await bench.kl(replies.filter(case="random"), steers["random"], vectors),
    }
    tables = [replies.filter(case=case).with_columns(kl=kl) for case, kl in costs.items()]
    return pl.concat(tables).select(REPLIES_SCHEMA.names())


async def _kl_of_system_prompt(bench: Workbench, replies: pl.DataFrame, system: str) -> pl.Series:
    """Returns the system prompt's cost on each reply. Only a chat can take one, so the reply is read as its text."""
    costs = pl.Series([None] * len(replies), dtype=pl.Float64)
    with_text = replies.with_row_index("place").filter(pl.col("text").str.strip_chars() != "")
    if with_text.is_empty() or not bench.takes_system_prompts:
        return costs
    chats = [chat(question, prefill=text) for question, text in with_text.select("question", "text").rows()]
    cases = {"prompted": CaseFields(system=system)}
    losses = await bench.model.loss(chats, on="@reply", cases=cases, **bench.text_options)
    return costs.scatter(with_text["place"], losses.drop_nulls("case").sort("row")["kl"])
