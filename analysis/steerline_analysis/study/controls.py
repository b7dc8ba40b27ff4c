"""Which controls a study needs before its steering can be called specific."""

from steerline_analysis.study.file import FORMAT, StudyFile

FEWEST_QUESTIONS = {"unrelated": 2, "opposite": 1}
FEWEST_MATCHED = 3
"""The fewest matched placebos for each pair of labels that a factor has."""


def missing_controls(spec: StudyFile) -> str | None:
    """Returns what to add to the study file, as a sentence, or None if it has every control."""
    additions = []
    kinds: list[str] = [control.kind for control in spec.control_questions]
    for kind, fewest in FEWEST_QUESTIONS.items():
        lacking = fewest - kinds.count(kind)
        if lacking > 0:
            additions.append(f"{lacking} of `kind: {kind}` to `control_questions`")
    matched_labels = [placebo.labels.words for placebo in spec.matched_placebos]
    for words in spec.factor_labels:
        lacking = FEWEST_MATCHED - matched_labels.count(words)
        if lacking > 0:
            additions.append(f"{lacking} with the labels {'/'.join(words)} to `matched_placebos`")
    if not additions:
        return None
    upgrade = f"set `version: {FORMAT}`, and " if spec.version < FORMAT else ""
    return (
        f"The study lacks controls, so claims 7 to 10 cannot be supported: {upgrade}add {'; '.join(additions)}. "
        "`steerline study new DIR` writes an example."
    )
