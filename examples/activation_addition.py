"""Contrastive activation addition, from an A/B set to a curve of dose against effect and KL."""

from pathlib import Path

import steerline as sl

TRAIN_FILE = Path(__file__).with_name("caution_train.csv")
TEST_FILE = Path(__file__).with_name("caution_test.csv")
pairs = sl.read_pairs(TRAIN_FILE, chat=True)  # each question, answered cautiously and boldly
train = sl.read_prompts(TRAIN_FILE, chat=True, prefill="(")  # the first choice is the cautious one
test = sl.read_prompts(TEST_FILE, chat=True, prefill="(")

with sl.launch("HuggingFaceTB/SmolLM2-1.7B-Instruct") as model:
    vectors = model.extract(pairs, name="caution")
    steering = {"vectors": vectors, "scale": "relative", "positions": "last"}
    by_layer = model.sweep(train, layers="10-20", alphas=[0.2], **steering)
    best_layer = sl.summary(by_layer).sort("effect")["layer"].last()
    by_dose = model.sweep(test, layers=[best_layer], alphas=[-0.4, -0.2, -0.1, 0.1, 0.2, 0.4], **steering)

print(f"At layer {best_layer}:", sl.summary(by_dose).select("alpha", "mean", "effect", "low", "high", "kl", "mass"))
sl.plot(by_layer, "activation_addition_layers.png")
sl.plot(by_dose, "activation_addition.png")
