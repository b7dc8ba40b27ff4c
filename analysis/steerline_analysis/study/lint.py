"""Weaknesses in a study's data that would not stop a run, but could bend its findings."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from steerline_analysis.study.controls import missing_controls
from steerline_analysis.study.data import SIDES, Study, StudyRow, crossings, level_columns
from steerline_analysis.study.file import Concept, Labels, StudyFile

# One row is lopsided when a side has this many times the other's words, and this many more.
_LOPSIDED_RATIO = 1.5
_LOPSIDED_WORDS = 4
_LONGER_SHARE = 0.75
"""A whole file is lopsided when length alone would read this share of its contrasts rightly."""
_MARKER_SHARE = 0.25
"""A word marks a side when it tells this share of the contrasts apart."""
_MARKER_RATIO = 4
"""A marker must also stand on its side over this many times as often as on the other."""
_SAME_WORDING = 0.6
"""The share of its words, in order, that a control question should have in common with the rating's."""
_FEWEST_ROWS = 8
"""In fewer rows than this, a share of a file means nothing."""


def lint_study(study: Study) -> list[str]:
    """Returns a warning for each weakness."""
    spec = study.spec
    warnings = [*_falling_truth(spec), *_weak_controls(spec)]
    for concept in spec.concepts:
        warnings += _concept_weaknesses(study, concept)
    warnings += _giveaways(study.families, spec)
    warnings += _repeats(study)
    return warnings


def _concept_weaknesses(study: Study, concept: Concept) -> Iterator[str]:
    spec = study.spec
    pairs = study.pairs[concept.name]
    # A placebo is read from its label's own word; any other concept should have to be inferred.
    stated = _words(f"{concept.labels.positive} {concept.labels.negative}") if concept in spec.placebos else []
    yield from _lopsided(pairs, SIDES)
    yield from _markers(pairs, SIDES, allowed=stated)
    if stated:
        yield from _giveaways(pairs, spec)
    else:
        yield from _giveaways(pairs, spec, concept.name)
        yield from _own_labels(pairs, concept.labels)
    if concept.name in spec.terms:
        yield from _lopsided(study.families, level_columns(concept.name))
        yield from _markers(study.families, level_columns(concept.name), allowed=stated)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['\u2019]\w+)*", text.casefold())


def _falling_truth(spec: StudyFile) -> Iterator[str]:
    truths = [(levels, spec.vignettes.truth_of(levels) or 0) for levels in crossings(spec.factor_names)]
    for name in spec.factor_names:
        present_less_absent = sum(truth if levels[name] else -truth for levels, truth in truths)
        if present_less_absent <= 0:
            yield f"vignettes.truth does not rise with {name}, though the claims expect every factor to raise it"


def _weak_controls(spec: StudyFile) -> Iterator[str]:
    if missing := missing_controls(spec):
        yield missing
    rating = _words(spec.rating.question)
    for control in spec.control_questions:
        if SequenceMatcher(None, rating, _words(control.question), autojunk=False).ratio() < _SAME_WORDING:
            yield f"control question {control.name} is worded unlike the rating; change the attribute alone"


def _lopsided(rows: Sequence[StudyRow], columns: tuple[str, str]) -> Iterator[str]:
    """Yields the rows in which one column is much the longer, and the file if the same one is the longer in most."""
    first, second = columns
    times_longer: Counter[str] = Counter()
    for row in rows:
        length = {column: len(_words(row.cells[column])) for column in columns}
        shorter, longer = sorted(length.values())
        if longer > _LOPSIDED_RATIO * shorter and longer - shorter >= _LOPSIDED_WORDS:
            yield f"{row.where}: lopsided lengths, {length[first]} words in {first} and {length[second]} in {second}"
        if length[first] > length[second]:
            times_longer[first] += 1
        elif length[second] > length[first]:
            times_longer[second] += 1
    if len(rows) < _FEWEST_ROWS:
        return
    ties = len(rows) - times_longer.total()
    file, _, _line = rows[0].where.rpartition(", ")
    for column, count in times_longer.items():
        if count + ties / 2 > _LONGER_SHARE * len(rows):
            yield f"{file}: lopsided lengths, {column} is the longer in {count} of {len(rows)} rows"


def _markers(rows: Sequence[StudyRow], columns: tuple[str, str], allowed: Sequence[str]) -> Iterator[str]:
    """Yields the words that stand on one side so often that a direction could learn them in place of the concept."""
    first, second = columns
    opposite = {first: second, second: first}
    one_sided: dict[tuple[str, str], list[StudyRow]] = {}  # by word and column: the rows that have it there alone
    for row in rows:
        for column in columns:
            for word in sorted(_words_only_in(row, column, opposite[column]) - set(allowed)):
                one_sided.setdefault((word, column), []).append(row)
    needed = max(_FEWEST_ROWS, _MARKER_SHARE * len(rows))
    for (word, column), marked in one_sided.items():
        against = len(one_sided.get((word, opposite[column]), []))
        if len(marked) - against >= needed and len(marked) > _MARKER_RATIO * against:
            share = f"{len(marked)} of {len(rows)} rows"
            yield f"{marked[0].where}: {word!r} gives the label away, standing in {column} alone in {share}"


def _giveaways(rows: Sequence[StudyRow], spec: StudyFile, concept: str | None = None) -> Iterator[str]:
    """Yields the texts with a word that starts as the target's name or one of the `giveaways`, or that is `concept`."""
    alternatives = [rf"\b{re.escape(start)}\w*" for start in (*spec.giveaways, spec.target.name)]
    if concept:
        alternatives.append(rf"\b{re.escape(concept)}\b")
    pattern = re.compile("|".join(alternatives), re.IGNORECASE)
    for row in rows:
        for column, text in row.cells.items():
            if match := pattern.search(text):
                yield f"{row.where}: {match.group()!r} in {column} names the concept, which gives the label away"


def _own_labels(pairs: Sequence[StudyRow], labels: Labels) -> Iterator[str]:
    sides = [("positive", "negative", labels.positive), ("negative", "positive", labels.negative)]
    for pair in pairs:
        for side, other_side, label in sides:
            if set(_words(label)) <= _words_only_in(pair, side, other_side):
                yield f"{pair.where}: {side} holds its own answer, {label!r}, which gives the label away"


def _repeats(study: Study) -> Iterator[str]:
    """Yields the texts that two pairs share, or that a pair shares with a vignette's sentence."""
    first_with_words: dict[tuple[str, ...], StudyRow] = {}
    for family in study.families:
        for text in family.cells.values():
            first_with_words.setdefault(tuple(_words(text)), family)
    for pairs in study.pairs.values():
        for pair in pairs:
            originals = [first_with_words.setdefault(tuple(_words(text)), pair) for text in pair.cells.values()]
            for where in sorted({original.where for original in originals if original is not pair}):
                yield f"{pair.where}: duplicate of a text at {where}"


def _words_only_in(row: StudyRow, column: str, other_column: str) -> set[str]:
    return set(_words(row.cells[column])) - set(_words(row.cells[other_column]))
