"""A dump as examples with a target, for fitting a probe or testing one.

An example is one stored position of one prompt. `index` is the dump's table at one layer, less what was read of the
states: it has a row for each example.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerline.probing.record import Sides
from steerline_data.errors import SteerlineError
from steerline_data.store.results import Results
from steerline_data.two_labels import NEGATIVE_LABELS, POSITIVE_LABELS, as_label, ask_for_positive

if TYPE_CHECKING:
    import polars as pl
    from scipy.sparse import csr_matrix

Column = str | Sequence[object]
"""A kept column's name, or a value for each prompt."""

_LABELS_SHOWN = 8
_FEATURE_READINGS = ["features", "activations", "squared_error", "squared_deviation"]  # the last two from format 3 on
_YES_AND_NO = Sides(positive="yes", negative="no")


class Target(NamedTuple):
    values: NDArray[np.bool_ | np.float64]
    """[examples]: booleans for two classes, or else numbers."""
    sides: Sides | None
    """The labels, unless the column held numbers that are taken as they are."""


class Examples(NamedTuple):
    """A dump's states that a probe is fitted to or scored on: all but those at position 0."""

    table: "pl.DataFrame"  # their rows of the `index`
    usable: NDArray[np.bool_]  # [the dump's states at one layer]: which of them are examples
    prompts: int  # in the dump

    @classmethod
    def of(cls, results: Results) -> "Examples":
        whole_index = read_index(results)
        usable = clear_of_the_sink(whole_index)
        return cls(whole_index.filter(usable), usable, results.manifest.rows)

    def column(self, given: Column) -> "pl.Series":
        return _read_column(self.table, given, self.prompts)

    def groups(self, given: Column | None) -> "pl.Series":
        """Returns each example's group, which by default is its prompt."""
        return self.table["row"] if given is None else self.column(given)


def check_is_dump(results: object, call: str) -> None:
    """Refuses anything but a dump of states or of an SAE's features."""
    if not isinstance(results, Results):
        raise SteerlineError(f"{call} takes what `capture` or `load` returned, not {type(results).__name__}")
    manifest = results.manifest
    needs = f"{call} needs a dump of states, or of an SAE's features"
    if manifest.kind != "dump":
        raise SteerlineError(f"{needs}, and these are the results of {manifest.kind}")
    for reading in ("project", "lens"):
        if manifest.request.get(reading):
            raise SteerlineError(f"{needs}, and this one was made with {reading}; dump again without it")


def layers_of(results: Results) -> list[int]:
    """Returns the dump's layers. A request for features names none, since an SAE has its own."""
    return list(results.manifest.request["layers"]) or [results.scan().select("layer").head(1).collect().item()]


def state_width(results: Results) -> int:
    """Returns the width of a dump's states, without reading any."""
    import polars as pl

    activation = results.scan().collect_schema()["activation"]
    assert isinstance(activation, pl.Array)
    return activation.size


def read_index(results: Results) -> "pl.DataFrame":
    import polars as pl

    readings = _FEATURE_READINGS if results.manifest.sae_name else ["activation"]
    at_one_layer = results.scan().filter(pl.col("layer") == layers_of(results)[0])
    return at_one_layer.drop(readings, strict=False).collect()


def clear_of_the_sink(index: "pl.DataFrame") -> NDArray[np.bool_]:
    """Returns which states are not at position 0, where one is a hundred times as long and would decide the fit."""
    usable: NDArray[np.bool_] = index["position"].ne_missing(0).to_numpy()
    remedy = "dump with bos=True (--bos) to put a start token there"
    if not usable.any():
        raise SteerlineError(f"every state is at position 0, the attention sink; {remedy}, or read later positions")
    if not usable.all():
        warnings.warn(
            f"{(~usable).sum():,} of {len(usable):,} states are at position 0, the attention sink, and are left out; "
            f"to keep those tokens, {remedy}",
            stacklevel=1,
        )
    return usable


def feature_matrix(rows: "pl.DataFrame", features: NDArray[np.int32]) -> "csr_matrix":
    """Returns the sparse activations [rows, features] in some rows of a dump of features.

    `features` is ascending, and gives each column's feature. The activations of any others are left out.
    """
    from scipy.sparse import csr_matrix

    # Each of these is [active features of all rows].
    row = np.arange(len(rows)).repeat(rows["features"].list.len())
    feature = rows["features"].explode(empty_as_null=False).to_numpy()
    activation = rows["activations"].explode(empty_as_null=False).to_numpy()
    known = np.isin(feature, features)
    column = features.searchsorted(feature[known])
    return csr_matrix((activation[known], (row[known], column)), shape=(len(rows), len(features)))


def _read_column(index: "pl.DataFrame", given: Column, prompts: int) -> "pl.Series":
    """Returns a value for each example, from a kept column's name or from a value for each prompt."""
    import polars as pl

    if isinstance(given, str):
        if given not in index.columns:
            raise SteerlineError(f"the dump has no column {given!r}, only {', '.join(index.columns)}; dump with --keep")
        column = index[given]
    elif len(given) != prompts:
        raise SteerlineError(f"there are {len(given)} values for the dump's {prompts} prompts; give one for each")
    else:
        column = pl.Series("target", given, strict=False).gather(index["row"])
    if column.dtype.is_nested():
        raise SteerlineError(f"column {column.name!r} holds lists or objects")
    blank = column.is_null()
    if column.dtype.is_float():
        blank |= ~column.is_finite()
    else:
        blank |= column.cast(pl.String) == ""
    if blank.any():
        raise SteerlineError(f"{column.name!r} is empty or not finite for id {index['id'].filter(blank)[0]!r}")
    return column


def target_to_fit(column: "pl.Series", positive: object, numeric: bool) -> Target:
    """Returns the column's numbers or its two classes. For a `numeric` method the classes become 0 and 1."""
    if numeric and positive is None and column.dtype.is_numeric() and column.n_unique() > 1:
        return Target(column.to_numpy().astype(np.float64), sides=None)
    labels = _two_labels(column, remedy="for a number, use the method ridge")
    if positive is None:
        matching = [label for label in labels if _meaning(label) == "yes"]
    else:
        matching = [label for label in labels if label == as_label(positive)]
    if len(matching) != 1:
        raise SteerlineError(ask_for_positive(labels))
    return _classes(column, labels, matching[0], numeric)


def target_as_fitted(column: "pl.Series", positive: object, numeric: bool, fitted: Sides | None) -> Target:
    """Returns another set's target, whose positive side is the one that was positive at fitting, unless one is named.

    Labels are never guessed anew. After a fit with `positive=0`, "false" is the positive side, and after one of
    "cat" against "dog", the user must say which of 0 and 1 is.
    """
    if numeric and fitted is None:
        if positive is not None or not column.dtype.is_numeric() or column.n_unique() == 1:
            raise SteerlineError(
                f"the probe was fitted to numbers, so {column.name!r} must hold numbers that differ, "
                "and there is no --positive"
            )
        return Target(column.to_numpy().astype(np.float64), sides=None)
    labels = _two_labels(column, remedy="a score needs both sides, and `predict` takes any states")
    return _classes(column, labels, _positive_as_fitted(column.name, labels, positive, fitted), numeric)


def _positive_as_fitted(column: str, labels: list[str], named: object, fitted: Sides | None) -> str:
    """Returns the positive one of two labels: the one that is named, or else the one that means what it did."""
    label_by_meaning = {_meaning(label): label for label in labels}
    if named is not None:
        label = as_label(named)
        if label in labels:
            return label
        if len(label_by_meaning) == 2 and _meaning(label) in label_by_meaning:
            return label_by_meaning[_meaning(label)]
        raise SteerlineError(f"{column!r} has no label {label!r}; {ask_for_positive(labels)}")

    sides = fitted or _YES_AND_NO
    if set(labels) == {sides.positive, sides.negative}:
        return sides.positive
    if len(label_by_meaning) == 2 and set(label_by_meaning) == {_meaning(sides.positive), _meaning(sides.negative)}:
        return label_by_meaning[_meaning(sides.positive)]
    if fitted is None:
        raise SteerlineError(ask_for_positive(labels))
    raise SteerlineError(
        f"the probe was fitted to {fitted.positive!r} as the positive side against {fitted.negative!r}, and "
        f"{column!r} has other labels; {ask_for_positive(labels)}"
    )


def _two_labels(column: "pl.Series", remedy: str) -> list[str]:
    labels = sorted({as_label(value) for value in column.unique()})
    if len(labels) != 2:
        raise SteerlineError(
            f"{column.name!r} must hold two labels, and holds {len(labels)}: {labels[:_LABELS_SHOWN]!r:.200}; {remedy}"
        )
    return labels


def _meaning(label: str) -> str:
    """Returns "yes" or "no" for the usual ways to write those, and any other label as it is."""
    if label in POSITIVE_LABELS:
        return "yes"
    return "no" if label in NEGATIVE_LABELS else label


def _classes(column: "pl.Series", labels: list[str], positive: str, numeric: bool) -> Target:
    [negative] = [label for label in labels if label != positive]
    is_positive = np.array([as_label(value) == positive for value in column])
    values = is_positive.astype(np.float64) if numeric else is_positive
    return Target(values, Sides(positive=positive, negative=negative))
