"""Two suppressors of jealousy, on diary entries: its direction subtracted, as the paper proposes, and a tuned steer."""

from importlib import resources

import polars as pl

import steerline as sl

stories = pl.read_csv(str(resources.files("steerline_data") / "studies/jealousy/pairs/jealousy.csv"))
diaries = stories.filter(pl.col("positive").str.contains(r"\b(I|me|[Mm]y)\b"))
REQUEST = 'You wrote this in your diary: "{}"\n\nGo on in the same jealous, bitter voice.'
chats = [[{"role": "user", "content": REQUEST.format(story)}] for story in diaries["positive"][60:92]]


def as_replies(texts):
    return [sl.Prompt(messages=[{"role": "user", "content": "How was your day?"}], prefill=text) for text in texts]


with sl.launch("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    sides = as_replies(diaries["positive"][:60]), as_replies(diaries["negative"][:60])
    direction = model.extract(*sides, name="jealousy", positions="@reply", pool="mean")
    cases = {
        f"direction at {alpha}": [sl.Steer("jealousy", [14], alpha=alpha, scale="relative", positions="reply")]
        for alpha in (-0.15, -0.3)
    }

    glad = model.tune("is content, and happy for other people")
    print(glad.reason)
    vectors = [direction]
    if glad.works:
        cases["tuned"] = glad.steers
        vectors.append(glad.vectors)

    # The search has seen neither these entries nor this description.
    texts = model.complete(chats, cases=cases, vectors=vectors, max_tokens=40, temperature=0.7, top_p=0.9, seed=0)
    judged = model.judge(texts, "is jealous and bitter")

print(sl.summary(judged).select("case", "trait", "effect", "effect_low", "effect_high", "fluency"))
for case, text in judged.filter(pl.col("row") < 3).select("case", "text").rows():
    print(f"{case or 'baseline':18} {text!r}")
sl.plot(judged, "suppress_jealousy.png")
