"""Figures of phases I and II."""

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steerline_analysis.report.figures.canvas import (
    GUIDE,
    SEQUENTIAL,
    Styles,
    curve,
    layer_axis,
    legend,
    panels,
    zero_line,
)


def accuracy_curves(accuracy: pl.DataFrame, styles: Styles) -> Figure:
    concepts = accuracy.partition_by("concept", as_dict=True)
    figure, axes = panels(len(concepts), 2.2, columns=2, sharey=True)
    for panel, ((name,), rows) in zip(axes, concepts.items(), strict=True):
        curve(panel, rows, "accuracy", "", styles[name])
        panel.plot(
            rows["layer"], rows["accuracy_kept"], "--", color="#666666", label="kept pairs only, as in the paper"
        )
        panel.axhline(0.5, color=GUIDE, linewidth=0.7, linestyle=":", label="chance")
        panel.set(title=name, ylabel="held-out accuracy")
    axes[0].set_ylim(min(0.4, accuracy["low"].to_numpy().min()), 1.03)
    legend(figure, axes)
    return figure


def transfer_matrices(transfer: pl.DataFrame) -> Figure:
    concepts = transfer.partition_by("concept", as_dict=True)
    columns = 4
    figure, axes = panels(len(concepts), 2.1, columns=columns, sharey=True)
    for panel, ((name,), rows) in zip(axes, concepts.items(), strict=True):
        matrix = rows["accuracy"].to_numpy().reshape(rows["layer"].n_unique(), -1)  # [trained layer, tested layer]
        image = panel.imshow(matrix, cmap=SEQUENTIAL, vmin=0.5, vmax=1, origin="lower", interpolation="none")
        panel.set(title=name, xlabel="layer read")
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for panel in axes[::columns]:
        panel.set_ylabel("direction's layer")
    figure.colorbar(image, ax=axes, label="accuracy", extend="min", shrink=0.75, aspect=14)
    return figure


def purification(kept: pl.DataFrame, cosines: pl.DataFrame, styles: Styles) -> Figure:
    terms = kept.partition_by("concept", as_dict=True)
    figure, axes = panels(len(terms), 2.7, sharey=True)
    for panel, ((name,), rows) in zip(axes, terms.items(), strict=True):
        panel.fill_between(rows["layer"], rows["norm_kept"], color="#e8e8e8", linewidth=0, label="share of norm kept")
        for (other,), pair in cosines.filter(concept=name).group_by("other", maintain_order=True):
            panel.plot(pair["layer"], pair["before"], label=f"cosine with {other}", markevery=3, **styles[other])
            panel.plot(pair["layer"], pair["after"], ":", color=styles[other]["color"])
        panel.set_title(name)
        layer_axis(panel)
        zero_line(panel)
    axes[-1].plot([], [], ":", color="#666666", label="the same after purifying")
    axes[0].set_ylabel("cosine, or share")
    legend(figure, axes)
    return figure
