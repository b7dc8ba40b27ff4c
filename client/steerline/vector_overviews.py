"""The overviews of vectors that were fitted or trained, which add their evidence to that of any set."""

from typing import TYPE_CHECKING

from steerline_data.overviews.of_vectors import VectorsOverview
from steerline_data.overviews.overview import Listing, PicturePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steerline.fitted import Fitted
    from steerline.trained import Trained


class FittedOverview(VectorsOverview):
    def __init__(self, fitted: "Fitted", most_rows: int | None) -> None:
        self._fitted = fitted
        if fitted.record is None:
            super().__init__(fitted, most_rows)
            return
        explanation = f"As a probe, it {fitted.record.describe()}."
        scores = fitted.scores
        if most_rows is not None and len(scores) > most_rows:  # the best are kept, and a negative r2 is not among those
            scores = scores.sort("score", descending=True, nulls_last=True, maintain_order=True)
            listing = Listing("Held-out scores, from the highest", scores)
        else:
            listing = Listing("Held-out scores", scores)
        super().__init__(fitted, most_rows, [explanation], [listing], [fitted.doubt] if fitted.doubt else [])
        self.picture_caption = "The held-out scores"

    def plot(self, path: PicturePath = None) -> "Figure":
        return super().plot(path) if self._fitted.record is None else self._fitted.plot(path)


class TrainedOverview(VectorsOverview):
    picture_caption = "The loss by step"

    def __init__(self, trained: "Trained", most_rows: int | None) -> None:
        self._history = trained.history
        explanations = [
            f"It is from step {trained.kept_step:,} of {trained.history['step'].max()!s}.",
            f"It acts as it was trained with an alpha of 1, at the positions {trained.steer.positions!r}.",
        ]
        kept = Listing("The loss at that step", trained.history.filter(step=trained.kept_step))
        super().__init__(trained, most_rows, explanations, [kept])

    def plot(self, path: PicturePath = None) -> "Figure":
        from steerline_data.summaries.charts import lines
        from steerline_data.summaries.plot import plot_panel

        losses = self._history.unpivot(["loss", "held_out_loss"], index="step", variable_name="measure").drop_nulls()
        return plot_panel(lines(losses, "step", "value", "loss", series=["measure"], level=None), path)
