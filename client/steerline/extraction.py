"""The two sides that `extract` compares: their mean difference, and how well it parts them."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steerline.chance import balanced_count
from steerline.fitted import Fitted
from steerline.near_copies import near_copies_by_text
from steerline.probing.record import HeldOut, ProbeRecord, Sides, Source, StoredProbe, row_hash
from steerline.runner.given import is_batch, read_given
from steerline.runner.padding import UnmaskedIds
from steerline_data.errors import SteerlineError
from steerline_data.folds import (
    Fold,
    assign_folds,
    held_out_predictions,
    linked_groups,
    split_by_fold,
    target_varies_in_training,
)
from steerline_data.prompt import EmptyRow, Prompt
from steerline_data.sites import DEFAULT_SITE
from steerline_data.store.results import Results
from steerline_data.validation import listed

_FOLDS = 5
PromptStates = NDArray[np.float32]
"""[prompts, layers, hidden]"""
Keys = tuple[Hashable, Hashable]
"""What links an example to any other that shares either key."""


@dataclass(frozen=True)
class Contrast:
    """Prompts on a positive and a negative side."""

    prompts: list[Prompt]
    positive: NDArray[np.bool_]  # [prompts]
    paired: bool  # if so, each positive is followed by its negative
    skipped: Sequence[str] = ()  # the ids of empty rows
    groups: Sequence[Hashable] | None = None  # prompts of one group stay in one fold; by default near copies do
    unmasked: Sequence[UnmaskedIds] = ()  # to be checked against the model's pads
    sides: Sides | None = None  # the two labels, if a column gave the sides

    @classmethod
    def of(cls, positive: object, negative: object | None) -> "Contrast":
        """Reads the two sides' prompts or, with no `negative`, a list of pairs."""
        paired = negative is None
        if paired:
            positive, negative = _sides_of_pairs(positive)
        positives = read_given(positive, "positive prompt")
        negatives = read_given(negative, "negative prompt")
        if paired:
            rows = [side for pair in zip(positives.rows, negatives.rows, strict=True) for side in pair]
            is_positive = np.arange(len(rows)) % 2 == 0
        else:
            positive_rows = _without_empty(positives.rows)
            rows = positive_rows + _without_empty(negatives.rows)
            is_positive = np.arange(len(rows)) < len(positive_rows)
        if is_positive.all() or not is_positive.any():
            raise SteerlineError("each side needs at least one prompt")
        prompts = [_for_reading(row) for row in rows]
        skipped = [row.id for row in positives.rows + negatives.rows if isinstance(row, EmptyRow)]
        return cls(prompts, is_positive, paired, skipped, unmasked=positives.unmasked + negatives.unmasked)

    def fitted(self, results: Results, name: str, unit: bool) -> Fitted:
        """Returns the mean difference and its held-out scores, from a capture of the prompts."""
        request = results.manifest.request
        states = results.to_numpy()
        if len(states) != len(self.prompts):
            raise SteerlineError(
                f"positions {request['positions']!r} give several states for a prompt; add --pool mean"
            )
        directions = self.mean_difference(states)
        norms = np.linalg.norm(directions, axis=1)
        if not norms.any():
            raise SteerlineError(f"the two sides have the same states at positions {request['positions']!r}")
        lengths = np.where(norms > 0, norms, 1)  # [layers], to divide by
        units = directions / lengths[:, None]
        rows = units if unit else directions
        # A state's margin is its distance from between the two sides' means, along the direction.
        scales = np.ones_like(lengths) if unit else 1 / lengths
        midpoints = (_mean(states, self.positive) + _mean(states, ~self.positive)) / 2  # [layers, hidden]
        biases = -np.einsum("lh,lh->l", midpoints, units)
        held_out = self.held_out_scores(states)
        parts = [
            StoredProbe(
                layer=layer,
                head=None,
                row_hash=row_hash(rows[place]),
                scale=scales[place],
                bias=biases[place],
                norm=norms[place],
                held_out=held_out[place],
            )
            for place, layer in enumerate(request["layers"])
        ]
        record = ProbeRecord(
            metric="paired accuracy" if self.paired else "balanced accuracy",
            sides=self.sides,
            examples=self.independent_examples(),
            source=Source.of(results.manifest),
            parts=parts,
        )
        return Fitted(
            vectors={name: dict(zip(request["layers"], rows, strict=True))},
            metadata=self._metadata(results, unit) | record.as_metadata(),
            site=request.get("site", DEFAULT_SITE),
        )

    def independent_examples(self) -> int:
        """Counts as one the prompts, or the pairs, that share a text or a group."""
        if self.paired:
            return len(np.unique(linked_groups(self._keys_of_pairs())))
        groups = self.groups or range(len(self.prompts))
        return balanced_count(self.positive, linked_groups(self._keys_of_prompts(groups)))

    def __str__(self) -> str:
        if self.paired:
            meaning = "The score is the paired accuracy: held-out pairs whose positive projects higher."
            return f"{self.positive.sum()} pairs. {meaning}"
        return (
            f"{self.positive.sum()} positive and {(~self.positive).sum()} negative prompts. "
            "The score is the balanced accuracy: held-out prompts on their own side of the midpoint."
        )

    def mean_difference(self, states: PromptStates) -> NDArray[np.float64]:
        """Returns the positive side's mean less the negative side's, [layers, hidden]."""
        return _mean(states, self.positive) - _mean(states, ~self.positive)

    def held_out_scores(self, states: PromptStates) -> list[HeldOut]:
        """Returns each layer's scores by cross-validation. With too few prompts for that, they are all None."""
        from steerline.probes import mean_auroc

        folds = self._folds()
        if not folds:
            return [HeldOut(score=None, auroc=None, balanced_accuracy=None)] * states.shape[1]
        margins = held_out_predictions(folds, lambda fold: self._margins(states, fold))  # [prompts, layers]
        balanced = (_share_above_zero(margins[self.positive]) + _share_above_zero(-margins[~self.positive])) / 2
        scores = _share_above_zero(margins[0::2] - margins[1::2]) if self.paired else balanced
        return [
            HeldOut(score=score, auroc=mean_auroc(self.positive, of_layer, folds), balanced_accuracy=accuracy)
            for score, accuracy, of_layer in zip(scores, balanced, margins.T, strict=True)
        ]

    def _folds(self) -> list[Fold]:
        """Returns the folds of the cross-validation, or none if there are too few prompts for it."""
        try:
            folds = split_by_fold(self._fold_of_prompt())
        except SteerlineError:
            return []
        return folds if target_varies_in_training(self.positive, folds) else []

    def _margins(self, states: PromptStates, fold: Fold) -> NDArray[np.float64]:
        """Returns (state - midpoint) . mean difference, [held-out prompts, layers], by the training prompts' means."""
        positive_mean = _mean(states, fold.train & self.positive)
        negative_mean = _mean(states, fold.train & ~self.positive)
        centred = states[fold.held_out] - (positive_mean + negative_mean) / 2
        margins: NDArray[np.float64] = np.einsum("plh,lh->pl", centred, positive_mean - negative_mean)
        return margins

    def _metadata(self, results: Results, unit: bool) -> dict[str, str]:
        request = results.manifest.request
        method = "unit mean difference" if unit else "mean difference"
        where = f"{request['pool']} of {request['positions']}" if request["pool"] else request["positions"]
        metadata = results.manifest.model_record() | {"method": f"{method}, {where}"}
        if request["template_options"]:
            metadata["template_options"] = json.dumps(request["template_options"], ensure_ascii=False)
        if self.skipped:
            metadata["skipped"] = json.dumps(self.skipped, ensure_ascii=False)
        return metadata

    def _fold_of_prompt(self) -> NDArray[np.int64]:
        """Returns each prompt's fold. Raises SteerlineError if there are too few examples to fill them."""
        if self.paired:
            return assign_folds(self._keys_of_pairs(), _FOLDS, seed=0).repeat(2)
        groups = self.groups or near_copies_by_text(self.prompts).tolist()
        return assign_folds(self._keys_of_prompts(groups), _FOLDS, seed=0)

    def _keys_of_pairs(self) -> list[Keys]:
        texts = [prompt.content() for prompt in self.prompts]
        return list(zip(texts[0::2], texts[1::2], strict=True))

    def _keys_of_prompts(self, groups: Sequence[Hashable]) -> list[Keys]:
        """Returns each prompt's text and its group, which is wrapped so that it never equals a text."""
        return [(prompt.content(), (group,)) for prompt, group in zip(self.prompts, groups, strict=True)]


def _sides_of_pairs(pairs: object) -> tuple[list[object], list[object]]:
    """Returns the positive prompts and the negative ones."""
    members = () if is_batch(pairs) else listed(pairs, object, "positive", "prompts, or of pairs")
    proper_pairs = [pair for pair in members if isinstance(pair, list | tuple) and len(pair) == 2]
    if not members or len(proper_pairs) < len(members):
        raise SteerlineError("give the positive prompts and the negative ones, or a list of pairs of them")
    return [positive for positive, _ in proper_pairs], [negative for _, negative in proper_pairs]


def _without_empty(rows: Sequence[Prompt | EmptyRow]) -> list[Prompt | EmptyRow]:
    """Drops the rows that their reader has left out, such as a generation that gave no token."""
    return [row for row in rows if not isinstance(row, EmptyRow)]


def _for_reading(row: Prompt | EmptyRow) -> Prompt:
    """Drops the id, which two sides may share, and the choices, which could take the prompt's last token."""
    if isinstance(row, EmptyRow):
        raise SteerlineError(f"row {row.id!r} is empty; leave it out")
    return replace(row, id=None, choices=(), values=())


def _mean(states: PromptStates, chosen: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Returns the mean [layers, hidden] of the chosen prompts' states, without copying them."""
    mean: NDArray[np.float64] = states.mean(axis=0, dtype=np.float64, where=chosen[:, None, None])
    return mean


def _share_above_zero(margins: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the share [layers] of `margins` [examples, layers] that are above 0. A tie counts half."""
    share: NDArray[np.float64] = (np.sign(margins).mean(axis=0) + 1) / 2
    return share
