"""The panels that each kind of summary gets."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from steerline_data.display import visible

_BLUE = "#0072b2"
_NOISE: dict[str, Any] = {"color": "grey", "alpha": 0.3, "linewidth": 0, "zorder": 0}  # how it is shaded
_MOST_NAMED = 60  # rows of a panel that names each


class Panel(NamedTuple):
    draw: Callable[[Axes], None]
    width: float = 5.0  # in inches
    height: float = 3.4


def label(text: object, most: int = 40) -> str:
    shown = visible(str(text)).replace("\n", r"\n").replace("\t", r"\t")
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def is_grid(table: pl.DataFrame) -> bool:
    """Whether vector, layer and alpha tell the cases apart, and a vector has several."""
    if "case" not in table.columns:
        return False
    cases = table.filter(pl.col("case").is_not_null()).unique("case").select("vector", "layer", "alpha")
    return len(cases.drop_nulls().unique()) == len(cases) > cases["vector"].n_unique()


def of_cases(table: pl.DataFrame) -> list[Panel]:
    cases = table.filter(pl.col("case").is_not_null())
    if cases.is_empty():
        return [
            _dots(table.with_columns(low=None, high=None), ["baseline"] * len(table), "nll", "nll, in nats a token")
        ]
    effect = f"change in {cases['measure'][0]}" if "measure" in cases.columns else "change in nll, in nats a token"
    grid = is_grid(table)
    if not grid:
        first = _dots(cases, list(cases["case"]), "effect", effect)
    elif cases["layer"].n_unique() == 1:
        unsteered = {"alpha": 0.0, "effect": 0.0, "low": 0.0, "high": 0.0}
        doses = pl.concat([cases, pl.DataFrame([unsteered])], how="diagonal") if set(cases["op"]) == {"add"} else cases
        first = Panel(partial(_lines, doses, "alpha", "effect", effect, []))
    else:
        first = Panel(partial(_lines, cases, "layer", "effect", effect, ["alpha"]))
    return [first, *[Panel(partial(_against_kl, cases, effect, grid))] * bool(cases["kl"].is_not_null().any())]


def of_patch(table: pl.DataFrame) -> list[Panel]:
    measure = f"{table['site'][0]}: share of the way from prompt to source"
    parts = []
    if "head" in table.columns:
        parts.append(pl.format("head {}" if "token" in table.columns else "{}", "head"))
    if "token" in table.columns:
        place = pl.coalesce(pl.col(name).cast(pl.String) for name in ("span", "position") if name in table.columns)
        parts.append(pl.format("{} {}", "token", place))
    if not parts:
        if "layer" not in table.columns:
            return [_dots(table, ["patched"], "effect", measure)]
        return [Panel(partial(_lines, table, "layer", "effect", measure, []))]
    across = "the first prompt's token, and its place" if "token" in table.columns else "head"
    return [_heat_map(table.with_columns(_across=pl.concat_str(parts, separator=", ")), "effect", across, measure)]


def of_probe(table: pl.DataFrame) -> list[Panel]:
    measure = f"held-out {table['metric'][0]}"
    chance = 0.0 if table["metric"][0] == "r2" else 0.5
    if "head" in table.columns:
        return [_heat_map(table.with_columns(_across=pl.col("head").cast(pl.String)), "score", "head", measure, chance)]
    return [Panel(partial(_lines, table, "layer", "score", measure, [], level=chance))]


def of_lens(table: pl.DataFrame) -> list[Panel]:
    if "top_tokens" in table.columns:
        return [Panel(partial(_token_rows, table), 8, 0.8 + 0.22 * len(table))]
    names = [f"{token!r}, layer {layer}" for token, layer in table.select("token", "layer").rows()]
    return [_dots(table, names, "top_probability", "the top token's mean probability")]


def of_features(table: pl.DataFrame) -> list[Panel]:
    return [_dots(table, [f"feature {feature}" for feature in table["feature"]], "mean", "mean activation")]


def of_means(table: pl.DataFrame, by: list[str]) -> list[Panel]:
    """Scores, generations, states and projections: all groups in one panel."""
    value = table.columns[table.columns.index("low") - 1]
    measure = table["measure"][0] if "measure" in table.columns else f"mean {value}"
    if value in ("norm", "projection"):
        series = [name for name in dict.fromkeys([*by, "vector"]) if name in table.columns and name != "layer"]
        return [Panel(partial(_lines, table, "layer", value, measure, series, level=None), 6.5)]
    keys = [name for name in dict.fromkeys([*by, "case"]) if name in table.columns]
    named = table.select(keys).rows() if keys else [["all"]]
    names = [
        ", ".join("baseline" if k == "case" and v is None else str(v) for k, v in zip(keys or [""], row, strict=True))
        for row in named
    ]
    return [_dots(table, names, value, measure, level=None)]


def _lines(
    table: pl.DataFrame, x: str, y: str, measure: str, series: list[str], axes: Axes, level: float | None = 0.0
) -> None:
    groups = table.sort(*series, x).partition_by(series, as_dict=True) if series else {(): table.sort(x)}
    for key, part in groups.items():
        colour = _alpha_colours(part["alpha"], table["alpha"])[0] if series == ["alpha"] else None
        name = label(", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in key))
        [line] = axes.plot(part[x], _floats(part, y), marker="o", markersize=3, color=colour, label=f" {name}")
        band = _floats(part, "low"), _floats(part, "high")
        axes.fill_between(part[x], *band, color=line.get_color(), alpha=0.18, linewidth=0)
    if "noise" in table.columns:
        widest = table.drop_nulls("noise").group_by(x).agg(pl.col("noise").max()).sort(x)
        axes.fill_between(widest[x], -_floats(widest, "noise"), _floats(widest, "noise"), **_NOISE)
        _caption(axes, "grey: rounding noise")
    if level is not None:
        axes.axhline(level, color="grey", linewidth=0.6)
    if x == "layer":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if series and len(groups) <= 16:
        axes.legend(title=label(", ".join(series)), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel=x, ylabel=measure.replace(": ", ":\n"))


def _dots(table: pl.DataFrame, names: Sequence[str], value: str, measure: str, level: float | None = 0.0) -> Panel:
    """With too many, those furthest from zero."""
    shown = np.sort(np.argsort(-np.nan_to_num(abs(_floats(table, value))), kind="stable")[:_MOST_NAMED])
    left_out = f" (the {len(shown)} largest of {len(table)})" * (len(shown) < len(table))

    def draw(axes: Axes) -> None:
        places = np.arange(len(shown))
        axes.hlines(places, _floats(table, "low")[shown], _floats(table, "high")[shown], color=_BLUE)
        axes.plot(_floats(table, value)[shown], places, "o", color=_BLUE, markersize=4)
        axes.set_yticks(places, [label(names[at]) for at in shown])
        if "noise" in table.columns and value == "effect":
            noise = _floats(table, "noise")[shown]
            axes.barh(places, 2 * noise, left=-noise, **_NOISE)
            _caption(axes, "grey: rounding noise")
        if level is not None:
            axes.axvline(level, color="grey", linewidth=0.6)
        axes.set(xlabel=measure + left_out, ylim=(len(shown) - 0.5, -0.5))

    return Panel(draw, 5.5, max(1.2 + 0.2 * len(shown), 2.4))


def _against_kl(cases: pl.DataFrame, effect: str, grid: bool, axes: Axes) -> None:
    kl, effects = _floats(cases, "kl"), _floats(cases, "effect")
    colours = _alpha_colours(cases["alpha"], cases["alpha"]) if grid else _BLUE
    axes.scatter(kl, effects, c=colours, s=18, zorder=2, snap=False)
    if "noise" in cases.columns:
        _shade_noise_of_points(cases, axes)
    axes.axhline(0, color="grey", linewidth=0.6)
    if np.nanmax(kl) > 100 * (least := max(np.nanmin(kl), 1e-4)):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)))
        axes.xaxis.set_major_formatter("{x:g}")  # the usual one writes mathtext, which is off for users' text
    axes.margins(x=0.12)
    axes.set(xlabel="KL from the baseline, in nats", ylabel=effect)
    axes.set_xlim(left=0)
    names = cases["alpha"].cast(pl.String) if grid and cases["layer"].n_unique() == 1 else cases["case"]
    axes.autoscale_view()
    places, named = (axes.transScale + axes.transLimits).transform(np.c_[kl, effects]), list[int]()
    for at in np.argsort(-abs(effects)).tolist() if len(cases) <= 12 else ():
        reach = [0.02 * len(label(names[at], 28)), 0.05]  # of its name, as a share of the panel
        if not any((abs(places[at] - places[other]) < reach).all() for other in named):
            named.append(at)
            axes.annotate(label(names[at], 28), (kl[at], effects[at]), (4, 3), textcoords="offset points", fontsize=7)


def _shade_noise_of_points(cases: pl.DataFrame, axes: Axes) -> None:
    """Each case has a noise of its own. The shade is that of the typical case, and each point is marked by its own."""
    noise = np.nanmedian(_floats(cases, "noise"))
    axes.axhspan(-noise, noise, **_NOISE)
    axes.axvspan(0, np.nanmedian(_floats(cases, "kl_noise")), **_NOISE)
    unclear = cases.filter(pl.col("within_noise") | pl.col("kl_within_noise"))
    axes.scatter(
        _floats(unclear, "kl"), _floats(unclear, "effect"), c="white", s=12, linewidths=0, zorder=3, snap=False
    )
    _caption(axes, "grey: typical noise; hollow: effect or KL within its own")


def _heat_map(table: pl.DataFrame, value: str, across: str, measure: str, centre: float = 0.0) -> Panel:
    layers = table["layer"] if "layer" in table.columns else pl.Series(["all"] * len(table))
    rows = {layer: at for at, layer in enumerate(sorted(set(layers)))}
    columns = {name: at for at, name in enumerate(table["_across"].unique(maintain_order=True))}
    grid = np.full((len(rows), len(columns)), np.nan)
    row_of_cell = np.array([rows[layer] for layer in layers])
    column_of_cell = np.array([columns[name] for name in table["_across"]])
    grid[row_of_cell, column_of_cell] = _floats(table, value)
    reach, step = float(np.nan_to_num(abs(grid - centre)).max()) or 1.0, -(-len(columns) // 100)

    def draw(axes: Axes) -> None:
        image = axes.imshow(
            grid, cmap="RdBu_r", vmin=centre - reach, vmax=centre + reach, aspect="auto", origin="lower"
        )
        axes.figure.colorbar(image, ax=axes, label=measure.replace(": ", ":\n"))
        if "within_noise" in table.columns:
            unclear = table["within_noise"].fill_null(False).to_numpy()
            for row, column in zip(row_of_cell[unclear], column_of_cell[unclear], strict=True):
                axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color="grey", alpha=0.15, linewidth=0))
            _caption(axes, "grey: within rounding noise")
        names = [label(name, 28) for name in columns][::step]
        axes.set_xticks(range(0, len(columns), step), names, rotation=0 if across == "head" else 90)
        axes.set_yticks(range(len(rows)), list(map(str, rows)))
        axes.set(xlabel=across, ylabel="layer")

    return Panel(draw, min(max(2.4 + 0.2 * len(columns), 5.5), 22), max(1.8 + 0.16 * len(rows), 4))


def _token_rows(table: pl.DataFrame, axes: Axes) -> None:
    for place, tokens in enumerate(table["top_tokens"]):
        axes.text(0.01, place, label("  ".join(map(repr, tokens)), 120), va="center")
    axes.set_yticks(range(len(table)), list(map(str, table["layer"])))
    axes.set(xticks=[], xlabel="the tokens that it promotes", ylabel="layer", ylim=(-0.5, len(table) - 0.5))


def _caption(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="right", fontsize=7, color="dimgrey")


def _alpha_colours(alphas: pl.Series, every: pl.Series) -> np.ndarray:
    """Blue below zero and red above, darker as they grow."""
    sizes, own = np.unique(abs(every.to_numpy())), alphas.to_numpy()
    depth = 0.4 + 0.55 * (sizes.searchsorted(abs(own)) + 1) / len(sizes)
    return np.where((own < 0)[:, None], mpl.colormaps["Blues"](depth), mpl.colormaps["Reds"](depth))


def _floats(table: pl.DataFrame, name: str) -> np.ndarray:
    """NaN where it is null, or there is no such column."""
    return table[name].cast(pl.Float64).to_numpy() if name in table.columns else np.full(len(table), np.nan)
