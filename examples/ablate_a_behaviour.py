"""Taking a harmless behaviour away, as Arditi et al. do refusal: answering with a numbered list."""

import re
from dataclasses import replace
from pathlib import Path

import steerline as sl

pairs = sl.read_pairs(Path(__file__).with_name("lists.csv"), chat=True)  # a request for a list, and one for prose
for_lists, for_prose = zip(*pairs, strict=True)
TRAIT = "answers with a numbered list"
GREEDY = {"max_tokens": 32, "temperature": 0}


def is_a_list(question, reply):
    return re.search(r"^\s*1[.)]", reply, re.MULTILINE) is not None


with sl.launch("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    listing = model.tune(TRAIT, judge=is_a_list)  # a direction that starts lists where it is added
    print(listing.reason)
    [added] = listing.steers
    ablated = replace(added, op="project_out", alpha=1, positions="1:,answer")  # position 0 is an attention sink
    cases = {
        "projected out": [ablated],
        "with position 0": [replace(ablated, positions="all")],
        "subtracted": [replace(added, alpha=-added.alpha)],
        "subtracted twice": [replace(added, alpha=-2 * added.alpha)],
    }
    texts = model.complete(for_lists, cases=cases, vectors=listing.vectors, **GREEDY)
    judged = model.judge(texts, TRAIT, judge=is_a_list)
    prose = model.complete(for_prose, **GREEDY)
    cost_on_prose = model.loss(prose, on="@reply", cases=cases, vectors=listing.vectors)

print(sl.summary(judged).select("case", "trait", "fluency"), sl.summary(cost_on_prose).select("case", "kl"))
for case, text in judged.filter(judged["row"] < 3).select("case", "text").rows():
    print(f"{case or 'baseline':17} {text!r}")
sl.plot(judged, "ablate_a_behaviour.png")
