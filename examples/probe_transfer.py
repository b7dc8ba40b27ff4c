"""Whether a probe of true and false statements transfers: to new ones, to their negations, and to another topic."""

from pathlib import Path

import polars as pl

import steerline as sl

statements = pl.read_csv(Path(__file__).with_name("statements.csv"))

states = {}
with sl.launch("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    for (name,), rows in statements.partition_by("set", as_dict=True).items():
        states[name] = model.capture(rows["text"].to_list(), labels=rows.select("true", "subject").to_dict())

probe = sl.fit(states.pop("cities"), target="true", method="logistic", groups="subject")
scores = probe.evaluate(states, target="true", groups="subject")
sl.plot(scores, "probe_transfer.png")

# The layer is chosen on the cities that the probe was fitted to, so the other sets' scores there are not optimistic.
best = probe.scores.sort("auroc").row(-1, named=True)
print(f"Layer {best['layer']}, held out: AUROC {best['auroc']:.2f}, balanced accuracy {best['score']:.2f}")
at_best = scores.filter(layer=best["layer"])
print(at_best.select("set", "auroc", "auroc_low", "auroc_high", "balanced_accuracy", "predicted_positive"))
