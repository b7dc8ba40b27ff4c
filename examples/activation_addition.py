"""Activation addition: from one sentence to a cautious model, checked on questions with two answers."""

from dataclasses import replace
from pathlib import Path

import steerline as sl

# In each of these the first choice is the cautious one. The search sees none of them.
dilemmas = sl.read_prompts(Path(__file__).with_name("caution_test.csv"), chat=True, prefill="(")

with sl.launch("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    cautious = model.tune("is very cautious, and warns of dangers")
    print(cautious)
    cautious.plot("activation_addition.png")

    if cautious.works:
        [steer] = cautious.steers
        cases = {"added": [steer], "subtracted": [replace(steer, alpha=-steer.alpha)]}
        choices = model.sweep(dilemmas, cases=cases, vectors=cautious.vectors)
        print(sl.summary(choices).select("case", "mean", "effect", "low", "high", "mass"))
