"""The two sides that `vectors extract` compares: reading them, their mean difference, and how well it parts them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError
from steerline_data.folds import assign_folds
from steerline_data.grids import column_name
from steerline_data.prompt import Prompt
from steerline_data.prompt_files import PromptFormat, read_prompts
from steerline_data.user_tables import UserTable

_FOLDS = 5
_POSITIVE_LABELS = {"1", "1.0", "true", "yes", "positive", "pos"}
States = NDArray[np.float32]  # [prompts, layers, hidden]


@dataclass(frozen=True)
class Contrast:
    prompts: list[Prompt]
    positive: NDArray[np.bool_]
    paired: bool  # then each positive is followed by its negative

    def __str__(self) -> str:
        if self.paired:
            return f"{self.positive.sum()} pairs. Accuracy: held-out pairs whose positive projects higher."
        return (
            f"{self.positive.sum()} positive and {(~self.positive).sum()} negative prompts. "
            "Accuracy: held-out prompts on their own side of the midpoint, the two sides weighted equally."
        )

    def mean_difference(self, states: States) -> NDArray[np.float64]:
        return _mean(states, self.positive) - _mean(states, ~self.positive)

    def held_out_accuracy(self, states: States) -> NDArray[np.float64] | None:
        """For each layer, by cross-validation; None when there are too few prompts for it. A tie counts half."""
        texts = [prompt.content() for prompt in self.prompts]
        step = 2 if self.paired else 1
        try:
            folds = assign_folds([texts[at : at + step] for at in range(0, len(texts), step)], _FOLDS, 0).repeat(step)
        except SteerlineError:
            return None
        margin = np.empty(states.shape[:2])
        for fold in range(_FOLDS):
            held = folds == fold
            if len(set(self.positive[~held])) < 2:
                return None
            high, low = _mean(states, self.positive & ~held), _mean(states, ~self.positive & ~held)
            margin[held] = np.einsum("plh,lh->pl", states[held] - (high + low) / 2, high - low)
        sides = [margin[0::2] - margin[1::2]] if self.paired else [margin[self.positive], -margin[~self.positive]]
        accuracy: NDArray[np.float64] = np.mean([(np.sign(side).mean(axis=0) + 1) / 2 for side in sides], axis=0)
        return accuracy


def read_contrast(
    path: Path, negatives: Path | None, label_column: str | None, positive_label: str | None, form: PromptFormat
) -> Contrast:
    if negatives and label_column:
        raise SteerlineError("give either a second file or --label-column")
    if positive_label is not None and not label_column:
        raise SteerlineError("--positive goes with --label-column")
    table = form.read([path], *([] if negatives or label_column else ["negative"]))
    if negatives:
        high, low = read_prompts(table, form), read_prompts(form.read([negatives]), form)
        prompts, positive = high + low, [True] * len(high) + [False] * len(low)
    elif label_column:
        prompts, positive = read_prompts(table, form), label_sides(table, column_name(label_column), positive_label)
    else:
        table.require("positive", "negative", hint="; give pairs, a --label-column, or two files")
        high, low = (read_prompts(table, replace(form, text_column=side)) for side in ("positive", "negative"))
        prompts, positive = [p for pair in zip(high, low, strict=True) for p in pair], [True, False] * len(high)
    bare = [replace(prompt, id=None) for prompt in prompts]
    return Contrast(bare, np.array(positive), paired=not negatives and not label_column)


def label_sides(table: UserTable, column: str, positive_label: str | None) -> list[bool]:
    table.require(column)
    labels = ["" if row[column] is None else str(row[column]).strip().lower() for row in table.rows]
    if "" in labels:
        raise SteerlineError(f"{table.where(labels.index(''))}: its {column!r} is empty")
    found = sorted(set(labels))
    if len(found) != 2:
        raise SteerlineError(f"column {column!r} must hold two labels, and holds {len(found)}: {found[:8]}")
    positive = set(found) & (_POSITIVE_LABELS if positive_label is None else {positive_label.strip().lower()})
    if len(positive) != 1:
        raise SteerlineError(f"say with --positive which label is the positive side: {found[0]!r} or {found[1]!r}")
    return [label in positive for label in labels]


def _mean(states: States, chosen: NDArray[np.bool_]) -> NDArray[np.float64]:
    mean: NDArray[np.float64] = states.mean(axis=0, dtype=np.float64, where=chosen[:, None, None])
    return mean
