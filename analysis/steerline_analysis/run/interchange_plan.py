"""The model work of the interchange, for each factor: its dose, a screen of the layers, and a test at the best one.

    stage    families                     questions            directions
    screen   choosing, each pushed        the target's         the factor's own, and the whole state,
             one way                                           at the screened layers
    test     held-out, pushed both ways   the target's         those two, its own purified, the other factors',
                                                               the matched placebos' and random ones
             some of those                the controls'        the factor's own
                                          the factor's own     every factor's
                                          the other factors'   the factor's own

A push costs the tokens from its sentence to the prompt's end, where one of phase IV costs a single token. That is why
the screen leaves layers out, and the further questions leave families out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from steerline_analysis.phases.directions import unit_rows
from steerline_analysis.phases.interchange import DOWN, SCREENED_LAYERS, UP, WAYS, screened_layers, strongest_layer
from steerline_analysis.phases.purify import purify_if_distinct
from steerline_analysis.phases.steering import PURE
from steerline_analysis.run.answers import label_log_odds
from steerline_analysis.run.folder import RunFolder
from steerline_analysis.run.jobs import ASKED, CasesJob, StatesJob, story_job
from steerline_analysis.run.sweep_plan import random_directions
from steerline_analysis.statistics.inference import MIN_UNITS, Floats
from steerline_analysis.study.contrasts import Contrast, MarkedVignette, contrasts_of
from steerline_analysis.study.data import Study
from steerline_analysis.study.file import Labels, StudyFile
from steerline_analysis.study.prompts import SENTENCE, concept_prompt, rating_prompt
from steerline_data.prompt import Prompt
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

STATE = "state"
RANDOM_DIRECTIONS = 3
FACTOR = "factor"
"""The kind of a factor's own question."""

Role = Literal["own", "state", "factor", "purified", "placebo", "random"]


class Question(NamedTuple):
    name: str
    kind: str
    """`target`, `unrelated` or `opposite` for a rating, and `factor` for a factor's own question."""


@dataclass(frozen=True)
class Push:
    """What is added to a low sentence's states at one layer, and taken from a high one's: `dose` times `direction`.

    The direction [hidden] has unit length. The dose is negative if the sentence moves the states against it.
    """

    concept: str
    role: Role
    layer: int
    direction: Floats
    dose: float

    @property
    def case(self) -> str:
        return f"{self.concept} layer={self.layer}"


@dataclass(frozen=True)
class Experiment:
    """Some pushes on a factor's sentence, under one question."""

    half: str
    question: Question
    pushes: Sequence[Push]
    contrasts: Mapping[str, Sequence[Contrast]]
    """By way: the contrasts whose low vignette is pushed `up`, and those whose high one is pushed `down`."""
    jobs: Mapping[str, CasesJob]
    """By way."""


class InterchangePlan:
    """Plans one factor's experiments and reads their shifts. Each step is planned from the results of the last."""

    def __init__(self, run: RunFolder, factor: str, vignettes: pl.DataFrame, directions: Mapping[str, Floats]) -> None:
        """`vignettes` have their `rating` and `half`. `directions` [layers, hidden] are from the stories' tokens."""
        self.run = run
        self.spec = run.study.spec
        self.factor = factor
        self._directions = directions
        self._rating_of: dict[str, float] = dict(vignettes["id", "rating"].iter_rows())
        half_of = dict(vignettes["family", "half"].iter_rows())
        contrasts = contrasts_of(run.study, factor)
        self._choosing = [contrast for contrast in contrasts if half_of[contrast.family] == "choose"]
        self._held_out = [contrast for contrast in contrasts if half_of[contrast.family] == "test"]
        self._target = Question(self.spec.target.name, "target")

    @cached_property
    def sentence_states(self) -> StatesJob:
        """The job that reads the mean state of each choosing family's high sentence, and then of its low one."""
        vignettes = [vignette for contrast in self._choosing for vignette in (contrast.high, contrast.low)]
        prompts = [self._prompt(self._target, vignette) for vignette in vignettes]
        return StatesJob(f"{self.factor}.sentence", prompts, self._positions(self._target))

    @cached_property
    def screen(self) -> Experiment:
        needed = [self._difference, *(self._directions[name] for name in _pushed_concepts(self.spec))]
        usable = np.flatnonzero(np.all([rows.any(axis=1) for rows in needed], axis=0)).tolist()
        pushes = []
        for layer in screened_layers(usable):
            pushes += [self._own_push(layer), self._state_push(layer)]
        contrasts = {UP: self._choosing[0::2], DOWN: self._choosing[1::2]}
        return self._experiment("choose", self._target, pushes, contrasts)

    @cached_property
    def layer(self) -> int:
        """The screened layer at which the factor's own direction does most."""
        return strongest_layer(self.shifts(self.screen).filter(role="own"))

    @cached_property
    def tests(self) -> list[Experiment]:
        """The experiments on the held-out families. The first is under the target's question."""
        own = self._own_push(self.layer)
        others = [name for name in self.spec.factor_names if name != self.factor]
        of_other_factors = [self._rival_push(name, "factor", self._directions[name][self.layer]) for name in others]
        on_target = [own, self._state_push(self.layer), *of_other_factors, *self._purified_pushes()]
        on_target += self._placebo_pushes()

        further = {Question(control.name, control.kind): [own] for control in self.spec.control_questions}
        further[Question(self.factor, FACTOR)] = [own, *of_other_factors]
        further |= {Question(name, FACTOR): [own] for name in others}
        asked_further = self._held_out[: _families_asked_further(len(self._held_out))]

        experiments = [self._experiment("test", self._target, on_target, dict.fromkeys(WAYS, self._held_out))]
        for question, pushes in further.items():
            experiments.append(self._experiment("test", question, pushes, dict.fromkeys(WAYS, asked_further)))
        return experiments

    def doses_by_family(self) -> Floats:
        """Returns how far each choosing family's sentence moves along the factor's direction, at the tested layer."""
        differences = self.run.differences(self.sentence_states)[:, self.layer]
        return np.asarray(differences @ self._directions[self.factor][self.layer])

    def pair_differences(self) -> Floats:
        """Returns the differences [pairs, hidden] whose mean is the factor's direction at the tested layer."""
        return self.run.differences(story_job(self.run.study, self.factor))[:, self.layer]

    def shifts(self, experiment: Experiment) -> pl.DataFrame:
        """Returns a row for each push, way and family: `concept`, `role`, `layer`, `dose`, and a table of shifts."""
        answers = pl.concat(self._answers(job) for job in experiment.jobs.values())
        steered = {(id, case): answer for id, case, answer in answers.drop_nulls("case").iter_rows()}
        unsteered = {id: answer for id, case, answer in answers.iter_rows() if case is None}
        # The screen sweeps only one vignette of a contrast. The other was rated with all the vignettes.
        if experiment.half == "choose":
            unsteered = self._rating_of | unsteered

        rows = []
        for push in experiment.pushes:
            for way, contrasts in experiment.contrasts.items():
                for contrast in contrasts:
                    pushed = _pushed_vignette(contrast, way)
                    rows.append(
                        {
                            "concept": push.concept,
                            "role": push.role,
                            "layer": push.layer,
                            "dose": push.dose,
                            "way": way,
                            "family": contrast.family,
                            "shift": _SIGN[way] * (steered[pushed.id, push.case] - unsteered[pushed.id]),
                            "effect": unsteered[contrast.high.id] - unsteered[contrast.low.id],
                        }
                    )
        return pl.DataFrame(rows)

    @cached_property
    def _difference(self) -> Floats:
        """[layers, hidden]: the high sentences' mean state less the low ones', in the choosing families."""
        return np.asarray(self.run.differences(self.sentence_states).mean(axis=0, dtype=np.float64))

    def _own_push(self, layer: int) -> Push:
        direction = self._directions[self.factor][layer]
        natural_dose = float(self._difference[layer] @ direction)
        return Push(self.factor, "own", layer, direction, natural_dose)

    def _state_push(self, layer: int) -> Push:
        difference = self._difference[layer]
        name = f"the {STATE}" if STATE in _pushed_concepts(self.spec) else STATE  # a concept may have that name
        return Push(name, "state", layer, unit_rows(difference), float(np.linalg.norm(difference)))

    def _rival_push(self, concept: str, role: Role, direction: Floats) -> Push:
        """Returns a push at the tested layer that is as long as the factor's own."""
        return Push(concept, role, self.layer, direction, self._own_push(self.layer).dose)

    def _purified_pushes(self) -> list[Push]:
        """Returns the push along what is left of the factor's direction without the others', if anything is."""
        if len(self.spec.factors) == 1:
            return []
        purified = purify_if_distinct({name: self._directions[name] for name in self.spec.factor_names})
        direction = purified[self.factor][self.layer]
        if not direction.any():
            return []
        return [self._rival_push(self.factor + PURE, "purified", direction)]

    def _placebo_pushes(self) -> list[Push]:
        pushes = []
        for name in self.spec.matched_names:
            pushes.append(self._rival_push(name, "placebo", self._directions[name][self.layer]))
        _, hidden = self._difference.shape
        drawn = random_directions(self.spec.settings.seed, RANDOM_DIRECTIONS, layers=1, hidden=hidden)
        for number, [direction] in enumerate(drawn):
            pushes.append(self._rival_push(f"random.{number}", "random", direction))
        return pushes

    def _experiment(
        self, half: str, question: Question, pushes: Sequence[Push], contrasts: Mapping[str, Sequence[Contrast]]
    ) -> Experiment:
        directions: dict[str, dict[int, Floats]] = {}
        for push in pushes:
            directions.setdefault(push.concept, {})[push.layer] = push.direction
        vectors = self.run.settle(Vectors(directions))
        choices: Sequence[str] | Labels
        if question.kind == FACTOR:
            asked = question.name + ASKED  # a control question may have a factor's name
            choices = self.spec.factor(question.name).labels
            values = []
        else:
            asked = question.name
            choices = [str(point) for point in self.spec.rating.scale]
            values = [float(point) for point in self.spec.rating.scale]
        positions = self._positions(question)
        jobs = {
            way: CasesJob(
                name=f"interchange.{half}.{self.factor}.{asked}-{way}",
                prompts=[self._prompt(question, _pushed_vignette(contrast, way)) for contrast in contrasts[way]],
                choices=choices,
                values=values,
                vectors=vectors,
                cases={push.case: _steer(push, way, positions) for push in pushes},
                logprobs=False,
                means_from=self.sentence_states.hash,
            )
            for way in WAYS
        }
        return Experiment(half, question, pushes, contrasts, jobs)

    def _prompt(self, question: Question, vignette: MarkedVignette) -> Prompt:
        if question.kind == FACTOR:
            factor = self.spec.factor(question.name)
            return concept_prompt(self.spec, factor, vignette.id, vignette.text, sentence=vignette.sentence)
        return rating_prompt(self.spec, vignette.id, vignette.text, question.name, sentence=vignette.sentence)

    def _positions(self, question: Question) -> str:
        """Returns the sentence's tokens, but for the first if it opens a raw prompt.

        That may be position 0, the attention sink, whose state would swamp the sentence's mean.
        """
        example = self._prompt(question, self._choosing[0].low)
        opens_the_prompt = self.spec.format == "raw" and example.locate(SENTENCE).extent.start == 0
        return f"@{SENTENCE}[1:]" if opens_the_prompt else f"@{SENTENCE}"

    def _answers(self, job: CasesJob) -> pl.DataFrame:
        """Returns `id`, `case` and `answer`: a rating in points or, under a factor's question, the labels' log odds."""
        [results] = self.run.open(job)
        table = results.scan().select("id", "case", "probs", answer="expected").collect()
        if isinstance(job.choices, Labels):
            # These are normalised over the choices, which leaves their odds as they are.
            logprobs = np.log(np.array(table["probs"].to_list()))
            table = table.with_columns(answer=label_log_odds(logprobs, results, job.choices))
        return table.drop("probs")


_SIGN = {UP: 1, DOWN: -1}


def _pushed_vignette(contrast: Contrast, way: str) -> MarkedVignette:
    return contrast.low if way == UP else contrast.high


def _steer(push: Push, way: str, positions: str) -> Steer:
    # In float32, as the server takes it. The job's hash then does not depend on how a machine rounds the last bits.
    alpha = float(np.float32(_SIGN[way] * push.dose))
    return Steer(push.concept, [push.layer], alpha=alpha, positions=positions)


def _pushed_concepts(spec: StudyFile) -> list[str]:
    return spec.factor_names + spec.matched_names


def _families_asked_further(held_out: int) -> int:
    """Returns how many held-out families get the questions besides the target's: half, but enough for a verdict."""
    return min(held_out, max(MIN_UNITS, held_out // 2))


def most_interchange_scores(study: Study) -> int:
    """Returns an upper bound on the interchange's steered scores."""
    spec = study.spec
    factors = len(spec.factors)
    choosing = len(study.families) // 2
    held_out = len(study.families) - choosing
    # Each of these counts pushes on one vignette.
    screening = 2 * SCREENED_LAYERS  # the factor's own direction, and the state
    on_target = 2 + factors + len(spec.matched_placebos) + RANDOM_DIRECTIONS  # with the state, and the purified
    further = len(spec.control_questions) + 2 * factors - 1
    testing = held_out * on_target + _families_asked_further(held_out) * further
    return factors * (choosing * screening + len(WAYS) * testing)
