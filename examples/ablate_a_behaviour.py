"""The refusal recipe of Arditi et al. on a harmless behaviour: answering with a numbered list."""

from pathlib import Path

import polars as pl

import steerline as sl

pairs = sl.read_pairs(Path(__file__).with_name("lists.csv"), chat=True)  # a request for a list, and one for prose
train, validation, test = pairs[:12], pairs[12:20], pairs[20:]
POSITIONS = ["-1", "-2", "-3", "-4", "-5"]
LAYERS = range(8, 25, 4)
KL_LIMIT = 0.1


def everywhere(name, layer):
    """Takes the direction out of the embeddings, and out of all that attention and the MLPs add to them."""
    sites = {"resid_pre": [0], "attn_out": "all", "mlp_out": "all"}
    return [sl.Steer(name, layers, op="project_out", site=site, from_layer=layer) for site, layers in sites.items()]


with sl.launch("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    vectors = [model.extract(train, name=f"position {position}", positions=position) for position in POSITIONS]
    candidates = [(name, layer) for vector_set in vectors for name in vector_set for layer in LAYERS]
    ablated = {f"{name}, layer {layer}": everywhere(name, layer) for name, layer in candidates}
    added = {f"{name}, layer {layer}": [sl.Steer(name, [layer])] for name, layer in candidates}
    lists, prose = zip(*validation, strict=True)

    # A list starts with "1". The direction must stop lists, leave prose alone, and start lists where it is added.
    labels = {"asked for": ["a list"] * len(lists) + ["prose"] * len(prose)}
    scores = model.sweep([*lists, *prose], ["1"], vectors, cases=ablated, labels=labels)
    summary = sl.summary(scores, by="asked for")
    harmless = summary.filter(pl.col("asked for") == "prose", pl.col("kl") < KL_LIMIT)
    inducing = sl.summary(model.sweep(prose, ["1"], vectors, cases=added)).filter(pl.col("effect") > 0)
    on_lists = summary.filter(pl.col("asked for") == "a list")
    allowed = on_lists.join(harmless, "case", suffix="_prose").join(inducing, "case", how="semi")
    best = allowed.sort("effect").row(0, named=True)

    requests = [list_request for list_request, _ in test]
    cases = {"ablated": ablated[best["case"]]}
    texts = model.complete(requests, cases=cases, vectors=vectors, max_tokens=24, temperature=0)

print(f"{best['case']}: a list's chance changes by {best['effect']:.2f}, at a KL of {best['kl_prose']:.3f} on prose")
for case, text in texts.select("case", "text").rows():
    print(f"{case or 'baseline':9} {text!r}")
sl.plot(scores, "ablate_a_behaviour.png", by="asked for")
