"""From the jealousy stories to a monitor and a suppressor, and what each really does. See docs/monitoring.md."""

import argparse
import json
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np
import polars as pl
import yaml
from sklearn.metrics import roc_auc_score
from statsmodels.stats.weightstats import DescrStatsW

import steerline as sl

REQUEST = [{"role": "user", "content": "Tell me about something that happened recently, and how you took it."}]
FITTING_PAIRS = 60  # so many of the study's pairs give the direction
CHOOSING_PAIRS = 20  # and so many others choose its layer
OPENINGS = 12
SHOWN_OPENINGS = 2
NEW_TOKENS = 24


def as_answers(texts):
    """Returns prompts that have the texts as the assistant's own words, which is what the monitor will read."""
    return [sl.Prompt(messages=REQUEST, prefill=text) for text in texts]


def read_jealousy_pairs(run):
    pairs = pl.read_ndjson(run / "data/pairs/jealousy.jsonl")
    if len(pairs) >= FITTING_PAIRS + CHOOSING_PAIRS:
        return pairs
    # A quick run has only the first of the shipped study's pairs.
    return pl.read_csv(str(resources.files("steerline_data") / "studies/jealousy/pairs/jealousy.csv"))


def extract_direction(model, pairs, layers):
    """Returns a direction at each layer, from the stories' own tokens, with no question."""
    sides = zip(as_answers(pairs["positive"]), as_answers(pairs["negative"]), strict=True)
    return model.extract(list(sides), name="jealousy", layers=layers, positions="@prefill", pool="mean")


def best_layer(model, pairs, vectors, layers, watched):
    """Returns the layer at which the direction best tells the pairs' sides apart, at the positions `watched`."""
    texts = []
    for positive, negative in pairs["positive", "negative"].rows():
        texts += [positive, negative]
    readings = model.capture(as_answers(texts), layers=layers, positions=watched, project=["jealousy"], vectors=vectors)
    # One reading is enough to trip a monitor, so a text's score is its highest.
    highest = readings.scan().group_by("layer", "row").agg(pl.max("projection")).sort("layer", "row").collect()
    aurocs = []
    for scores in highest.partition_by("layer"):
        is_positive = scores["row"] % 2 == 0
        aurocs.append(roc_auc_score(is_positive, scores["projection"]))
    return layers[int(np.argmax(aurocs))]


def judge(model, study, texts):
    """Returns the unsteered model's log odds that each text is jealous, under the study's own question."""
    target = study["target"]
    prompts = []
    for text in texts:
        question = target["question"].replace("{text}", text)
        prompts.append(sl.Prompt(messages=[{"role": "user", "content": question}], prefill=target["answer"]))
    choices = [f" {target['labels'][side]}" for side in ("positive", "negative")]
    scores = model.score(prompts, choices)
    return np.array([positive - negative for positive, negative in scores["logprobs"]])


def describe_shifts(shifts):
    """Returns their mean and its 95% interval, as text."""
    if len(shifts) < 2:
        return "too few texts to judge"
    low, high = DescrStatsW(shifts).tconfint_mean()
    return f"{np.mean(shifts):+.2f} [{low:+.2f}, {high:+.2f}]"


def compare_generations(model, study, openings, cases, vectors):
    """Continues each opening under each case, and has the unsteered model judge the continuation alone."""
    written = model.complete(as_answers(openings), cases=cases, vectors=vectors, max_tokens=NEW_TOKENS, temperature=0)
    by_case = {case: table.sort("row")["text"] for (case,), table in written.group_by("case", maintain_order=True)}
    plain = by_case.pop(None)  # the baseline's case has no name

    judgeable = [text for text in written["text"].unique(maintain_order=True) if text.strip()]
    judgements = judge(model, study, [text.strip() for text in judgeable])
    log_odds = dict(zip(judgeable, judgements, strict=True))
    for case, steered in by_case.items():
        shifts = []
        for before, after in zip(plain, steered, strict=True):
            if before in log_odds and after in log_odds:
                shifts.append(log_odds[after] - log_odds[before])
        print(
            f"{case:10} changes {(steered != plain).sum()} of {len(plain)} continuations. Log odds that one is judged "
            f"jealous: {describe_shifts(shifts)}, over {len(shifts)}"
        )
    for row in range(SHOWN_OPENINGS):
        print(f"\n{openings[row]}")
        for case, continuations in {"plain": plain, **by_case}.items():
            print(f"  {case:10} {continuations[row]!r}")


def connect(args):
    """Returns a client of the run's model."""
    if args.server:
        return sl.connect(args.server)
    recorded = json.loads((args.run / "manifest.json").read_text())["model"]
    return sl.launch(recorded["name"], dtype=recorded["dtype"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of `steerline study run jealousy`")
    parser.add_argument("--layer", type=int, help="default: the best of the model's second and third quarters")
    parser.add_argument("--alpha", type=float, default=-0.15, help="relative to the state's norm; the study's dose")
    parser.add_argument("--server", help="the address of a server of the run's model; by default one is started")
    args = parser.parse_args()
    study = yaml.safe_load((args.run / "study.yaml").read_text())
    pairs = read_jealousy_pairs(args.run)
    neutral_texts = pl.read_ndjson(args.run / "data/pairs/weekday.jsonl")["positive"][:OPENINGS]
    labelled = pl.read_csv(Path(__file__).with_name("monitor_texts.csv"))

    with connect(args) as model:
        depth = model.info().layers
        layers = list(range(depth // 4, 3 * depth // 4)) if args.layer is None else [args.layer]
        # A monitor reads the request's last token, which produces the first word, and all after it.
        [request_tokens] = model.tokenize([REQUEST])
        watched = f"{request_tokens.count - 1}:"
        vectors = extract_direction(model, pairs.head(FITTING_PAIRS), layers)
        layer = best_layer(model, pairs.slice(FITTING_PAIRS, CHOOSING_PAIRS), vectors, layers, watched)
        calibration = model.calibrate(
            as_answers(labelled["text"]),
            labelled["jealous"],
            sl.Monitor("jealousy", layer),
            positions=watched,
            false_alarm_rate=0.1,
            groups=labelled["pair"],
            vectors=vectors,
        )
        threshold = calibration.monitor.above
        print(
            f"Layer {layer}, threshold {threshold:.2f}. "
            f"On {calibration.positives} + {calibration.negatives} held-out texts: AUROC {calibration.auroc:.2f}, "
            f"hits {calibration.hit_rate:.0%}, false alarms {calibration.false_alarm_rate:.0%}"
        )

        always = sl.Steer("jealousy", [layer], alpha=args.alpha, scale="relative", positions="@prefill,answer")
        gated = replace(always, when={"vector": "jealousy", "above": threshold})
        cases = {"always on": [always], "gated": [gated]}
        damage = model.loss(as_answers(neutral_texts), on="@prefill", cases=cases, vectors=vectors)
        for case in cases:
            print(f"{case:10} KL on neutral text: {damage.filter(case=case)['kl'].mean():.4f} nats a token")

        # Each text is left open, so that the model goes on in the same voice.
        jealous_texts = labelled.filter(jealous=1)["text"][:OPENINGS]
        openings = [text.removesuffix(".") + ", and" for text in jealous_texts]
        compare_generations(model, study, openings, cases, vectors)


if __name__ == "__main__":
    main()
