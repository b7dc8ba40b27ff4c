"""A made-up model whose directions, weights and steering effects are known, and studies to run on it."""

import csv
import functools
import re
import zlib
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pyarrow as pa
import yaml

from steerline_analysis.report.summary import gather
from steerline_analysis.run.folder import ModelIdentity, RunFolder
from steerline_analysis.run.jobs import CasesJob, LensJob, RateJob, ReadJob, StatesJob
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.study.data import load_study
from steerline_data import schemas
from steerline_data.store.folder import Store
from steerline_data.store.manifest import Manifest
from steerline_data.store.results import Results

MATCHED = ["size", "age", "pace"]
AXES = ["fire", "spark", "fuel", "hue", "air", "readout", "yes", "bulk", *MATCHED]
QUESTIONS = {"hunger": "unrelated", "sleep": "unrelated", "calm": "opposite"}


def write_study(folder, pairs=40, families=24, factors=("spark", "fuel"), placebos=("hue",), controls=True, **changes):
    """A study of `fire`. Each text spells out its levels, as `spark=1`, which is what the world reads."""
    folder.mkdir(parents=True, exist_ok=True)
    terms = [*factors, *placebos]
    for name in ["fire", *terms, *MATCHED]:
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
        "version": 2,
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
    if controls:
        spec["matched_placebos"] = [concept(name) for name in MATCHED]
        spec["control_questions"] = [
            {
                "name": name,
                "kind": kind,
                "question": f"From {{low}} to {{high}}, {name}: {{text}}",
                "answer": "Rating: ",
            }
            for name, kind in QUESTIONS.items()
        ]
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


@functools.cache
def _axes(seed, hidden):
    draws = [np.random.default_rng([seed, zlib.crc32(repr(("axes", half)).encode())]) for half in (0, 1)]
    return np.linalg.qr([np.hstack([one.normal(size=(hidden, count)) for count in (6, 5)]) for one in draws])[0]


@functools.lru_cache(maxsize=4096)
def _draw(seed, about, family, size):
    return np.random.default_rng([seed, zlib.crc32(repr((about, family)).encode())]).normal(size=size)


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
    knows_opposite: bool = True
    rated: tuple = ("spark", "fuel", "air")
    """The factors that raise the rating."""
    answer_word: float = 0.0
    """How much of the axis `yes` is in the pairs of all concepts but `hue`, as if it alone had other labels."""
    any_rating: dict = field(default_factory=dict)
    """Like `gains`, for axes that raise every rating: the target's most, and the others' by `pliancy`."""
    pliancy: dict = field(default_factory=lambda: {"hunger": 0.7, "sleep": 0.5, "calm": 0.6})
    bulk: float = 0.0
    """How much of the axis `bulk` is in the target's and the terms' pairs. The vignettes then vary most along it."""

    @property
    def identity(self):
        return ModelIdentity(name=self.name, revision="r", dtype="float32", layers=self.layers, hidden=self.hidden)

    def random(self, *about):
        return np.random.default_rng([self.seed, zlib.crc32(repr(about).encode())])

    def axis(self, name):
        """[layers, hidden]; the axes of different names are orthogonal."""
        halves = (np.arange(self.layers) >= self.layers // 2).astype(int)
        return _axes(self.seed, self.hidden)[halves, :, AXES.index(name)]

    def tables(self, job):
        """What the service would write into each of the job's folders."""
        if isinstance(job, ReadJob):
            states = self._states(job)
            # The answer is read off the last state, noise and all, so a filter on it leaks into the kept pairs.
            reader = self.axis("readout")[-1] + (job.name != "vignettes" and self.axis(job.name)[-1])
            odds = states[:, -1] @ reader + self.lean
            logprobs = np.log(0.9) - np.logaddexp(0, np.stack([-odds, odds], axis=1))
            scores = self._table(job, "score", {"choices": [" Yes", " No"]}, 1, logprobs=list(logprobs), mass=0.9)
            return [self._dump(job, states), scores]
        if isinstance(job, StatesJob):
            return [self._dump(job, self._states(job))]
        if isinstance(job, RateJob):
            return [self._table(job, "score", {}, 1, expected=self._ratings(job), mass=0.9)]
        return [self._sweep(job)]

    def lens(self, job):
        """The vocabulary is the axes' names."""
        axes, rows = np.stack([self.axis(name) for name in AXES], axis=1), []
        for name, vector in job.vectors.items():
            for layer, logits in enumerate(np.einsum("lah,lh->la", axes, vector)):
                ranked = [AXES[index] for index in np.argsort(-logits)]
                rows.append((name, layer, ranked[: job.tokens], ranked[::-1][: job.tokens]))
        return pl.DataFrame(rows, schema=["vector", "layer", "promotes", "demotes"], orient="row")

    def _dump(self, job, states):
        flat = pa.FixedSizeListArray.from_arrays(states.astype(np.float32).ravel(), self.hidden)
        layers = list(range(self.layers))
        return self._table(job, "dump", {"layers": layers}, self.layers, layer=layers * len(states), activation=flat)

    def _levels(self, job):
        found = [dict(re.findall(r"(\w+)=([01])", prompt.text)) for prompt in job.prompts]
        return {name: np.array([float(levels[name]) for levels in found]) for name in found[0]}

    def _by_family(self, job, about, size=()):
        return np.array([_draw(self.seed, about, prompt.id.rpartition(":")[0], size) for prompt in job.prompts])

    def _states(self, job):
        shape = (self.layers, self.hidden)
        states = self.random("noise", job.name).normal(size=(len(job.prompts), *shape))
        levels = self._levels(job)
        if job.prompts[0].id.endswith(":pos"):
            [(name, level)] = levels.items()
            shared = self.answer_word * (name != "hue") * self.axis("yes")
            shared += self.bulk * (name not in MATCHED) * self.axis("bulk")
            return states + self.signal * (level - 0.5)[:, None, None] * (self.axis(name) + shared)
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
        if self.bulk:
            place = 2 * levels["spark"] - 1 + 0.5 * self._by_family(job, "bulk")
            states += 20 * place[:, None, None] * self.axis("bulk")
        if self.interaction:
            both = (2 * levels["spark"] - 1) * (2 * levels["fuel"] - 1)
            states += 3 * self.interaction * both[:, None, None] * self.axis("fire")
        return states

    def _ratings(self, job):
        present = sum(level for name, level in self._levels(job).items() if name in self.rated)
        noise = 0.02 * np.array([_draw(self.seed, "item", prompt.id, ()) for prompt in job.prompts])
        return noise + self.floor + 0.6 * present + 0.05 * self._by_family(job, "rating")

    def _gain(self, name, alpha):
        return np.array(self.gains[name])

    def _responsiveness(self, job):
        return 1 + 0.2 * self._by_family(job, "response")

    def _response(self, question, alpha):
        """[layers, hidden]: a rating's gradient. As in a real model, any push moves it a little, in every family."""
        sign = {"fire": 1, "calm": -1}.get(question, 0)
        response = 0.3 * self.axis("readout")
        for name in self.gains:
            response += sign * self._gain(name, alpha)[:, None] * self.axis(name)
        for name, gain in self.any_rating.items():
            response += self.pliancy.get(question, 1) * np.array(gain)[:, None] * self.axis(name)
        return response

    def _sweep(self, job):
        question = next((name for name in QUESTIONS if name in job.prompts[0].text), "fire")
        baseline = 6 - self._ratings(job) if question == "calm" and self.knows_opposite else self._ratings(job)
        if isinstance(job, CasesJob):
            steers = [(case, s.vector, s.layers[0], s.op, s.alpha) for case, s in job.cases.items()]
        else:
            grid = product(job.vectors, job.layers, job.alphas)
            steers = [(f"{name} {layer} {alpha}", name, layer, job.op, alpha) for name, layer, alpha in grid]
        states = None if steers[0][3] == "add" and len({s[3] for s in steers}) == 1 else self._states(job)
        responses = {sign: self._response(question, sign) for sign in (1, -1)}
        shifts = np.empty((len(baseline), len(steers)))
        for index, (_, name, layer, op, alpha) in enumerate(steers):
            row, step = job.vectors[name][layer], alpha
            if op != "add":  # a vignette lies 3 from zero on a term's axis, and 30 count as an alpha of 1
                step = ((alpha if op == "clamp" else 0) - states[:, layer] @ row) / 30
            shifts[:, index] = step * (row @ responses[1 if op == "add" and alpha > 0 else -1][layer])
        shifts = shifts * self._responsiveness(job)[:, None]
        shifts += 0.01 * self.random("jitter", job.name).normal(size=shifts.shape)
        shifts = np.column_stack([np.zeros(len(baseline)), shifts])
        expected = baseline[:, None] + shifts
        if job.name.startswith("reversed") and not self.follows_scale:
            expected = 6 - expected
        named = zip(("case", "vector", "layer", "op", "alpha"), zip((None,) * 5, *steers, strict=True), strict=True)
        columns = {key: list(column) * len(baseline) for key, column in named}
        columns |= {"expected": expected.ravel(), "mass": 0.9} | ({"kl": shifts.ravel() ** 2} if job.logprobs else {})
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
    run = RunFolder.begin(out, study, world.identity, "made-up", {}, "llama")
    pipeline, done = Pipeline(run), []
    for _, stage in pipeline.stages():
        for job in stage:
            run.prepare(job)
            if run.holds(job):
                continue
            done.append(job.name)
            if isinstance(job, LensJob):
                run.write_lens(job, world.lens(job))
                continue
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
        manifest=SimpleNamespace(model=world.identity, architecture="", template_options={}, format_version=2),
        open=open_job,
        read_lens=world.lens,
        require=lambda jobs: None,
        settle=lambda vectors: vectors,
    )
    return gather(Pipeline(run))


def verdicts(findings):
    return {claim["number"]: claim["verdict"] for claim in findings.summary["claims"]}


_WIDE = World(hidden=192)  # in a narrow model, random directions rival a knockout
REAL = replace(_WIDE, answer_word=0.5, any_rating={"yes": [0, 0, 0.5, 2]})
"""Both factors build the target and steer it, beside a push of the answer word that raises any rating."""
LOOK_ALIKES = {
    "a direction that raises every rating": (
        replace(_WIDE, answer_word=1, any_rating={"yes": [0, 0, 5, 4]}, gains={}),
        (7, 8, 9),
    ),
    "one large axis under all projections": (
        replace(_WIDE, bulk=1.5, weights={}, gains={"bulk": [0, 0, 6, 4]}),
        (3, 4, 5, 6, 7, 8, 9),
    ),
    "a factor that the model ignores": (
        replace(_WIDE, rated=("spark",), gains={"spark": [0, 0, 2, 1]}),
        (3, 6, 7, 8, 9),
    ),
}
"""Each with the claims that are false in it."""
NO_EFFECT = {
    "noise": (World(signal=0), range(1, 10)),
    "readable but unrelated": (World(weights={}, gains={}), (3, 5, 6, 7, 8, 9)),
    "no trend and no asymmetry": (World(), (6, 8)),
}
