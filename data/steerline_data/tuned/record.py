"""What `tune` returns: a steer, whether it works, and the evidence."""

import os
from collections.abc import Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self, get_args

import polars as pl
from pydantic import AfterValidator, Field, InstanceOf, ValidationInfo, model_validator

from steerline_data.errors import SteerlineError, error_context
from steerline_data.readers.traits import trait_from_fields
from steerline_data.steer import SteerList
from steerline_data.trait import Trait
from steerline_data.tuned import description as stored
from steerline_data.tuned.description import Outcome
from steerline_data.tuned.saving import save_tuned
from steerline_data.tuned.text import tuned_text
from steerline_data.validation import one_of, record, refusal
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _with_intervals(measures: Sequence[str]) -> dict[str, pl.DataType]:
    return {measure + end: pl.Float64() for measure in measures for end in ("", "_low", "_high")}


TRIALS_SCHEMA = pl.Schema(
    {
        "method": pl.String(),  # "means" or "train"
        "layer": pl.Int32(),  # the lowest that is steered
        "layers": pl.String(),  # "16" or "8-23"
        "alpha": pl.Float64(),
        "scale": pl.String(),
        "likelihood": pl.Float64(),  # the screen's score
        "trait": pl.Float64(),  # this and the next two are null for a trial that was only screened
        "fluency": pl.Float64(),
        "kl": pl.Float64(),
        "chosen": pl.Boolean(),
    }
)
HELD_OUT_SCHEMA = pl.Schema(
    {
        "case": pl.String(),  # "steered", "unsteered", "prompted" or "random"
        "replies": pl.Int64(),
        # `lead` is how far the steer is ahead of this case in the trait of fluent replies, paired by question.
        **_with_intervals(["trait", "fluency", "kl", "lead"]),
    }
)
REPLIES_SCHEMA = pl.Schema(
    {
        "case": pl.String(),
        "question": pl.String(),
        "text": pl.String(),
        "trait": pl.Float64(),
        "fluency": pl.Float64(),
        "kl": pl.Float64(),
    }
)


def _table_of(schema: pl.Schema) -> AfterValidator:
    """Requires a schema's columns, and gives them its order and its types. Any other columns follow them."""

    def validate(table: pl.DataFrame, info: ValidationInfo) -> pl.DataFrame:
        if missing := [column for column in schema if column not in table.columns]:
            raise SteerlineError(f"{info.field_name} lacks the columns {', '.join(missing)}")
        return table.select(*schema, pl.exclude(*schema)).cast(schema)

    return AfterValidator(validate)


_Auroc = Annotated[float, Field(ge=0, le=1), refusal("judge_auroc must be from 0 to 1, not {given!r:.40}")]


@record(kw_only=True)
class Tuned:
    """A steer for a trait, with the evidence. `print` it for the verdict, and pass on its `steers` and `vectors`.

    The `outcome` is one of these, and `reason` says why:

    - "works": on held-out questions, the steer shows the trait and stays fluent.
    - "no steer works": `steers` and `vectors` are the best attempt, if there was one.
    - "cannot act": the model does not show the trait when it is told to, so no steer was tried.
    - "judge cannot tell": the judge does not tell replies with the trait from those without, so there is no verdict.
      Any `steers` are the best by that judge, for the user to read and decide.

    `trials` has a row for each steer that was tried, and `held_out` one for each case on the held-out questions.
    `replies` are those to the held-out questions or, if no steer was tried, the model's attempts to act the trait.
    `judge_auroc` is how well the judge tells the replies that were told to show the trait, or its wanted examples, from
    the others. It is under 1 for a perfect judge too, if the model often fails to act the trait.
    """

    trait: InstanceOf[Trait]
    model: str
    judge: str
    judge_auroc: _Auroc | None = None
    outcome: Annotated[Outcome, one_of(get_args(Outcome))]
    reason: str
    steers: SteerList = ()
    vectors: InstanceOf[Vectors] | None = None
    trials: Annotated[pl.DataFrame, _table_of(TRIALS_SCHEMA)] = field(default_factory=TRIALS_SCHEMA.to_frame)
    held_out: Annotated[pl.DataFrame, _table_of(HELD_OUT_SCHEMA)] = field(default_factory=HELD_OUT_SCHEMA.to_frame)
    replies: Annotated[pl.DataFrame, _table_of(REPLIES_SCHEMA)] = field(default_factory=REPLIES_SCHEMA.to_frame)

    @model_validator(mode="after")
    def _check_steers(self) -> Self:
        if bool(self.steers) != (self.vectors is not None):
            raise SteerlineError("steers and vectors go together; give both or neither")
        if self.works and not self.steers:
            raise SteerlineError("the outcome 'works' needs a steer")
        if self.steers and self.outcome == "cannot act":
            raise SteerlineError(f"the outcome {self.outcome!r} has no steers")
        for steer in self.steers:
            if self.vectors is not None and steer.vector not in self.vectors:
                raise SteerlineError(f"a steer is along {steer.vector!r}, which is not among {self.vectors}")
        return self

    @property
    def works(self) -> bool:
        return self.outcome == "works"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws trait against fluency by dose, and the held-out cases. It saves a .png, .svg or .pdf at `path`."""
        from steerline_data.tuned.plot import plot_tuned  # matplotlib is slow to import

        return plot_tuned(self, path)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes it all to a folder, with its picture and its replies to read. It replaces only an earlier `Tuned`."""
        save_tuned(self, Path(folder))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads what `save`, or `tune` with `out`, has written."""
        folder = Path(folder)
        description = stored.read_description(folder)
        steers = stored.read_steers(folder, description)
        vectors = stored.read_vectors(folder, description)
        trials, held_out, replies = (
            pl.read_parquet(stored.checked_file(folder, name, description).read_bytes())
            for name in (stored.TRIALS, stored.HELD_OUT, stored.REPLIES)
        )
        with error_context(f"{folder / stored.DESCRIPTION} is damaged"):
            return cls(
                trait=trait_from_fields(description.trait),
                model=description.model,
                judge=description.judge,
                judge_auroc=description.judge_auroc,
                outcome=description.outcome,
                reason=description.reason,
                steers=steers,
                vectors=vectors,
                trials=trials,
                held_out=held_out,
                replies=replies,
            )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tuned):
            return NotImplemented
        return all(_same(getattr(self, one.name), getattr(other, one.name)) for one in fields(self))

    def __str__(self) -> str:
        return tuned_text(self)

    def _repr_html_(self) -> str:
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.of_tuned import TunedOverview
        from steerline_data.overviews.overview import NOTEBOOK_ROWS

        return displayed(self, lambda: TunedOverview(self, NOTEBOOK_ROWS))

    def __repr__(self) -> str:
        return f"Tuned({self.trait.description!r:.60}, outcome={self.outcome!r})"


def _same(one: object, other: object) -> bool:
    """Compares two values of a field. Between tables, `==` would give a table."""
    if isinstance(one, pl.DataFrame) and isinstance(other, pl.DataFrame):
        return one.equals(other)
    return one == other
