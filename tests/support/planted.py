"""A made-up model whose directions, weights and steering effects are known, and studies to run on it."""

import csv
import functools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import yaml
from scipy.special import expit

from steerline_analysis.report.summary import gather
from steerline_analysis.run.folder import FORMAT, ModelIdentity, RunFolder
from steerline_analysis.run.jobs import CasesJob, LensJob, RateJob, ReadJob, StatesJob
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.study.data import load_study
from steerline_analysis.study.file import Labels
from steerline_data import schemas
from steerline_data.store.folder import Store
from steerline_data.store.manifest import Manifest
from steerline_data.store.results import Results

MATCHED = ["size", "age", "pace"]
AXES = ["fire", "spark", "fuel", "hue", "air", "readout", "yes", "bulk", *MATCHED]
QUESTIONS = {"hunger": "unrelated", "sleep": "unrelated", "calm": "opposite"}
MASS = 0.9
"""The probability that a world gives the choices of any question."""
SENTENCE_EFFECT = 0.6
"""What a factor's sentence adds to the rating."""
SENTENCE_DOSE = 6
"""How far it moves the states along the factor's axis."""


def write_study(folder, pairs=40, families=24, factors=("spark", "fuel"), placebos=("hue",), controls=True, **changes):
    """Writes a study of `fire`. Each text spells out its levels, as `spark=1`, which is what the world reads."""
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


def _generator(seed, *about):
    """Returns a generator whose draws depend on the seed and on what they are for, and on nothing drawn before."""
    return np.random.default_rng([seed, zlib.crc32(repr(about).encode())])


@functools.cache
def _axes(seed, hidden):
    """Returns orthonormal axes [2 halves of the model, hidden, axes]."""
    halves = []
    for half in (0, 1):
        random = _generator(seed, "axes", half)
        # Drawing them in one block would give every seed another world than the one whose rates the docs report.
        halves.append(np.hstack([random.normal(size=(hidden, count)) for count in (6, 5)]))
    return np.linalg.qr(halves).Q


@functools.lru_cache(maxsize=4096)
def _draw(seed, about, name, size):
    return _generator(seed, about, name).normal(size=size)


def family_of(prompt):
    family, _, _levels = prompt.id.rpartition(":")
    return family


class SweptCase(NamedTuple):
    """The columns that name a case in a sweep's table. The baseline has None in all."""

    case: str | None = None
    vector: str | None = None
    layer: int | None = None
    op: str | None = None
    alpha: float | None = None


class JobOutput(NamedTuple):
    manifest: Manifest
    table: pa.Table


def _swept_cases(job):
    if isinstance(job, CasesJob):
        return [
            SweptCase(name, steer.vector, steer.layers[0], steer.op, steer.alpha) for name, steer in job.cases.items()
        ]
    grid = product(job.vectors, job.layers, job.alphas)
    return [SweptCase(f"{vector} {layer} {alpha}", vector, layer, job.op, alpha) for vector, layer, alpha in grid]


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
    """What the product of the two factors' signs adds there."""
    scenery: float = 1.0
    """How much families differ, off the concepts' axes. Without it the vignettes are a low-rank cloud."""
    gains: dict = field(default_factory=lambda: {"spark": [0, 0, 2, 1], "fuel": [0, 0, 2, 1]})
    """By layer: the rating's shift for each unit of alpha along a term's axis."""
    lean: float = 0.0
    """Added to the positive label's log odds."""
    floor: float = 1.6
    """The rating with no factor present; each adds 0.6."""
    follows_scale: bool = True
    """Whether it follows a reversed scale."""
    knows_opposite: bool = True
    """Whether it rates `calm` as the opposite of `fire`."""
    rated: tuple = ("spark", "fuel", "air")
    """The factors that raise the rating."""
    answer_word: float = 0.0
    """How much of the axis `yes` is in the pairs of all concepts but `hue`, as if it alone had other labels."""
    any_rating: dict = field(default_factory=dict)
    """Like `gains`, for axes that raise every rating: the target's most, and the others' by `pliancy`."""
    pliancy: dict = field(default_factory=lambda: {"hunger": 0.7, "sleep": 0.5, "calm": 0.6})
    bulk: float = 0.0
    """How much of the axis `bulk` is in the target's and the terms' pairs. The vignettes then vary most along it."""

    tone: float = 1.0
    """How much of the factors' effect on the target's rating they have on an unrelated one."""
    used: dict = field(default_factory=lambda: {"spark": [0.2, 0.8, 0.5, 0], "fuel": [0.2, 0.5, 0.8, 0]})
    """By layer: the share of a sentence's effect on the answers that passes along its factor's axis, on its tokens."""
    carried: dict = field(default_factory=dict)
    """Like `used`, for what passes along another axis there, whichever the sentence. A whole share is a push of 6."""
    spill: float = 0.0
    """How far a push along a factor's axis on its sentence moves an unrelated rating, beyond the sentence's `tone`."""
    aliases: dict = field(default_factory=dict)
    """Concepts that lie on another one's axis."""

    @property
    def identity(self):
        return ModelIdentity(name=self.name, revision="r", dtype="float32", layers=self.layers, hidden=self.hidden)

    def axis(self, name):
        """Returns [layers, hidden]. The axes of different names are orthogonal, but for `aliases`."""
        halves = (np.arange(self.layers) >= self.layers // 2).astype(int)
        return _axes(self.seed, self.hidden)[halves, :, AXES.index(self.aliases.get(name, name))]

    def tables(self, job):
        """Returns what the service would write into each of the job's folders."""
        if isinstance(job, ReadJob):
            states = self._states(job)
            return [self._dump(job, states), self._label_scores(job, states)]
        if isinstance(job, StatesJob):
            return [self._dump(job, self._states(job))]
        if isinstance(job, RateJob):
            return [self._output(job, "score", {}, 1, expected=self._ratings(job))]
        if job.prompts[0].spans:
            return [self._sentence_sweep(job)]
        return [self._sweep(job)]

    def lens(self, job):
        """Returns the lens's table, in a vocabulary that is the axes' names."""
        axes = np.stack([self.axis(name) for name in AXES], axis=1)  # [layers, axes, hidden]
        rows = []
        for name, vector in job.vectors.items():
            for layer, logits in enumerate(np.einsum("lah,lh->la", axes, vector)):
                ranked = [AXES[index] for index in np.argsort(-logits)]
                promotes, demotes = ranked[: job.tokens], ranked[::-1][: job.tokens]
                rows.append({"vector": name, "layer": layer, "promotes": promotes, "demotes": demotes})
        return pl.DataFrame(rows)

    def _dump(self, job, states):
        flat = pa.FixedSizeListArray.from_arrays(states.astype(np.float32).ravel(), self.hidden)
        layers = list(range(self.layers))
        return self._output(job, "dump", {"layers": layers}, self.layers, layer=layers * len(states), activation=flat)

    def _label_scores(self, job, states):
        """The answer is read off the last state, noise and all, so a filter on it leaks into the kept pairs."""
        reader = self.axis("readout")[-1]
        if job.name != "vignettes":
            reader = reader + self.axis(job.name)[-1]
        log_odds = states[:, -1] @ reader + self.lean
        logprobs = np.log(MASS) - np.logaddexp(0, np.stack([-log_odds, log_odds], axis=1))
        return self._output(job, "score", {"choices": [" Yes", " No"]}, 1, logprobs=list(logprobs))

    def _levels(self, job):
        """Returns the 0 or 1 [prompts] of each concept that the job's texts spell out."""
        by_prompt = [dict(re.findall(r"(\w+)=([01])", prompt.text)) for prompt in job.prompts]
        return {name: np.array([float(levels[name]) for levels in by_prompt]) for name in by_prompt[0]}

    def _by_family(self, job, about, size=()):
        """Returns a normal draw [prompts, *size] that the prompts of a family share."""
        return np.array([_draw(self.seed, about, family_of(prompt), size) for prompt in job.prompts])

    def _states(self, job):
        """Returns [prompts, layers, hidden]."""
        noise = _generator(self.seed, "noise", job.name).normal(size=(len(job.prompts), self.layers, self.hidden))
        if job.prompts[0].id.endswith(":pos"):
            return self._pair_states(job, noise)
        return self._vignette_states(job, noise)

    def _pair_states(self, job, noise):
        [(name, level)] = self._levels(job).items()
        shared = np.zeros((self.layers, self.hidden))
        if name != "hue":
            shared += self.answer_word * self.axis("yes")
        if name not in MATCHED:
            shared += self.bulk * self.axis("bulk")
        return noise + self.signal * (level - 0.5)[:, None, None] * (self.axis(name) + shared)

    def _vignette_states(self, job, noise):
        scenes = self._by_family(job, "scene", (self.layers, self.hidden))
        for axis in map(self.axis, AXES):
            scenes -= (scenes * axis).sum(axis=-1, keepdims=True) * axis
        states = 0.2 * noise + self.scenery * scenes
        if not self.signal:  # a low-rank cloud, most of it along what the answers are read from
            return states + 3 * self._by_family(job, "cloud")[:, None, None] * self.axis("readout")
        signs = {name: 2 * level - 1 for name, level in self._levels(job).items()}
        for name, sign in signs.items():
            weight = np.array(self.weights.get(name, [0] * self.layers))[:, None]
            states += 3 * sign[:, None, None] * (self.axis(name) + weight * self.axis("fire"))
        if self.bulk:
            place = signs["spark"] + 0.5 * self._by_family(job, "bulk")
            states += 20 * place[:, None, None] * self.axis("bulk")
        if self.interaction:
            both = signs["spark"] * signs["fuel"]
            states += 3 * self.interaction * both[:, None, None] * self.axis("fire")
        return states

    def _ratings(self, job, question="fire"):
        present = sum(level for name, level in self._levels(job).items() if name in self.rated)
        if QUESTIONS.get(question) == "unrelated":
            present = self.tone * present
        noise = 0.02 * np.array([_draw(self.seed, "item", prompt.id, ()) for prompt in job.prompts])
        ratings = noise + self.floor + SENTENCE_EFFECT * present + 0.05 * self._by_family(job, "rating")
        return _mirrored(ratings) if question == "calm" and self.knows_opposite else ratings

    def _gain(self, name, sign):
        """Returns [layers]. A subclass may make it depend on the push's `sign`."""
        return np.array(self.gains[name])

    def _responsiveness(self, job):
        """Returns the factor [prompts] on each prompt's shifts."""
        return 1 + 0.2 * self._by_family(job, "response")

    def _gradient(self, question, sign):
        """Returns a rating's gradient [layers, hidden]. As in a real model, any push moves every rating a little."""
        agreement_with_target = {"fire": 1, "calm": -1}.get(question, 0)
        gradient = 0.3 * self.axis("readout")
        for name in self.gains:
            gradient += agreement_with_target * self._gain(name, sign)[:, None] * self.axis(name)
        for name, gain in self.any_rating.items():
            gradient += self.pliancy.get(question, 1) * np.array(gain)[:, None] * self.axis(name)
        return gradient

    def _shifts(self, job, cases, question):
        """Returns the rating's shifts [prompts, cases]."""
        only_pushes = all(case.op == "add" for case in cases)
        states = None if only_pushes else self._states(job)
        upward, downward = self._gradient(question, 1), self._gradient(question, -1)
        shifts = np.empty((len(job.prompts), len(cases)))
        for index, case in enumerate(cases):
            vector = job.vectors[case.vector][case.layer]
            if case.op == "add":
                step = case.alpha
                gradient = upward if case.alpha > 0 else downward
            else:
                goal = case.alpha if case.op == "clamp" else 0
                # A vignette lies 3 from zero on a term's axis, and 30 count as an alpha of 1.
                step = (goal - states[:, case.layer] @ vector) / 30
                gradient = downward
            shifts[:, index] = step * (vector @ gradient[case.layer])
        jitter = 0.01 * _generator(self.seed, "jitter", job.name).normal(size=shifts.shape)
        return shifts * self._responsiveness(job)[:, None] + jitter

    def _sweep(self, job):
        question = _rating_question(job)
        baseline = self._ratings(job, question)
        steered = _swept_cases(job)
        cases = [SweptCase(), *steered]
        shifts = np.column_stack([np.zeros(len(baseline)), self._shifts(job, steered, question)])  # [prompts, cases]
        expected = baseline[:, None] + shifts
        if job.name.startswith("reversed") and not self.follows_scale:
            expected = _mirrored(expected)
        columns = _case_columns(job, cases)
        columns["expected"] = expected.ravel()
        if job.logprobs:
            columns["kl"] = shifts.ravel() ** 2
        return self._output(job, "sweep", {}, len(cases), **columns)

    def _sentence_gradient(self, job, question):
        """Returns how the answer changes [layers, hidden] with the pushed sentence's states, in shares of an effect."""
        prompt = job.prompts[0]
        start, stop = prompt.spans["sentence"]
        factor, _level = prompt.text[start:stop].split("=")
        is_rating = question == "fire" or question in QUESTIONS
        heeded = factor if is_rating else question  # a factor's own question reads its own axis, in any sentence
        along_own = np.array(self.used.get(heeded, [0] * self.layers))[:, None] * self.axis(heeded)
        gradient = along_own + 0.1 * _draw(self.seed, "slope", question, self.hidden) / np.sqrt(self.hidden)
        if is_rating:
            for name, shares in self.carried.items():
                gradient += np.array(shares)[:, None] * self.axis(name)
        if QUESTIONS.get(question) == "unrelated":
            gradient = self.tone * gradient + self.spill * along_own
        if question == "calm" and self.knows_opposite:
            gradient = -gradient
        return gradient / SENTENCE_DOSE

    def _sentence_sweep(self, job):
        asks_for_labels = isinstance(job.choices, Labels)
        question = job.prompts[0].text.partition("?")[0] if asks_for_labels else _rating_question(job)
        gradient = self._sentence_gradient(job, question)
        steered = _swept_cases(job)
        cases = [SweptCase(), *steered]
        planted = [case.alpha * job.vectors[case.vector][case.layer] @ gradient[case.layer] for case in steered]
        jitter = 0.02 * _generator(self.seed, "jitter", job.name).normal(size=(len(job.prompts), len(steered)))
        shares = np.outer(self._responsiveness(job), planted) + jitter
        shares = np.column_stack([np.zeros(len(shares)), shares])  # [prompts, cases]
        columns = _case_columns(job, cases)
        if not asks_for_labels:
            expected = self._ratings(job, question)[:, None] + SENTENCE_EFFECT * shares
            return self._output(job, "sweep", {}, len(cases), **columns, expected=expected.ravel())
        noise = 0.05 * np.array([_draw(self.seed, question, prompt.id, ()) for prompt in job.prompts])
        log_odds = 4 * ((self._levels(job)[question] - 0.5 + noise)[:, None] + shares).ravel()
        probs = list(expit(np.stack([log_odds, -log_odds], axis=1)))
        return self._output(job, "sweep", {"choices": [" Yes", " No"]}, len(cases), **columns, probs=probs)

    def _output(self, job, kind, request, rows_per_prompt, **columns):
        """Returns a table of that kind, with nulls in the columns that are not given."""
        schema = {"score": schemas.SCORE, "sweep": schemas.SWEEP, "dump": schemas.activations(self.hidden)}[kind]
        rows = np.repeat(np.arange(len(job.prompts)), rows_per_prompt)
        columns["row"] = rows
        columns["id"] = np.array([prompt.id for prompt in job.prompts])[rows]
        columns["mass"] = np.full(len(rows), MASS)
        arrays = [columns.get(column.name, pa.nulls(len(rows), column.type)) for column in schema]
        manifest = Manifest(
            kind=kind,
            model=self.name,
            revision="r",
            dtype="float32",
            request=request,
            input_hash=job.hash,
            rows=len(job.prompts),
        )
        return JobOutput(manifest, pa.table(arrays, schema=schema))


def _rating_question(job):
    return next((name for name in QUESTIONS if name in job.prompts[0].text), "fire")


def _case_columns(job, cases):
    return {name: [getattr(case, name) for case in cases] * len(job.prompts) for name in SweptCase._fields}


def _mirrored(ratings):
    """Returns ratings from 1 to 5 as read from the scale's other end."""
    return 6 - ratings


def run_on_disk(world, study, out: Path):
    """Does the work that `out` lacks, as the runner would. Returns the names of the jobs done."""
    run = RunFolder.begin(out, study, world.identity, engine="made-up", template_options={}, architecture="llama")
    done = []
    for _, jobs in Pipeline(run).stages():
        for job in jobs:
            run.prepare(job)
            if run.holds(job):
                continue
            done.append(job.name)
            if isinstance(job, LensJob):
                run.write_lens(job, world.lens(job))
                continue
            for folder, output in zip(job.folders, world.tables(job), strict=True):
                _write_missing_shards(out / folder, output)
    return done


def _write_missing_shards(folder, output):
    store = Store(folder, output.manifest)
    rows_per_prompt = len(output.table) // output.manifest.rows
    for prompts in store.missing():
        with store.shard(prompts) as file:
            file.write(output.table.slice(prompts.start * rows_per_prompt, len(prompts) * rows_per_prompt))
    store.finish()


def findings_of(world, study, format_version=FORMAT):
    """Runs the whole analysis, with the world's tables handed over in memory."""
    results_by_hash = {}

    def open_job(job):
        if job.hash not in results_by_hash:
            results_by_hash[job.hash] = [Results(output.manifest, output.table) for output in world.tables(job)]
        return results_by_hash[job.hash]

    run = SimpleNamespace(
        study=load_study(study) if isinstance(study, Path) else study,
        manifest=SimpleNamespace(
            model=world.identity, architecture="", template_options={}, format_version=format_version, span_fault=None
        ),
        open=open_job,
        read_lens=world.lens,
        require=lambda jobs: None,
        settle=lambda vectors: vectors,
    )
    run.differences = functools.partial(RunFolder.differences, run)
    return gather(Pipeline(run))


def verdicts(findings):
    return {claim["number"]: claim["verdict"] for claim in findings.summary["claims"]}


class Decoy(NamedTuple):
    """A world in which some claims are false, and must not be supported."""

    world: World
    false_claims: Sequence[int]


_WIDE = World(hidden=192)  # in a narrow model, random directions rival a knockout
REAL = replace(_WIDE, answer_word=0.5, any_rating={"yes": [0, 0, 0.5, 2]}, tone=0)
"""Both factors build the target and steer it, beside a push of the answer word that raises any rating."""
LOOK_ALIKES = {
    "a direction that raises every rating": Decoy(
        replace(_WIDE, answer_word=1, any_rating={"yes": [0, 0, 5, 4]}, gains={}),
        false_claims=(7, 8, 9),
    ),
    "one large axis under all projections": Decoy(
        replace(_WIDE, bulk=1.5, weights={}, gains={"bulk": [0, 0, 6, 4]}),
        false_claims=(3, 4, 5, 6, 7, 8, 9),
    ),
    "a factor that the model ignores": Decoy(
        replace(_WIDE, rated=("spark",), gains={"spark": [0, 0, 2, 1]}),
        false_claims=(3, 6, 7, 8, 9, 10),
    ),
    "directions that can be read and are not used": Decoy(
        replace(_WIDE, gains={}, used={}, carried={"fire": [1, 1, 1, 0]}),
        false_claims=(7, 8, 9, 10, 11),
    ),
    "two factors on one axis": Decoy(replace(_WIDE, aliases={"fuel": "spark"}), false_claims=(11,)),
    "a push on a sentence that moves any rating": Decoy(replace(_WIDE, tone=0, spill=0.5), false_claims=(10,)),
}
NO_EFFECT = {
    "noise": Decoy(World(signal=0), false_claims=range(1, 12)),
    "readable but unrelated": Decoy(World(weights={}, gains={}, used={}), false_claims=(3, 5, 6, 7, 8, 9, 10, 11)),
    "no trend and no asymmetry": Decoy(World(), false_claims=(6, 8)),
}
