"""Wrapping texts in a study's questions, and the spellings of their answers."""

import re
from collections.abc import Iterator, Mapping

from steerline_analysis.study.file import Concept, ControlQuestion, Rating, StudyFile
from steerline_data.prompt import Prompt

QuestionTemplate = Concept | Rating | ControlQuestion
SENTENCE = "sentence"
"""The name of the span that a prompt has if its `sentence` is given: a range of the characters of its text."""
_PLACEHOLDER = re.compile(r"\{(?P<name>[^{}\n]*)\}")


def concept_prompt(spec: StudyFile, concept: Concept, id: str, text: str, sentence: range | None = None) -> Prompt:
    return _wrap(spec, concept, id, {"text": text}, sentence)


def rating_prompt(
    spec: StudyFile,
    id: str,
    text: str,
    question: str | None = None,
    reverse: bool = False,
    sentence: range | None = None,
) -> Prompt:
    """Returns the text in the target's rating question, or in the control question that `question` names.

    `reverse` swaps the digits of the scale's two ends, and nothing else.
    """
    controls = {control.name: control for control in spec.control_questions}
    template = spec.rating if question is None or question == spec.target.name else controls[question]
    low, high = min(spec.rating.scale), max(spec.rating.scale)
    if reverse:
        low, high = high, low
    return _wrap(spec, template, id, {"text": text, "low": str(low), "high": str(high)}, sentence)


def spellings(label: str) -> list[str]:
    """Returns the ways in which a model may write a label, those with a leading space first."""
    forms = (label, label.lower(), label.capitalize(), label.upper())
    return list(dict.fromkeys(space + form for space in (" ", "") for form in forms))


def template_faults(spec: StudyFile) -> Iterator[str]:
    """Yields what is wrong with the study's questions, answers and labels."""
    yield from _concept_faults(spec)
    yield from _rating_faults(spec)


def _concept_faults(spec: StudyFile) -> Iterator[str]:
    for concept in spec.concepts:
        yield from _placeholder_faults(concept.name, concept, {"text"})
        if concept.labels.positive.casefold() == concept.labels.negative.casefold():
            yield f"{concept.name}: the two labels are the same word"
        if concept.answer.endswith(" "):
            yield f"{concept.name}: the answer ends with a space, which would merge with the label; remove it"
        if spec.format == "raw" and not concept.answer and concept.question.endswith("{text}"):
            yield f"{concept.name}: a raw prompt needs an `answer`, or its last token is the text's own"


def _rating_faults(spec: StudyFile) -> Iterator[str]:
    ratings: dict[str, Rating | ControlQuestion] = {"rating": spec.rating}
    ratings |= {f"control question {control.name}": control for control in spec.control_questions}
    first_with_wording: dict[tuple[str, str], str] = {}
    for name, rating in ratings.items():
        yield from _placeholder_faults(name, rating, {"text", "low", "high"})
        digit_follows_text = bool(rating.answer) or spec.format == "raw"
        if digit_follows_text and not rating.answer.endswith((" ", "\n")):
            yield f'{name}: the answer must end with a space, as "Rating: " does, so that a bare digit comes next'
        original = first_with_wording.setdefault((rating.question, rating.answer), name)
        if original != name:
            yield f"{name}: its question and answer are those of the {original}; ask about another attribute"


def _placeholder_faults(name: str, template: QuestionTemplate, needed: set[str]) -> Iterator[str]:
    in_question = set(_PLACEHOLDER.findall(template.question))
    in_answer = set(_PLACEHOLDER.findall(template.answer))
    for missing in sorted(needed - in_question):
        yield f"{name}: the question has no {{{missing}}}"
    for unknown in sorted((in_question | in_answer) - needed):
        known = ", ".join(f"{{{key}}}" for key in sorted(needed))
        yield f"{name}: {{{unknown}}} is not a placeholder; use {known}"


def _wrap(
    spec: StudyFile, template: QuestionTemplate, id: str, fields: Mapping[str, str], sentence: range | None
) -> Prompt:
    question = _fill(template.question, fields)
    answer = _fill(template.answer, fields)
    spans = {}
    if sentence:
        before_text, _, _ = template.question.partition("{text}")
        text_start = len(_fill(before_text, fields))
        spans[SENTENCE] = (text_start + sentence.start, text_start + sentence.stop)
    if spec.format == "chat":
        return Prompt(messages=[{"role": "user", "content": question}], prefill=answer, id=id, spans=spans)
    return Prompt(f"{question}\n{answer}" if answer else question, id=id, spans=spans)


def _fill(text: str, fields: Mapping[str, str]) -> str:
    """Replaces the placeholders in one pass, so that braces in a user's text stay text."""
    return _PLACEHOLDER.sub(lambda placeholder: fields[placeholder["name"]], text)
