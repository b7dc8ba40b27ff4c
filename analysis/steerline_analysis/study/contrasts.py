"""Contrasts: two vignettes of a family that differ in one factor's sentence, and in nothing else."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle

from steerline_analysis.study.data import Study, StudyRow, crossings, vignette_id, vignette_sentences
from steerline_analysis.study.file import StudyFile


@dataclass(frozen=True)
class MarkedVignette:
    id: str
    text: str
    sentence: range
    """The characters of `text` that are the factor's sentence."""


@dataclass(frozen=True)
class Contrast:
    family: str
    low: MarkedVignette
    high: MarkedVignette


def contrasts_of(study: Study, factor: str) -> list[Contrast]:
    """Returns one contrast for each family. The families take the factor's `_telling_contexts` in turn."""
    spec = study.spec
    contrasts = []
    for family, context in zip(study.families, cycle(_telling_contexts(spec, factor))):
        low = _marked(spec, family, context | {factor: 0}, factor)
        high = _marked(spec, family, context | {factor: 1}, factor)
        contrasts.append(Contrast(family.id, low, high))
    return contrasts


def _telling_contexts(spec: StudyFile, factor: str) -> list[dict[str, int]]:
    """Returns the levels of all terms at which, by the study's truth, the factor makes the most difference.

    If jealousy needs both of two factors, then each is tried where the other is present. Contexts in which the factor
    works the opposite way are left out, as their effects would cancel.
    """

    def difference(context: Mapping[str, int]) -> float:
        present = spec.vignettes.truth_of({**context, factor: 1})
        absent = spec.vignettes.truth_of({**context, factor: 0})
        assert present is not None and absent is not None  # a truth with a gap is refused when the study is read
        return present - absent

    contexts = [levels for levels in crossings(spec.terms) if levels[factor] == 0]
    largest = max((difference(context) for context in contexts), key=abs)
    return [context for context in contexts if math.isclose(difference(context), largest)]


def _marked(spec: StudyFile, family: StudyRow, levels: Mapping[str, int], factor: str) -> MarkedVignette:
    sentences = vignette_sentences(family, spec.vignettes.slots, levels)
    place = spec.vignettes.slots.index(factor)
    start = sum(len(earlier) + len(" ") for earlier in sentences[:place])
    sentence = range(start, start + len(sentences[place]))
    return MarkedVignette(vignette_id(family, levels), " ".join(sentences), sentence)
