"""Reading the two sides that `vectors extract` compares."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from steerline.extraction import Contrast
from steerline.probing.record import Sides
from steerline_data.errors import SteerlineError
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.inputs import STANDARD_INPUT, Input
from steerline_data.readers.prompts.labels import read_labelled
from steerline_data.readers.prompts.pairs import read_pairs
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts
from steerline_data.two_labels import as_label


def read_contrast(
    file: Input,
    negatives: Path | None,
    form: PromptFormat,
    *,
    label_column: str | None = None,
    positive_label: str | None = None,
    group_column: str | None = None,
) -> Contrast:
    """Returns the sides from a file of labelled prompts, from a file for each side, or else from a file of pairs."""
    ways_to_tell_sides = [negatives, label_column, form.names_sides]
    if sum(map(bool, ways_to_tell_sides)) > 1:
        raise SteerlineError("give only one of a second file, --label-column, and the two sides' columns")
    if positive_label is not None and not label_column:
        raise SteerlineError("--positive goes with --label-column; --positive-column names a column")
    if group_column and not label_column:
        raise SteerlineError("--group-column goes with --label-column; a pair stays in one fold as it is")
    if label_column:
        labelled = read_labelled([file], form, label_column, positive_label)
        groups = labelled.groups(group_column)
        is_positive = np.array(labelled.positive)
        labels = labelled.table.column(label_column)
        a_positive_row = labelled.positive.index(True)
        a_negative_row = labelled.positive.index(False)
        sides = Sides(positive=as_label(labels[a_positive_row]), negative=as_label(labels[a_negative_row]))
        return Contrast(
            labelled.prompts, is_positive, paired=False, skipped=labelled.skipped, groups=groups, sides=sides
        )
    if negatives:
        return _from_two_files(file, negatives, form)
    return _from_pairs(file, form)


def _from_two_files(positives: Input, negatives: Path, form: PromptFormat) -> Contrast:
    if positives == negatives == STANDARD_INPUT:
        raise SteerlineError("standard input can hold only one of the sides; give the other as a file")
    prompts: list[Prompt] = []
    is_positive: list[bool] = []
    skipped: list[str] = []
    for file, side_is_positive in ((positives, True), (negatives, False)):
        for row in read_prompts(read_prompt_table([file], form), form):
            if isinstance(row, EmptyRow):
                skipped.append(f"{file.name}:{row.id}")
            else:
                prompts.append(replace(row, id=None))  # the two files may use the same ids
                is_positive.append(side_is_positive)
    return Contrast(prompts, np.array(is_positive), paired=False, skipped=skipped)


def _from_pairs(file: Input, form: PromptFormat) -> Contrast:
    prompts: list[Prompt] = []  # each positive one is followed by its negative
    skipped: list[str] = []
    for pair in read_pairs([file], form):
        if isinstance(pair, EmptyRow):
            skipped.append(pair.id)
        else:
            prompts.extend(pair)
    is_positive = np.arange(len(prompts)) % 2 == 0
    return Contrast(prompts, is_positive, paired=True, skipped=skipped)
