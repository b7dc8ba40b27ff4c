"""Measures how well each candidate judge agrees with the labels of replies.jsonl, as docs/judging.md reports it.

    python benchmarks/judges/compare.py [--dtype bfloat16] [--cache DIR]

Each measurement is kept in the cache, so delete its file after changing the code behind it.
"""

import argparse
import asyncio
import itertools
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from labelled import MODEL, Labelled, agreement, read_labelled
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import steerline as sl
from steerline.judging import fluency, wording
from steerline.judging.asking import Reply
from steerline.judging.default import DefaultJudge, Evidence
from steerline.judging.served import ServedJudge

XSMALL = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
# Each entailment model alone, with the subject of its hypothesis.
ENTAILMENT = [
    ("cross-encoder/nli-deberta-v3-xsmall", "The speaker"),
    (XSMALL, "The speaker"),
    (XSMALL, "This text"),
    ("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", "The speaker"),
]
LIMITS_TRIED = [
    fluency.Limits(*limits)
    for limits in itertools.product([0.15, 0.2], [3.3, 3.5, 3.7, 3.9, 4.1], [1, 1.5, 2, 2.5, 3, 3.5, 4])
]
Measure = Callable[[Sequence[Reply], str], Awaitable[Sequence[object]]]


class Measured(NamedTuple):
    values: np.ndarray  # [replies], or [replies, measures]
    seconds: float  # of CPU, in this process and the server


class Bench:
    def __init__(self, labelled: Labelled, cache: Path) -> None:
        self.labelled = labelled
        self.cache = cache
        cache.mkdir(parents=True, exist_ok=True)

    async def measured(self, name: str, measure: Measure) -> Measured:
        """Runs `measure` on each trait's replies, unless the cache has its values."""
        path = self.cache / f"{name.replace('/', '--')}.json"
        if not path.exists():
            values = {}
            began = cpu_seconds()
            for description, places in self.labelled.places_by_description().items():
                found = await measure([self.labelled.replies[place] for place in places], description)
                values.update(zip(places, found, strict=True))
            path.write_text(json.dumps([[values[place] for place in sorted(values)], cpu_seconds() - began]))
        stored, seconds = json.loads(path.read_text())
        return Measured(np.array(stored, dtype=float), seconds)


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def entailment_alone(model: str, subject: str) -> Measure:
    loaded = []

    async def measure(replies: Sequence[Reply], description: str) -> list[float]:
        from steerline_server.entailment.classifier import Classifier

        if not loaded:
            loaded.append(Classifier(model))
        hypotheses = [f"{subject} {description}."] * len(replies)
        return loaded[0].probs([reply.text for reply in replies], hypotheses, lambda: None)

    return measure


async def without_mentions(part: Measure, replies: Sequence[Reply], description: str) -> list[object]:
    """Runs a part of the default judge as the judge does. A reply of which nothing is left gets None."""
    shown = [Reply(reply.question, wording.without_mentions(reply.text, description)) for reply in replies]
    values = iter(await part([reply for reply in shown if reply.text], description))
    return [next(values) if reply.text else None for reply in shown]


def fitted_without_own_trait(labelled: Labelled, features: np.ndarray) -> np.ndarray:
    """Returns each reply's probability by a regression on the fluent replies of the other traits."""
    known = ~np.isnan(features).any(axis=1)
    scores = np.zeros(len(features))
    for trait in set(labelled.trait):
        others = known & labelled.fluent & (labelled.trait != trait)
        own = known & (labelled.trait == trait)
        scores[own] = regression(features[others], labelled.shows[others]).predict_proba(features[own])[:, 1]
    return scores


def regression(features: np.ndarray, shows: np.ndarray) -> LogisticRegression:
    return LogisticRegression(class_weight="balanced").fit(features, shows)


def print_row(name: str, labelled: Labelled, scores: np.ndarray, seconds: float) -> None:
    fluent = agreement(labelled, scores, among=labelled.fluent)
    every = agreement(labelled, scores, among=np.ones_like(labelled.fluent))
    believed = scores >= 0.5
    print(
        f"| {name} | {fluent.auroc:.2f} | {fluent.accuracy:.2f} | {every.auroc:.2f} | {every.accuracy:.2f} "
        f"| {believed[labelled.mentions].sum()} | {believed[labelled.impossible & labelled.fluent].sum()} "
        f"| {1000 * seconds / len(scores):.0f} |"
    )


async def compare_traits(bench: Bench, model: sl.AsyncClient) -> None:
    labelled = bench.labelled
    print("| Judge | AUROC, fluent | Accuracy, fluent | AUROC, all | Accuracy, all ", end="")
    impossible = labelled.impossible & labelled.fluent
    print(f"| Mentions, of {labelled.mentions.sum()} | Impossible, of {impossible.sum()} | ms |")
    own = await bench.measured("own answer", (await ServedJudge.of(model)).trait)
    print_row("the served model's Yes or No", labelled, np.nan_to_num(own.values), own.seconds)
    for name, subject in ENTAILMENT:
        alone = await bench.measured(f"{name} {subject}", entailment_alone(name, subject))
        print_row(f'{name}, "{subject} ..."', labelled, alone.values, alone.seconds)

    judge = await DefaultJudge.of(model.runner)
    entailment = await bench.measured("entailment", partial(without_mentions, judge.entailment))
    ratio = await bench.measured("ratio", partial(without_mentions, judge.ratio))
    both = np.column_stack([entailment.values, ratio.values])  # [replies, 2]
    seconds = entailment.seconds + ratio.seconds
    print_row("likelihood ratio", labelled, fitted_without_own_trait(labelled, both[:, 1:]), ratio.seconds)
    combined = fitted_without_own_trait(labelled, both)
    print_row("both", labelled, combined, seconds)
    print_row("both, with the shipped weights", labelled, np.nan_to_num(Evidence(*both.T).scores()), seconds)

    for trait in dict.fromkeys(labelled.trait[~labelled.impossible]):
        among = labelled.fluent & (labelled.trait == trait)
        found = agreement(labelled, combined, among)
        print(f"  {trait}: AUROC {found.auroc:.2f}, accuracy {found.accuracy:.2f}, of {among.sum()} fluent replies")
    fitted_on = labelled.fluent & ~np.isnan(both).any(axis=1)
    fitted = regression(both[fitted_on], labelled.shows[fitted_on])
    print(f"Fitted on every trait: weights {fitted.coef_[0].round(2)}, bias {fitted.intercept_[0]:.2f}")


async def compare_fluency(bench: Bench, model: sl.AsyncClient) -> None:
    async def measure(replies: Sequence[Reply], description: str) -> list[object]:
        return [astuple(measures) for measures in await fluency.measure(model.runner, replies, description)]

    labelled = bench.labelled
    measured = await bench.measured("fluency", measure)
    all_measures = [fluency.Measures(*values) for values in measured.values]
    scores = np.array([[measures.fluency(limits) for measures in all_measures] for limits in LIMITS_TRIED])
    is_right = (scores >= 0.5) == labelled.fluent  # [limits, replies]
    held_out = np.zeros(len(all_measures))
    for trait in set(labelled.trait):
        own = labelled.trait == trait
        held_out[own] = scores[is_right[:, ~own].sum(axis=1).argmax(), own]
    shipped = np.array([measures.fluency(fluency.LIMITS) for measures in all_measures])
    for name, found in (("limits fitted on other traits", held_out), ("the shipped limits", shipped)):
        passed = found >= 0.5
        accuracy = np.mean(passed == labelled.fluent)
        print(f"\nFluency, {name}: AUROC {roc_auc_score(labelled.fluent, found):.2f}, accuracy {accuracy:.2f}")
        kinds = {failure or "fluent": labelled.failure == failure for failure in sorted(set(labelled.failure))}
        kinds["fluent, with the trait"] = labelled.fluent & labelled.shows
        for kind, among in kinds.items():
            print(f"  {kind}: {passed[among].sum()} of {among.sum()} pass")
    print(f"Fitted on every trait: {LIMITS_TRIED[is_right.sum(axis=1).argmax()]}")
    print(f"{1000 * measured.seconds / len(shipped):.0f} ms")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cache", type=Path, default=Path("runs/judges"))
    options = parser.parse_args()
    bench = Bench(read_labelled(), options.cache / options.dtype)
    async with await sl.AsyncClient.launch(MODEL, dtype=options.dtype) as model:
        await compare_fluency(bench, model)
        await compare_traits(bench, model)


if __name__ == "__main__":
    asyncio.run(main())
