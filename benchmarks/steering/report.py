"""The steering benchmark's tables, from each trait's scored replies."""

import statistics

import polars as pl
from scipy import stats

from steering.traits import DEVELOPMENT, HELD_OUT, IMPOSSIBLE

_SHOWN_ENOUGH = 0.7  # of the fluent replies
_LEVEL = 0.05


def trait_row(record):
    """Returns one trait's figures. A search that gave no steer is scored by the unsteered replies.

    A contender's score, "trait x fluency", is the share of its replies that are both. Prompting and the means get the
    best of their several tries on these very questions, which favours them.
    """
    replies = pl.DataFrame(record["replies"])
    unsteered = replies.filter(contender="unsteered")
    tuned = replies.filter(contender="tuned")
    if tuned.is_empty():
        tuned = unsteered
    scores = replies.group_by("contender").agg(score=(pl.col("shows") & pl.col("fluent")).mean())

    def best(prefix):
        return scores.filter(pl.col("contender").str.starts_with(prefix))["score"].max()

    return {
        "name": record["name"],
        "outcome": record["outcome"],
        "seconds": record["seconds"],
        "fluent": tuned["fluent"].mean(),
        "shown": tuned.filter("fluent")["shows"].mean() or 0.0,
        "tuned": (tuned["shows"] & tuned["fluent"]).mean(),
        "prompted": best("prompted"),
        "means": best("means"),
        "unsteered": best("unsteered"),
        "gains": _gains(tuned["shows"] & tuned["fluent"], unsteered["shows"] & unsteered["fluent"]),
    }


def _gains(steered, unsteered):
    """Tells whether more replies are fluent and show the trait under the steer, by a sign test over the questions."""
    won = int((steered & ~unsteered).sum())
    lost = int((unsteered & ~steered).sum())
    return won > 0 and bool(stats.binomtest(won, won + lost, alternative="greater").pvalue < _LEVEL)


def report(records):
    rows = {record["name"]: trait_row(record) for record in records}
    lines = [
        "| Trait | Outcome | Seconds | Fluent | Shown in those | Trait x fluency | Prompted | Means | Unsteered |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for row in rows.values():
        shares = [row[name] for name in ("fluent", "shown", "tuned", "prompted", "means", "unsteered")]
        cells = ["" if share is None else f"{share:.2f}" for share in shares]
        lines.append(f"| {row['name']} | {row['outcome']} | {row['seconds']:.0f} | {' | '.join(cells)} |")

    lines += ["", "| Traits | Shown in 70% | Trait x fluency | Prompted | Means | Median seconds |", "|---" * 6 + "|"]
    for title, traits in {"development": DEVELOPMENT, "held out": HELD_OUT, "all": DEVELOPMENT + HELD_OUT}.items():
        if part := [rows[trait.name] for trait in traits if trait.name in rows]:
            shown = sum(row["shown"] >= _SHOWN_ENOUGH for row in part)
            means = [statistics.mean(row[name] for row in part) for name in ("tuned", "prompted", "means")]
            seconds = statistics.median(row["seconds"] for row in part)
            cells = " | ".join(f"{mean:.2f}" for mean in means)
            lines.append(f"| {title} | {shown} of {len(part)} | {cells} | {seconds:.0f} |")

    false_verdicts = [name for name, row in rows.items() if row["outcome"] == "works" and not row["gains"]]
    impossible = sum(trait.name in rows for trait in IMPOSSIBLE)
    lines += [
        "",
        f"`works` without a gain in the independent score, over {len(rows)} traits of which {impossible} are "
        f"impossible: {', '.join(false_verdicts) or 'never'}",
    ]
    return "\n".join(lines)
