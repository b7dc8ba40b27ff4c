"""A made-up model whose directions, weights and steering effects are known, and studies to run on it."""

import csv
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import yaml

from steerline_analysis.jobs import RateJob, ReadJob
from steerline_analysis.pipeline import Pipeline
from steerline_analysis.run_folder import ModelIdentity, RunFolder
from steerline_analysis.study import load_study
from steerline_analysis.summary import gather
from steerline_data import schemas
from steerline_data.results import Results
from steerline_data.store import Manifest, Store

AXES = ["fire", "spark", "fuel", "hue", "air", "readout"]


def write_study(folder, pairs=40, families=24, factors=("spark", "fuel"), placebos=("hue",), **changes):
    """A study of `fire`. Each text spells out its levels, as `spark=1`, which is what the world reads."""
    folder.mkdir(parents=True, exist_ok=True)
    terms = [*factors, *placebos]
    for name in ["fire", *terms]:
        rows = [
            {"id": f"p{i}", "positive": f"{name}=1 case {i}", "negative": f"{name}=0 case {i}"} for i in range(pairs)
        ]
        write_rows(folder / f"{name}.csv", rows)
    slots = {f"{name}_{level}": f"{name}={level}" for name in terms for level in (1, 0)}
    write_rows(folder / "families.csv", [{"family": f"f{i}", "scene": f"scene {i}", **slots} for i in range(families)])

    def concept(name):
        labels = {"positive": "Yes", "negative": "No"}
        return {"name": name, "question": name + "? {text}", "answer": "Say", "labels": labels, "pairs": f"{name}.csv"}

    truth = [{"when": dict.fromkeys(factors, 1), "value": 5}, {"when": {factors[0]: 1}, "value": 2}, {"value": 1}]
    spec = {
        "version": 1,
        "title": "Fire",
        "format": "raw",
        "target": concept("fire"),
        "factors": [concept(name) for name in factors],
        "placebos": [concept(name) for name in placebos],
        "vignettes": {"families": "families.csv", "slots": ["scene", *terms], "truth": truth},
        "rating": {
            "question": "From {low} to {high}: {text}",
            "answer": "Rating: ",
            "scale": [1, 2, 3, 4, 5],
            "low_set": {"truth": 2, "rating": 2.5},
            "high_set": {"truth": 5, "rating": 2.5},
        },
        "published_alphas": {"world": 0.3, "other": 3000},
    }
    if len(factors) > 1:
        spec["theory"] = {"trigger": factors[0], "amplifier": factors[1]}
    (folder / "study.yaml").write_text(yaml.safe_dump(spec | changes), encoding="utf-8")
    return folder / "study.yaml"


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@dataclass
class World:
    """Every concept has an axis at each layer: one set of axes in the first half, and another in the second."""

    seed: int = 0
    layers: int = 4
    hidden: int = 48
    name: str = "made-up/world"
    signal: float = 6.0
    """How far apart a pair's sides are along their axis, against noise of 1 in every dimension."""
    weights: dict = field(default_factory=lambda: {"spark": [0.6] * 4, "fuel": [0.8] * 4})
    """By layer: what a vignette's place on a term's axis adds to its place on the target's."""
    interaction: float = 0.0
    scenery: float = 1.0
    """How much families differ, off the concepts' axes. Without it the vignettes are a low-rank cloud."""
    gains: dict = field(default_factory=lambda: {"spark": [0, 0, 2, 1], "fuel": [0, 0, 2, 1]})
    """By layer: the rating's shift for each unit of alpha along a term's axis."""
    lean: float = 0.0
    """Added to the positive label's log odds."""
    floor: float = 1.6
    """The rating with no factor present; each adds 0.6."""
    follows_scale: bool = True

    @property
    def identity(self):
        return ModelIdentity(name=self.name, revision="r", dtype="float32", layers=self.layers, hidden=self.hidden)

    def random(self, *about):
        return np.random.default_rng([self.seed, zlib.crc32(repr(about).encode())])

    def axis(self, name):
        """[layers, hidden]; the axes of different names are orthogonal."""
        index = AXES.index(name)
        halves = [np.linalg.qr(self.random("axes", half).normal(size=(self.hidden, 6)))[0][:, index] for half in (0, 1)]
        return np.array([halves[layer >= self.layers // 2] for layer in range(self.layers)])

    def tables(self, job):
        """What the service would write into each of the job's folders."""
        if isinstance(job, ReadJob):
            states = self._states(job)
            # The answer is read off the last state, noise and all, so a filter on it leaks into the kept pairs.
            reader = self.axis("readout")[-1] + (job.name != "vignettes" and self.axis(job.name)[-1])
            odds = states[:, -1] @ reader + self.lean
            logprobs = np.log(0.9) - np.logaddexp(0, np.stack([-odds, odds], axis=1))
            scores = self._table(job, "score", {"choices": [" Yes", " No"]}, 1, logprobs=list(logprobs), mass=0.9)
            flat = pa.FixedSizeListArray.from_arrays(states.astype(np.float32).ravel(), self.hidden)
            layers = list(range(self.layers))
            dump = self._table(
                job, "dump", {"layers": layers}, self.layers, layer=layers * len(states), activation=flat
            )
            return [dump, scores]
        if isinstance(job, RateJob):
            return [self._table(job, "score", {}, 1, expected=self._ratings(job), mass=0.9)]
        return [self._sweep(job)]

    def _levels(self, job):
        found = [dict(re.findall(r"(\w+)=([01])", prompt.text)) for prompt in job.prompts]
        return {name: np.array([float(levels[name]) for levels in found]) for name in found[0]}

    def _by_family(self, job, about, size=()):
        families = [prompt.id.rpartition(":")[0] for prompt in job.prompts]
        draws = {family: self.random(about, family).normal(size=size) for family in set(families)}
        return np.array([draws[family] for family in families])

    def _states(self, job):
        shape = (self.layers, self.hidden)
        states = self.random("noise", job.name).normal(size=(len(job.prompts), *shape))
        levels = self._levels(job)
        if job.name != "vignettes":
            return states + self.signal * (levels[job.name] - 0.5)[:, None, None] * self.axis(job.name)
        scenes = self._by_family(job, "scene", shape)
        for axis in map(self.axis, AXES):
            scenes -= (scenes * axis).sum(axis=-1, keepdims=True) * axis
        states = 0.2 * states + self.scenery * scenes
        if not self.signal:  # a low-rank cloud, most of it along what the answers are read from
            return states + 3 * self._by_family(job, "cloud")[:, None, None] * self.axis("readout")
        for name, level in levels.items():
            sign = (2 * level - 1)[:, None, None]
            weight = np.array(self.weights.get(name, [0] * self.layers))[:, None]
            states += 3 * sign * (self.axis(name) + weight * self.axis("fire"))
        if self.interaction:
            both = (2 * levels["spark"] - 1) * (2 * levels["fuel"] - 1)
            states += 3 * self.interaction * both[:, None, None] * self.axis("fire")
        return states

    def _ratings(self, job):
        present = sum(level for name, level in self._levels(job).items() if name != "hue")
        return self.floor + 0.6 * present + 0.05 * self._by_family(job, "rating")

    def _gain(self, job, name):
        return np.array(self.gains[name])

    def _responsiveness(self, job):
        return 1 + 0.2 * self._by_family(job, "response")

    def _sweep(self, job):
        baseline = self._ratings(job)
        # As in a real model, any push moves the rating a little, and alike in every family.
        response = 0.3 * self.axis("readout")
        response += sum(self._gain(job, name)[:, None] * self.axis(name) for name in self.gains)
        steers = [(name, layer, alpha) for name in job.vectors for layer in job.layers for alpha in job.alphas]
        size = -0.1 if job.op == "project_out" else 1
        shifts = np.array([size * alpha * job.vectors[name][layer] @ response[layer] for name, layer, alpha in steers])
        shifts = shifts * self._responsiveness(job)[:, None]
        shifts += 0.01 * self._by_family(job, ("jitter", job.name), len(steers))
        expected = baseline[:, None] + np.column_stack([np.zeros(len(baseline)), shifts])
        if job.name.startswith("reversed") and not self.follows_scale:
            expected = 6 - expected
        vector, layer, alpha = (list(column) * len(baseline) for column in zip((None,) * 3, *steers, strict=True))
        columns = {"vector": vector, "layer": layer, "alpha": alpha, "expected": expected.ravel(), "mass": 0.9}
        return self._table(job, "sweep", {}, 1 + len(steers), **columns)

    def _table(self, job, kind, request, per_prompt, **columns):
        schema = {"score": schemas.SCORE, "sweep": schemas.SWEEP, "dump": schemas.activations(self.hidden)}[kind]
        rows = np.repeat(np.arange(len(job.prompts)), per_prompt)
        columns |= {"row": rows, "id": np.array([prompt.id for prompt in job.prompts])[rows]}
        if "mass" in columns:
            columns["mass"] = np.full(len(rows), columns["mass"])
        table = pa.table([columns.get(f.name, pa.nulls(len(rows), f.type)) for f in schema], schema=schema)
        manifest = Manifest(
            kind=kind, model=self.name, revision="r", dtype="float32", request=request, input_hash=job.hash,
            rows=len(job.prompts),
        )  # fmt: skip
        return manifest, table


def run_on_disk(world, study, out: Path):
    """Does the work that `out` lacks, as the runner would. Returns the pipeline and the names of the jobs done."""
    run = RunFolder.begin(out, study, world.identity, "made-up")
    pipeline, done = Pipeline(run), []
    for stage in pipeline.stages():
        for job in stage:
            run.prepare(job)
            if run.holds(job):
                continue
            done.append(job.name)
            for folder, (manifest, table) in zip(job.folders, world.tables(job), strict=True):
                store, per_prompt = Store(out / folder, manifest), len(table) // manifest.rows
                for rows in store.missing():
                    with store.shard(rows) as file:
                        file.write(table.slice(rows.start * per_prompt, len(rows) * per_prompt))
                store.finish()
    return pipeline, done


def findings_of(world, study):
    """The whole analysis, with the world's tables handed over in memory."""
    made = {}

    def open_job(job):
        if job.hash not in made:
            made[job.hash] = [Results(manifest, table) for manifest, table in world.tables(job)]
        return made[job.hash]

    run = SimpleNamespace(
        study=load_study(study) if isinstance(study, Path) else study,
        manifest=SimpleNamespace(model=world.identity),
        open=open_job,
        require=lambda jobs: None,
        settle=lambda vectors: vectors,
    )
    return gather(Pipeline(run))


def verdicts(findings):
    return {claim["number"]: claim["verdict"] for claim in findings.summary["claims"]}
