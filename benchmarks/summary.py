"""From rounds to figures: medians, ratios, the check of the answers, and the chart."""

import functools
import math

import numpy as np
from matplotlib.figure import Figure

_OUR_COLOUR = "#0072b2"
_PEER_COLOUR = "#999999"
_ROOFLINE_COLOUR = "#e69f00"
_CHART_COLUMNS = 2
_FLOAT32_ERROR = 1e-4  # the most that is allowed
_TIMES_THE_HOOKS_ERROR = 1.5  # the most that is allowed in bfloat16


def summarise(rounds, unit, model, exact):
    """Returns a workload's entry in figures.json. `exact` is the model in float32, as `Hooks`."""
    return {
        "unit": unit,
        "model": model.split("/")[-1],
        "contenders": {name: _speed(rounds, name) for name in rounds[0].rates},
        "errors": _errors(rounds, exact),
        "stages": _medians([round_.stages for round_ in rounds]),
        "gpu": _medians([round_.gpu for round_ in rounds]),
        "figures": _medians([round_.figures for round_ in rounds]),
    }


def _speed(rounds, name):
    """Returns a contender's rates, and Steerline's over them.

    That ratio is the median of each round's own, so that a slow spell of the machine falls on both of its sides.
    """
    rates = np.array([round_.rates[name] for round_ in rounds])
    our_rates = np.array([round_.rates["steerline"] for round_ in rounds])
    return {"rates": rates.tolist(), "median": np.median(rates), "steerline_over": np.median(our_rates / rates)}


def _errors(rounds, exact):
    """Returns each contender's RMS error, as a share of the RMS of the true answers."""

    @functools.cache  # most contenders share a round's truth
    def work_out(truth):
        return truth(exact)

    errors = {}
    for name in rounds[0].answers:
        answers = np.concatenate([round_.answers[name] for round_ in rounds])
        truths = np.concatenate([work_out(round_.own_truths.get(name, round_.truth)) for round_ in rounds])
        errors[name] = float(np.linalg.norm(answers - truths) / np.linalg.norm(truths))
    return errors


def _medians(figures_by_round):
    medians = {}
    for name in figures_by_round[0]:
        medians[name] = float(np.median([figures.get(name, 0) for figures in figures_by_round]))
    return medians


def disagreements(workloads, dtype):
    """Yields a line for each contender whose answers are too far from float32's."""
    for title, workload in workloads.items():
        errors = workload["errors"]
        if not errors:  # the workload has compared its own answers
            continue
        allowed = _FLOAT32_ERROR if dtype == "float32" else _TIMES_THE_HOOKS_ERROR * errors["hooks"]
        for name, error in errors.items():
            if not error <= allowed:  # which a NaN fails too
                yield f"{title}: {name} is {error:.1e} from float32, and {allowed:.1e} is allowed"


def lines(title, workload):
    """Yields the lines that are printed for a workload."""
    yield f"{title}, on {workload['model']}, in {workload['unit']} a second"
    for name, speed in workload["contenders"].items():
        spread = f"({min(speed['rates']):.1f} to {max(speed['rates']):.1f})"
        line = f"  {name:26}{speed['median']:9.1f} {spread:22} Steerline is {speed['steerline_over']:7.2f}x"
        if name in workload["errors"]:
            line += f"  error {workload['errors'][name]:.1e}"
        yield line
    if stages := workload["stages"]:
        yield "  processor seconds: " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in stages.items())
    for name, figure in workload["figures"].items():
        yield f"  {name}: {figure:.3g}"
    if gpu := workload["gpu"]:
        yield f"  the GPU was busy {gpu['busy']:.0%} of the time, and held at most {gpu['peak_gb']:.1f} GB"


def draw(workloads, heading, path):
    """Writes a chart with a panel for each workload."""
    chart_rows = math.ceil(len(workloads) / _CHART_COLUMNS)
    figure = Figure(figsize=(10, 0.5 + 2.1 * chart_rows), layout="constrained")
    figure.suptitle(heading)
    for panel, (title, workload) in enumerate(workloads.items(), 1):
        _draw_panel(figure.add_subplot(chart_rows, _CHART_COLUMNS, panel), title, workload)
    figure.savefig(path, dpi=110)


def _draw_panel(axes, title, workload):
    speeds = workload["contenders"]
    for name in sorted(speeds, key=lambda name: speeds[name]["median"]):
        median = speeds[name]["median"]
        below = median - min(speeds[name]["rates"])
        above = max(speeds[name]["rates"]) - median
        bars = axes.barh(name, median, color=_colour(name), xerr=[[below], [above]])
        label = f"{median:,.1f}" if median < 100 else f"{median:,.0f}"
        axes.bar_label(bars, [label], padding=3)
    axes.set(title=f"{title}\n{workload['model']}", xlabel=f"{workload['unit']} a second", xmargin=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def _colour(contender):
    if contender.startswith("steerline"):
        return _OUR_COLOUR
    if contender == "roofline":
        return _ROOFLINE_COLOUR
    return _PEER_COLOUR
