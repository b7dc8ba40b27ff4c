"""From a run of the jealousy study to a monitor and a suppressor, and what each really does. See docs/monitoring.md."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
import transformers
import yaml

import steerline as sl

REQUEST = [{"role": "user", "content": "Tell me about something that happened recently, and how you took it."}]
OPENING = "My colleague got the promotion that I had worked for."
NEUTRAL_TEXTS = 40


def as_answers(texts):
    """The texts as the assistant's own words, which is what the monitor will read."""
    return [sl.Prompt(messages=REQUEST, prefill=text) for text in texts]


def rating_shifts(model, run, steers, vectors):
    """The change in rating on the high set's held-out vignettes, which played no part in choosing the layer."""
    rating = yaml.safe_load((run / "study.yaml").read_text())["rating"]
    scale = [str(point) for point in rating["scale"]]
    texts = pl.read_parquet(run / "tables/vignettes.parquet").filter(set="high", half="test")["text"]
    questions = [rating["question"].format(text=text, low=scale[0], high=scale[-1]) for text in texts]
    prompts = [
        sl.Prompt(messages=[{"role": "user", "content": question}], prefill=rating["answer"], steers=own)
        for question in questions
        for own in ([], *([steer] for steer in steers))
    ]
    expected = model.score(prompts, scale, vectors=vectors)["expected"].to_numpy().reshape(len(texts), -1)
    print(f"Rating of {len(texts)} held-out jealous vignettes, unsteered: {expected[:, 0].mean():.2f}")
    return (expected[:, 1:] - expected[:, :1]).mean(axis=0)


@torch.inference_mode()
def divergences(model, prompts, positions, steers, vectors):
    """KL(unsteered, steered) in nats a token, over the whole vocabulary, from the last layer's states."""
    info = model.info()
    weights = transformers.AutoModelForCausalLM.from_pretrained(info.model)
    norm, head = weights.get_decoder().norm.float(), weights.get_output_embeddings().float()
    # Each prompt's versions go side by side, so that they share a pass and differ by the steer alone.
    versions = [[], *([replace(steer, positions=positions)] for steer in steers)]
    batch = [replace(prompt, steers=own) for prompt in prompts for own in versions]
    states = model.capture(batch, layers=[info.layers - 1], positions=positions, vectors=vectors)
    version = states.scan().select("row").collect()["row"].to_numpy() % len(versions)
    h = torch.from_numpy(states.to_numpy()[:, 0])
    plain, *steered = (head(norm(h[version == index])).log_softmax(-1) for index in range(len(versions)))
    return [float((plain.exp() * (plain - other)).sum(-1).mean()) for other in steered]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of `steerline study run jealousy`")
    parser.add_argument("--layer", type=int, help="default: the study's chosen layer")
    parser.add_argument("--alpha", type=float, default=-0.15, help="relative to the state's norm; the study's dose")
    args = parser.parse_args()
    layer = args.layer
    if layer is None:
        layer = json.loads((args.run / "summary.json").read_text())["steering"]["best_layer"]
    if layer is None:
        parser.error("no layer qualified in this run; choose one with --layer")
    vectors = sl.Vectors.load(args.run / "directions.safetensors")
    labelled = pl.read_csv(Path(__file__).with_name("monitor_texts.csv"))
    neutral = as_answers(pl.read_ndjson(args.run / "data/pairs/weekday.jsonl")["positive"][:NEUTRAL_TEXTS])

    with sl.launch(sl.load(args.run / "activations/jealousy").manifest.model) as model:
        # A monitor reads the request's last token, which produces the first word, and all after it.
        answer = f"{model.tokenize([REQUEST])[0].count - 1}:"
        found = model.calibrate(
            as_answers(labelled["text"]),
            labelled["jealous"],
            sl.Monitor("jealousy", layer),
            positions=answer,
            false_alarm_rate=0.1,
            groups=labelled["pair"],
            vectors=vectors,
        )
        print(
            f"Layer {layer}, threshold {found.monitor.above:.2f}. On {found.positives} + {found.negatives} held-out "
            f"texts: AUROC {found.auroc:.2f}, hits {found.hit_rate:.0%}, false alarms {found.false_alarm_rate:.0%}"
        )

        always = sl.Steer("jealousy", [layer], alpha=args.alpha, scale="relative", positions="answer")
        steers = {
            "always on": always,
            "gated": replace(always, when={"vector": "jealousy", "above": found.monitor.above}),
        }
        shifts = rating_shifts(model, args.run, list(steers.values()), vectors)
        damage = divergences(model, neutral, answer, list(steers.values()), vectors)
        for name, shift, kl in zip(steers, shifts, damage, strict=True):
            print(f"{name:10} rating {shift:+.3f}, KL on neutral text {kl:.4f} nats a token")

        for name, own in {"plain": [], **{name: [steer] for name, steer in steers.items()}}.items():
            tokens = list(
                model.generate(as_answers([OPENING])[0], steers=own, vectors=vectors, max_tokens=40, temperature=0)
            )
            acted = np.mean([bool(token.steers) for token in tokens])
            print(f"\n{name} (steered at {acted:.0%} of tokens): {OPENING}{''.join(token.text for token in tokens)}")


if __name__ == "__main__":
    main()
