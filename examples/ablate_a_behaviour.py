"""The refusal recipe of Arditi et al. on a harmless behaviour: answering with a numbered list."""

import re
from pathlib import Path

import polars as pl

import steerline as sl

pairs = sl.read_pairs(Path(__file__).with_name("lists.csv"), chat=True)  # a request for a list, and one for prose
requests = [for_a_list for for_a_list, _ in pairs]
TRAIT = "answers with a numbered list"
GREEDY = {"max_tokens": 32, "temperature": 0}


def is_a_list(question, reply):
    return re.search(r"^\s*1[.)]", reply, re.MULTILINE) is not None


def ablation(layer, positions="1:,answer"):
    """Takes a layer's direction out of the stream after every block. It spares position 0, the attention sink."""
    return [sl.Steer("list", "all", op="project_out", from_layer=layer, positions=positions)]


with sl.launch("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    vectors = model.extract(pairs[:10], name="list")
    cases = {f"layer {layer}": ablation(layer) for layer in range(8, 29, 4)}
    tried = model.judge(model.complete(requests[10:16], cases=cases, vectors=vectors, **GREEDY), TRAIT, judge=is_a_list)
    fluent_prose = ((1 - pl.col("trait")) * pl.col("fluency")).mean()
    best = (
        tried.drop_nulls("case").group_by("case", maintain_order=True).agg(score=fluent_prose).sort("score")["case"][-1]
    )

    texts = model.complete(requests[16:], cases={best: cases[best]}, vectors=vectors, **GREEDY)
    held_out = model.judge(texts, TRAIT, judge=is_a_list)
    with_sink = ablation(cases[best][0].from_layer, positions="all")
    costs = {"without position 0": cases[best], "with position 0": with_sink}
    prose = model.complete([for_prose for _, for_prose in pairs[16:]], **GREEDY)
    print(sl.summary(model.loss(prose, on="@reply", cases=costs, vectors=vectors)).select("case", "kl"))

print(held_out.group_by("case", maintain_order=True).agg(pl.mean("trait", "fluency")))
for case, text in held_out.select("case", "text").rows():
    print(f"{case or 'baseline':9} {text!r}")
sl.plot(tried, "ablate_a_behaviour.png")
