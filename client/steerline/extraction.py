"""The two sides that `extract` compares: their mean difference, and how well it parts them."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steerline.chance import balanced_count
from steerline.fitted import Fitted
from steerline.near_copies import near_copies_by_text
from steerline.runner.given import is_batch, read_given
from steerline.runner.padding import UnmaskedIds
from steerline_data.errors import SteerlineError
from steerline_data.folds import assign_folds, linked_groups
from steerline_data.prompt import EmptyRow, Prompt, listed
from steerline_data.store.results import Results

_FOLDS = 5
States = NDArray[np.float32]  # [prompts, layers, hidden]
Keys = tuple[Hashable, Hashable]  # of an example, which is linked to any other that shares one of them


@dataclass(frozen=True)
class Contrast:
    prompts: list[Prompt]
    positive: NDArray[np.bool_]
    paired: bool  # then each positive is followed by its negative
    skipped: Sequence[str] = ()  # the ids of empty rows
    groups: Sequence[Hashable] | None = None  # prompts that share one stay in one fold; by default, near copies
    unmasked: Sequence[UnmaskedIds] = ()  # to be checked against the model's pads

    @classmethod
    def of(cls, positive: object, negative: object | None) -> "Contrast":
        """From the two sides' prompts, or from pairs."""
        paired = negative is None
        if paired:
            positive, negative = _sides_of_pairs(positive)
        high = read_given(positive, "positive prompt")
        low = read_given(negative, "negative prompt")
        if not high.rows or not low.rows:
            raise SteerlineError("each side needs at least one prompt")
        if paired:
            rows = [side for pair in zip(high.rows, low.rows, strict=True) for side in pair]
            sides = np.arange(len(rows)) % 2 == 0
        else:
            rows = high.rows + low.rows
            sides = np.arange(len(rows)) < len(high.rows)
        return cls([_for_reading(row) for row in rows], sides, paired, unmasked=high.unmasked + low.unmasked)

    def fitted(self, results: Results, name: str, unit: bool) -> Fitted:
        """From a capture of the prompts."""
        import polars as pl

        states, manifest = results.to_numpy(), results.manifest
        layers, pool, where = (manifest.request[key] for key in ("layers", "pool", "positions"))
        if len(states) != len(self.prompts):
            raise SteerlineError(f"positions {where!r} give several states for a prompt; add --pool mean")
        difference, accuracy = self.mean_difference(states), self.held_out_accuracy(states)
        norms = np.linalg.norm(difference, axis=1)
        if not norms.any():
            raise SteerlineError(f"the two sides have the same states at positions {where!r}")
        rows = difference / np.where(norms > 0, norms, 1)[:, None] if unit else difference
        method = f"{'unit ' if unit else ''}mean difference, {pool + ' of ' if pool else ''}{where}"
        metadata = manifest.model_record() | {"method": method}
        recorded = {"template_options": manifest.request["template_options"], "skipped": self.skipped}
        metadata |= {key: json.dumps(value, ensure_ascii=False) for key, value in recorded.items() if value}
        metric = "paired accuracy" if self.paired else "balanced accuracy"
        scores = pl.DataFrame({"layer": layers, "metric": metric, "score": accuracy, "norm": norms})
        site = manifest.request.get("site", "resid_post")
        vectors = {name: dict(zip(layers, rows, strict=True))}
        return Fitted(vectors, metadata, site, scores.cast({"score": pl.Float64}), self.independent_examples())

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

    def mean_difference(self, states: States) -> NDArray[np.float64]:
        return _mean(states, self.positive) - _mean(states, ~self.positive)

    def held_out_accuracy(self, states: States) -> NDArray[np.float64] | None:
        """For each layer, by cross-validation; None when there are too few prompts for it. A tie counts half."""
        try:
            folds = self._folds()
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

    def _folds(self) -> NDArray[np.int64]:
        """Returns each prompt's fold. Raises SteerlineError if there are too few examples to fill them."""
        if self.paired:
            return assign_folds(self._keys_of_pairs(), _FOLDS, seed=0).repeat(2)
        groups = self.groups or near_copies_by_text(self.prompts).tolist()
        return assign_folds(self._keys_of_prompts(groups), _FOLDS, seed=0)

    def _keys_of_pairs(self) -> list[Keys]:
        texts = [prompt.content() for prompt in self.prompts]
        return list(zip(texts[0::2], texts[1::2], strict=True))

    def _keys_of_prompts(self, groups: Sequence[Hashable]) -> list[Keys]:
        """A prompt's text and its group, which is wrapped so that it never equals a text."""
        return [(prompt.content(), (group,)) for prompt, group in zip(self.prompts, groups, strict=True)]


def _sides_of_pairs(pairs: object) -> tuple[list[object], list[object]]:
    given = () if is_batch(pairs) else listed(pairs, object, "positive", "prompts, or of pairs")
    if not given or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        raise SteerlineError("give the positive prompts and the negative ones, or a list of pairs of them")
    return [pair[0] for pair in given], [pair[1] for pair in given]


def _for_reading(row: Prompt | EmptyRow) -> Prompt:
    """Drops the id, which two sides may share, and the choices, which could take the prompt's last token."""
    if isinstance(row, EmptyRow):
        raise SteerlineError(f"row {row.id!r} is empty; leave it out")
    return replace(row, id=None, choices=(), values=())


def _mean(states: States, chosen: NDArray[np.bool_]) -> NDArray[np.float64]:
    mean: NDArray[np.float64] = states.mean(axis=0, dtype=np.float64, where=chosen[:, None, None])
    return mean
