"""What the top features of a sentence mean, and one of them clamped. Takes a model, and the path of an SAE of it."""

import sys

import steerline as sl

SENTENCE = "The striker scored twice in the second half, and the team won the league with a game to spare."
OPENINGS = ["The", "In", "When", "It was", "We", "After", "This week", "On Sunday"]
PROMPTS = ["Yesterday, the", "The first thing that I noticed was", "According to the report,"]

model_name = sys.argv[1]
sae = sl.Sae.load(sys.argv[2])
with sl.launch(model_name) as model:
    in_sentence = model.capture([SENTENCE], encode=sae, positions="all")
    in_sentence.plot("sae_features.png")
    top = in_sentence.summary()["feature"].head(3)

    # Any texts will do. These are the model's own.
    samples = model.complete(OPENINGS, n=32, max_tokens=48, top_p=0.95, seed=0)
    dump = model.capture(samples, encode=sae, positions="all")
    features = model.features(dump, features=top, examples=5)
    print(features)
    features.save("sae_features.html")

    first = features[top[0]]
    cases = {
        f"clamped to {times}x": [sl.Steer(sae=sae, feature=first.number, op="clamp", alpha=times * first.max)]
        for times in (1, 2)
    }
    texts = model.complete(PROMPTS, cases=cases, max_tokens=24, temperature=0.7, seed=0)

print()
for case, text in texts.select("case", "text").rows():
    print(f"{case or 'baseline':14} {text!r}")
