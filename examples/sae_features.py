"""An SAE's top features for a text, and one of them clamped. Takes a model, and the path of an SAE of it."""

import sys

import steerline as sl

TEXT = "The striker scored twice in the second half, and the team won the league with a game to spare."
PROMPTS = ["Yesterday, the", "The first thing that I noticed was", "According to the report,"]

model_name = sys.argv[1]
sae = sl.Sae.load(sys.argv[2])
with sl.launch(model_name) as model:
    features = model.capture([TEXT], encode=sae, positions="all")
    top = features.summary()
    print(top.head(5))

    feature, highest_activation = top.select("feature", "max").row(0)
    cases = {
        f"clamped to {times}x": [sl.Steer(sae=sae, feature=feature, op="clamp", alpha=times * highest_activation)]
        for times in (1, 2)
    }
    texts = model.complete(PROMPTS, cases=cases, max_tokens=24, temperature=0.7, seed=0)

for case, text in texts.select("case", "text").rows():
    print(f"{case or 'baseline':14} {text!r}")
features.plot("sae_features.png")
