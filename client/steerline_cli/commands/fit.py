"""`steerline vectors fit`"""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_cli.flags.options import VECTORS_OUT, FoldGroupColumn, PositiveLabel, VectorName
from steerline_cli.output.terminal import echo, echo_table
from steerline_data.table_text import drop_null_columns

if TYPE_CHECKING:
    from steerline.probing.features import FeatureProbe

_FEATURES_SHOWN = 10


def fit(
    dump: Annotated[
        Path,
        Argument(metavar="DUMP", help="A folder of states or of an SAE's features, whose target was kept with --keep."),
    ],
    target: Annotated[str, Option(metavar="COL", help="Two labels or, for ridge, numbers.")],
    out: Annotated[Path | None, VECTORS_OUT] = None,
    method: Annotated[str, Option(help="mean, pca, logistic or ridge.")] = "mean",
    positive: PositiveLabel = None,
    group_column: FoldGroupColumn = None,
    folds: Annotated[int, Option(min=2, help="For the held-out scores.")] = 5,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For the split into folds.")] = 0,
    name: VectorName = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the scores, as .png, .svg or .pdf.")] = None,
) -> None:
    """Fit a probe to each layer or head of a dump, or to its features, and print its held-out score."""
    import steerline as sl
    from steerline.probing import features
    from steerline_cli.flags.single_file import check_vectors_out
    from steerline_data.readers.vectors.writable import check_writable
    from steerline_data.sites import DEFAULT_SITE
    from steerline_data.summaries.plot import check_picture_path

    states = sl.load(dump)
    request = states.manifest.request
    if out and states.manifest.sae_name:
        check_writable(out, features.SPACE)
    elif out:
        check_vectors_out(out, request.get("site", DEFAULT_SITE), request.get("layers") or "all")
    if plot:
        check_picture_path(plot)
    if not name:
        name = out.stem if out else target
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sl.ChanceWarning)  # `fitted.doubt` says the same, below the table
        fitted = sl.fit(
            states, target, method, groups=group_column, positive=positive, folds=folds, seed=seed, name=name
        )
    echo_table(drop_null_columns(fitted.scores))
    written = repr(name)
    if isinstance(fitted, features.FeatureProbe):
        print_features(fitted)
        written = "the probe"
    if out:
        fitted.save(out)
        echo(f"Wrote {written} to {out}")
    if plot:
        fitted.plot(plot)
        echo(f"Wrote {plot}")
    if fitted.doubt:
        echo(f"Warning: {fitted.doubt}")


def print_features(probe: "FeatureProbe") -> None:
    """Prints the features that carry the most of a probe."""
    shown = probe.features.head(_FEATURES_SHOWN)
    echo(
        f"Of the {len(probe.features):,} features of the SAE {probe.record.source.sae!r} that were active, "
        f"these {len(shown)} have a net share of {shown['share'].sum():.0%} of the probe:"
    )
    echo_table(shown)
