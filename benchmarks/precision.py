"""How far half precision moves small effects from float32's, and how often `noise` covers that.

The last release can run `write_tables` too, since it uses the public SDK alone. See docs/performance.md.
"""

import argparse
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import steerline as sl
from inputs import CHOICES, directions, rating_prompts, story_prompts
from remote import importing_from

DOSES = [0.003, 0.01, 0.03]  # as shares of the state's norm
NAMES = ["Mary", "John", "Anna", "Paul", "Kate", "Mark", "Lucy", "Tom"]
PLACES = ["shop", "park", "school", "station", "beach", "office"]


def name_pairs(count, seed):
    """Returns prompts whose answer is the name that is not repeated, and sources that repeat the other one."""
    rng = np.random.default_rng(seed)
    prompts = []
    sources = []
    for _ in range(count):
        first, second = rng.choice(NAMES, 2, replace=False)
        start = f"When {first} and {second} went to the {rng.choice(PLACES)},"
        prompts.append(sl.Prompt(f"{start} {first} gave a book to", choices=[f" {first}", f" {second}"]))
        sources.append(sl.Prompt(f"{start} {second} gave a book to"))
    return prompts, sources


def write_tables(model, dtype, seed, out):
    """Runs each workload on one set of prompts, and writes its table into `out`."""
    out.mkdir(parents=True, exist_ok=True)
    with sl.launch(model, dtype=dtype) as client:
        info = client.info()
        vectors = sl.Vectors(directions(info.layers, info.hidden, 2))
        layers = np.linspace(1, info.layers - 1, 8).round().astype(int).tolist()
        grid = {"vectors": vectors, "layers": layers, "alphas": DOSES, "scale": "relative"}
        ratings = rating_prompts(16, seed)
        stories = [f"{story} Was that wise? Answer:" for story in story_prompts(16, seed, sentences=1)]
        yes_no = [" Yes", " No"]
        prompts, sources = name_pairs(8, seed)
        tables = {
            "sweep, last token, common start": client.sweep(ratings, CHOICES, positions="last", **grid),
            "sweep, last token, unrelated prompts": client.sweep(stories, yes_no, positions="last", **grid),
            "sweep, every token, common start": client.sweep(ratings[:6], CHOICES, **grid),
            "sweep, every token, unrelated prompts": client.sweep(stories, yes_no, **grid),
            "loss": client.loss(stories[:8], **grid),
            "patch by position": client.patch(prompts, sources, layers=layers, positions="-5:"),
            "patch by head": client.patch(prompts, sources, layers=layers, site="heads", by="layer,head"),
        }
    for name, table in tables.items():
        table.write_parquet(out / f"{name}.parquet")


def run_apart(args, seed, dtype, contender, release=None):
    """Writes the tables in a process of its own, which imports Steerline from the folder `release`, if given."""
    environment = dict(os.environ)
    if release:
        environment |= importing_from(release)
    command = [sys.executable, __file__, "--model", args.model, "--dtype", dtype, "--seed", str(seed)]
    subprocess.run([*command, "--out", args.out / contender / str(seed)], env=environment, check=True)


def summary_of(folder, file_name, seeds):
    """Returns one workload's effects for all the sets of prompts, without any baselines."""
    summary = pl.concat([sl.summary(pl.read_parquet(folder / str(seed) / file_name)) for seed in seeds])
    if "case" in summary.columns:
        return summary.filter(pl.col("case").is_not_null())
    return summary


def compare(exact, half):
    """Returns the figures of one workload, from its summaries in float32 and in half precision."""
    error = (half["effect"] - exact["effect"]).abs()
    figures = {
        "effects": len(exact),
        "rms_effect": np.sqrt((exact["effect"] ** 2).mean()),
        "rms_error": np.sqrt((error**2).mean()),
    }
    if "noise" in half.columns:
        figures["median_noise"] = half["noise"].median()
        figures["covered"] = (error <= half["noise"]).mean()
        wrong_sign = half["effect"].sign() != exact["effect"].sign()
        figures["wrong_sign_unmarked"] = (wrong_sign & ~half["within_noise"]).sum()
    if "kl" in half.columns:
        ratios = half["kl"] / exact["kl"]
        for dose in DOSES:
            figures[f"kl_ratio_{dose}"] = ratios.filter(half["alpha"] == dose).median()
    if "kl_noise" in half.columns:
        figures["kl_covered"] = ((half["kl"] - exact["kl"]).abs() <= half["kl_noise"]).mean()
        figures["kl_doubled_unmarked"] = ((ratios > 2) & ~half["kl_within_noise"]).sum()
    return figures


def report(out, contenders, seeds):
    rows = []
    for path in sorted((out / "float32" / "0").glob("*.parquet")):
        exact = summary_of(out / "float32", path.name, seeds)
        for contender in contenders:
            figures = compare(exact, summary_of(out / contender, path.name, seeds))
            rows.append({"workload": path.stem, "of": contender} | figures)
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=-1, fmt_str_lengths=60, float_precision=5):
        print(pl.from_dicts(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    # The cases of one set share their baseline's rounding, so its errors can be twice another's by luck.
    parser.add_argument("--sets", type=int, default=3, help="of prompts")
    parser.add_argument("--release", type=Path, help="a folder with the last release's source")
    parser.add_argument("--out", type=Path, default=Path("build/precision"))
    parser.add_argument("--seed", type=int, help="only write this set's tables in --dtype, and compare nothing")
    args = parser.parse_args()
    warnings.simplefilter("ignore", sl.LowMassWarning)
    if args.seed is not None:
        write_tables(args.model, args.dtype, args.seed, args.out)
        return
    seeds = range(args.sets)
    for seed in seeds:
        run_apart(args, seed, "float32", "float32")
        run_apart(args, seed, args.dtype, "steerline")
        if args.release:
            run_apart(args, seed, args.dtype, "release", args.release)
    contenders = ["steerline", "release"] if args.release else ["steerline"]
    report(args.out, contenders, seeds)


if __name__ == "__main__":
    main()
