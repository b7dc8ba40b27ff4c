"""`overview`, for whatever a call returned or stored. What it needs is imported only then."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from steerline.fitted import Fitted
from steerline.stored import check_self_contained, open_stored, stored_kind
from steerline.studies import StudyRun
from steerline.trained import Trained
from steerline_data.errors import SteerlineError
from steerline_data.overviews.overview import MOST_ROWS, Overview
from steerline_data.store.results import Results
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    from steerline_data.circuits.circuit import Circuit
    from steerline_data.tuned.record import Tuned

    Source = str | os.PathLike[str] | Results | Tuned | Circuit | Vectors | StudyRun


def overview(
    source: "Source",
    *,
    by: str | Sequence[str] | None = None,
    contrast: str | None = None,
    partial: bool = False,
    most_rows: int | None = MOST_ROWS,
) -> Overview:
    """Returns a result's title, notes, tables and pictures, as `steerline show` prints them.

    `source` is a path for which `stored_kind` gives a kind, or what a call returned. Nothing outside the path is read,
    so a file in it that is a link to elsewhere is refused. `by` and `contrast` are those of `summary`, and `partial`
    is that of `load`. A table keeps `most_rows` rows, with the largest effects, or all of them for None.
    """
    is_a_count = isinstance(most_rows, Integral) and not isinstance(most_rows, bool) and most_rows >= 1
    if most_rows is not None and not is_a_count:
        raise SteerlineError(f"most_rows must be 1 or more, or None for all; not {most_rows!r:.40}")
    if isinstance(source, str | os.PathLike):
        try:
            check_self_contained(Path(source))
            return overview_of_path(Path(source), by, contrast, partial, most_rows)
        except OSError as error:
            raise SteerlineError(f"cannot read {error.filename or source}: {error.strerror}") from None
    return _of_returned(source, by, contrast, most_rows)


def overview_of_path(
    path: Path,
    by: str | Sequence[str] | None,
    contrast: str | None,
    partial: bool,
    most_rows: int | None,
    *,
    cuts_only_ranked: bool = False,
) -> Overview:
    """Does as `overview`, and follows links as `load` does. `ResultsOverview` explains the last argument."""
    kind = stored_kind(path)
    if kind == "study":
        from steerline.studies.overview import StudyOverview

        _check_ungrouped(by, contrast)
        return StudyOverview.load(path, most_rows)
    return _of_returned(open_stored(path, kind, partial), by, contrast, most_rows, cuts_only_ranked)


def _of_returned(
    source: object,
    by: str | Sequence[str] | None,
    contrast: str | None,
    most_rows: int | None,
    cuts_only_ranked: bool = False,
) -> Overview:
    from steerline.vector_overviews import FittedOverview, TrainedOverview
    from steerline_data.circuits.circuit import Circuit
    from steerline_data.overviews.of_circuit import CircuitOverview
    from steerline_data.overviews.of_results import ResultsOverview
    from steerline_data.overviews.of_tuned import TunedOverview
    from steerline_data.overviews.of_vectors import VectorsOverview
    from steerline_data.tuned.record import Tuned

    if isinstance(source, Results):
        return ResultsOverview(source, most_rows, by, contrast, cuts_only_ranked=cuts_only_ranked)
    made: Overview
    match source:
        case Tuned():
            made = TunedOverview(source, most_rows)
        case Circuit():
            made = CircuitOverview(source, most_rows)
        case Fitted():
            made = FittedOverview(source, most_rows)
        case Trained():
            made = TrainedOverview(source, most_rows)
        case Vectors():
            made = VectorsOverview(source, most_rows)
        case StudyRun():
            from steerline.studies.overview import StudyOverview

            made = StudyOverview(source.folder, source.summary, most_rows)
        case _:
            raise SteerlineError(
                "give a path, or a Results, Tuned, Circuit, Vectors or StudyRun; "
                f"not {type(source).__name__}. A frame has `summary` and `plot`"
            )
    _check_ungrouped(by, contrast)
    return made


def _check_ungrouped(by: str | Sequence[str] | None, contrast: str | None) -> None:
    if by or contrast is not None:
        raise SteerlineError("only a table of results can be grouped or contrasted; leave `by` and `contrast` out")
