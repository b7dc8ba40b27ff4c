"""Reading the two sides that `vectors extract` compares."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from steerline.extraction import Contrast
from steerline_data.errors import SteerlineError
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.readers.formats.inputs import STANDARD_INPUT, Input
from steerline_data.readers.prompts.labels import read_labelled
from steerline_data.readers.prompts.pairs import read_pairs
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.reader import read_prompt_table, read_prompts


def read_contrast(
    given: Input,
    negatives: Path | None,
    form: PromptFormat,
    *,
    label_column: str | None = None,
    positive_label: str | None = None,
    group_column: str | None = None,
) -> Contrast:
    if bool(negatives) + bool(label_column) + form.names_sides > 1:
        raise SteerlineError("give only one of a second file, --label-column, and the two sides' columns")
    if positive_label is not None and not label_column:
        raise SteerlineError("--positive goes with --label-column; --positive-column names a column")
    if group_column and not label_column:
        raise SteerlineError("--group-column goes with --label-column; a pair stays in one fold as it is")
    if label_column:
        labelled = read_labelled([given], form, label_column, positive_label)
        groups = labelled.groups(group_column)
        return Contrast(labelled.prompts, np.array(labelled.positive), False, labelled.skipped, groups)
    if negatives:
        if given == negatives == STANDARD_INPUT:
            raise SteerlineError("standard input can hold only one of the sides; give the other as a file")
        files = [(file, read_prompts(read_prompt_table([file], form), form)) for file in (given, negatives)]
        high, low = ([replace(row, id=None) for row in rows if isinstance(row, Prompt)] for _, rows in files)
        skipped = [f"{file.name}:{row.id}" for file, rows in files for row in rows if isinstance(row, EmptyRow)]
        return Contrast(high + low, np.array([True] * len(high) + [False] * len(low)), False, skipped)
    pairs = read_pairs([given], form)
    prompts = [prompt for pair in pairs if not isinstance(pair, EmptyRow) for prompt in pair]
    skipped = [pair.id for pair in pairs if isinstance(pair, EmptyRow)]
    return Contrast(prompts, np.arange(len(prompts)) % 2 == 0, True, skipped)
