"""Step 5: the chosen steer on new questions, beside the unsteered model, the prompted model and a random direction."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from steerline.tuning.acting import system_prompt
from steerline.tuning.candidates import Trial
from steerline.tuning.workbench import Workbench, chat
from steerline_data.cases import CaseFields
from steerline_data.tuned.record import REPLIES_SCHEMA
from steerline_data.vectors import Rows, Vectors

CASES = ("steered", "unsteered", "prompted", "random")


async def held_out_replies(bench: Workbench, chosen: Trial, vectors: Vectors, questions: Sequence[str]) -> pl.DataFrame:
    """Returns each case's judged reply to each question, with its cost."""
    return await bench.stages.table("held-out", lambda: _replies(bench, chosen, vectors, questions))


def random_like(rows: Rows, seed: int) -> Rows:
    """Returns rows [layers, hidden] that point anywhere, and have the same norm as these at each layer."""
    drawn = np.random.default_rng(seed).standard_normal(rows.shape)
    scale = np.linalg.norm(rows, axis=1, keepdims=True) / np.linalg.norm(drawn, axis=1, keepdims=True)
    return np.asarray(drawn * scale, np.float32)


async def _replies(bench: Workbench, chosen: Trial, candidates: Vectors, questions: Sequence[str]) -> pl.DataFrame:
    layers = list(chosen.direction.layers)
    rows = candidates[chosen.direction.name][layers]
    by_case = {"steered": rows, "random": random_like(rows, bench.spec.seed)}
    vectors = Vectors({case: dict(zip(layers, of_case, strict=True)) for case, of_case in by_case.items()})
    steers = {name: chosen.steer(name) for name in vectors}
    system = system_prompt(bench.trait)
    stage = "testing on new questions"
    replies = await bench.replies(
        stage,
        [chat(question) for question in questions],
        vectors,
        cases={"steered": [steers["steered"]], "prompted": {"system": system}, "random": [steers["random"]]},
    )
    replies = await bench.judged(f"{stage}: judging", replies.with_columns(pl.col("case").fill_null("unsteered")))

    tables = []
    for case in CASES:
        of_case = replies.filter(case=case)
        if case in steers:
            costs = await bench.kl(of_case, steers[case], vectors)
        elif case == "prompted":
            costs = await _kl_of_system_prompt(bench, of_case, system)
        else:
            costs = [0.0] * len(of_case)
        tables.append(of_case.with_columns(kl=pl.Series(costs, dtype=pl.Float64)))
    return pl.concat(tables).select(REPLIES_SCHEMA.names())


async def _kl_of_system_prompt(bench: Workbench, replies: pl.DataFrame, system: str) -> list[float | None]:
    """Returns the system prompt's cost on each reply that has a text. Only a chat can take one."""
    rows = replies.with_row_index("place").filter(pl.col("text") != "")
    costs: list[float | None] = [None] * len(replies)
    if not rows.is_empty():
        chats = [chat(question, prefill=text) for question, text in rows.select("question", "text").rows()]
        cases = {"prompted": CaseFields(system=system)}
        losses = await bench.model.loss(chats, on="@reply", cases=cases, **bench.text_options)
        for place, cost in zip(rows["place"], losses.drop_nulls("case").sort("row")["kl"], strict=True):
            costs[place] = cost
    return costs
