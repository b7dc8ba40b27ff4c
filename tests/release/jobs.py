"""The jobs whose results the fixtures hold. Run under a release, this file writes that release's fixtures:

    python tests/release/jobs.py tests/fixtures/releases/COMMIT

The model is `studies/model`, served as the hub model tests/tiny so that no folder's path is recorded.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import steerline as sl
from steerline_data.store.folder import Store

STUDIES = Path(__file__).parents[1] / "fixtures/releases/16145fc/studies"
MODEL = "tests/tiny"
COMMIT = "1" * 40
CHOICES = [" Yes", " No"]
TEXTS = [f"the cat sat {number}" for number in range(260)]
VECTORS = sl.Vectors({"v": np.cos(np.arange(64)).reshape(4, 16)})
STEERS = [sl.Steer("v", [1], alpha=0.3, scale="relative")]
GRID = {"vectors": VECTORS, "alphas": [-1, 1], "layers": [1]}
SOURCES = [text.replace("cat", "dog") for text in TEXTS]

# Each takes a client and a folder, and fills two or more shards.
JOBS = {
    "score": lambda model, out: model.dump_scores(TEXTS, CHOICES, out, steers=STEERS, vectors=VECTORS),
    "sweep": lambda model, out: model.dump_sweep(TEXTS, CHOICES, out=out, values=[1, 0], **GRID),
    "loss": lambda model, out: model.loss(TEXTS[:130], out=out, **GRID),
    "patch": lambda model, out: model.patch(TEXTS[:66], SOURCES[:66], CHOICES, layers=[1], positions="last", out=out),
    "dump": lambda model, out: model.dump(TEXTS, out, layers=[2], labels={"even": [n % 2 == 0 for n in range(260)]}),
    "lens": lambda model, out: model.dump(TEXTS, out, layers=[2], lens=2),
    "generate": lambda model, out: model.complete(TEXTS[:24], out=out, max_tokens=3, temperature=0, **GRID),
    "seeded": lambda model, out: model.complete(TEXTS[:24], out=out, max_tokens=3, seed=7, **GRID),
}


def fill_hub_cache(cache, commits=(COMMIT,)):
    """Makes `cache` a hub's cache that holds the model at each commit. The last is its main branch."""
    repository = cache / "models--tests--tiny"
    for commit in commits:
        shutil.copytree(STUDIES / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commits[-1])
    return repository / "snapshots"


def unfinish(folder):
    """Leaves the folder as a job does that is stopped before its last shard."""
    manifest = sl.load(folder).manifest
    max(folder.glob("part-*")).unlink()
    Store(folder, manifest).close()


def write_results(out):
    with sl.launch(MODEL, dtype="float32") as model:
        for name, job in JOBS.items():
            job(model, out / name)
            unfinish(shutil.copytree(out / name, out / f"{name}_unfinished"))
        model.extract(TEXTS[:6], SOURCES[:6], name="cat").save(out / "stream.safetensors")
        model.extract(TEXTS[:6], SOURCES[:6], name="cat", site="heads").save(out / "heads.safetensors")
    with sl.launch(MODEL, dtype="bfloat16") as model:
        JOBS["sweep"](model, out / "bfloat16_unfinished")
        unfinish(out / "bfloat16_unfinished")


def run_command(*arguments):
    command = Path(sys.executable).with_name("steerline")
    subprocess.run([command, *arguments, "--model", MODEL, "--dtype", "float32"], check=True)


def write_fixtures(out):
    """Writes all of a release's fixtures into `out`, which must already hold a study in `study/`."""
    write_results(out)
    (out / "questions.txt").write_text("Is the cat on the mat?\nIs the dog in the park?\n")
    run_command("score", out / "questions.txt", "--choices", " Yes, No", "--out", out / "scores.parquet")
    run_command("generate", out / "questions.txt", "--temperature", "0", "--out", out / "texts.parquet")
    run_command("study", "run", out / "study", "--out", out / "run")
    shutil.rmtree(out / "run/figures")
    (out / "run/report.html").unlink()
    for lock in list(out.rglob(".lock")):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        fill_hub_cache(Path(cache))
        os.environ |= {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"}
        write_fixtures(Path(sys.argv[1]))
