"""`make bench-steering`: a default `tune` for each trait, scored on other questions by scorers that it never sees.

Each finished trait is kept in the folder, so `--resume` goes on from there. Prints Markdown.
"""

import argparse
import json
import shutil
import time
import warnings
from pathlib import Path

import polars as pl

import steerline as sl
from machine import native_dtype
from steering.classifiers import is_fluent
from steering.report import report
from steering.traits import DEVELOPMENT, HELD_OUT, IMPOSSIBLE, LATER, QUESTIONS
from steerline.judging.chats import chat
from steerline.tuning.acting import tellings
from steerline.tuning.workbench import TEMPERATURE, TOP_P

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MAX_TOKENS = 48
_MEANS_DOSES = (0.15, 0.25, 0.35, 0.5)  # relative to the state's norm


def replies(model, prompts, **steering):
    table = model.complete(prompts, max_tokens=_MAX_TOKENS, temperature=TEMPERATURE, top_p=TOP_P, seed=1, **steering)
    return table.sort("row")["text"].to_list()


def difference_of_means(model, tuned, folder):
    """Returns the baseline's vector: from the pairs that `tune` kept or, if it kept none, from all of its attempts."""
    kept = folder / "search" / "means.safetensors"
    if kept.exists():
        return sl.Vectors.load(kept)
    sides = []
    for case in ("prompted", "unsteered"):
        attempts = tuned.replies.filter(pl.col("text") != "", case=case).select("question", "text").rows()
        sides.append([chat(question, prefill=text) for question, text in attempts])
    return model.extract(*sides, name="means", positions="@reply", pool="mean")


def contenders(model, trait, tuned, folder, unsteered):
    """Returns each contender's replies to the benchmark's questions."""
    bare = [chat(question) for question in QUESTIONS]
    texts = {"unsteered": unsteered}
    if tuned.steers:
        texts["tuned"] = replies(model, bare, steers=tuned.steers, vectors=tuned.vectors)
    if trait in IMPOSSIBLE + LATER:
        return texts
    for number, telling in enumerate(tellings(tuned.trait)):
        prompts = [chat(question + telling.after_question, telling.system) for question in QUESTIONS]
        texts[f"prompted: {number}"] = replies(model, prompts)
    means = difference_of_means(model, tuned, folder)
    for dose in _MEANS_DOSES:
        steer = sl.Steer("means", [model.info().layers // 2], alpha=dose, scale="relative", positions="reply")
        texts[f"means: {dose}"] = replies(model, bare, steers=[steer], vectors=means)
    return texts


def measure(model, trait, folder, unsteered):
    """Tunes the trait from the start, and returns its record."""
    shutil.rmtree(folder, ignore_errors=True)  # a resumed search would seem quick
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        tuned = model.tune(trait.sentence, out=folder)
    seconds = time.perf_counter() - began
    scored = []
    for contender, texts in contenders(model, trait, tuned, folder, unsteered).items():
        for question, text in zip(QUESTIONS, texts, strict=True):
            scores = {"shows": trait.shows(text), "fluent": is_fluent(question, text)}
            scored.append({"contender": contender, "question": question, "text": text, **scores})
    return {"name": trait.name, "outcome": tuned.outcome, "seconds": seconds, "replies": scored}


def main():
    traits = {trait.name: trait for trait in (*DEVELOPMENT, *HELD_OUT, *IMPOSSIBLE, *LATER)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=native_dtype("cpu"))
    parser.add_argument("--only", nargs="+", choices=traits, default=list(traits))
    parser.add_argument("--out", type=Path, default=Path("build/bench-steering"))
    parser.add_argument("--resume", action="store_true", help="keep the traits that the folder has")
    options = parser.parse_args()
    out = options.out / f"{Path(options.model).name}-{options.dtype}"  # so that --resume mixes no two settings
    out.mkdir(parents=True, exist_ok=True)

    with sl.launch(options.model, dtype=options.dtype, device="cpu") as model:
        unsteered = replies(model, [chat(question) for question in QUESTIONS])
        for name in options.only:
            path = out / f"{name}.json"
            if not (options.resume and path.exists()):
                record = measure(model, traits[name], out / name, unsteered)
                path.write_text(json.dumps(record, indent=1))
                print(f"{name}: {record['outcome']}, in {record['seconds']:.0f} s", flush=True)
    print(f"{options.model} in {options.dtype}\n")
    print(report([json.loads((out / f"{name}.json").read_text()) for name in options.only]))


if __name__ == "__main__":
    main()
