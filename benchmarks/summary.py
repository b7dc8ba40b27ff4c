"""From rounds to figures: medians, ratios, the check of the answers, and the chart."""

import functools

import numpy as np
from matplotlib.figure import Figure

_OURS, _PEER, _ROOFLINE = "#0072b2", "#999999", "#e69f00"


def summarise(rounds, unit, model, exact):
    """A ratio is the median of each round's own, so that a slow spell of the machine falls on both of its sides."""
    contenders, worked_out = {}, functools.cache(lambda truth: truth(exact))
    for name in rounds[0].rates:
        rates = np.array([done.rates[name] for done in rounds])
        ratios = [done.rates["steerline"] for done in rounds] / rates
        contenders[name] = {"rates": rates.tolist(), "median": np.median(rates), "steerline_over": np.median(ratios)}
    errors = {}
    for name in rounds[0].answers:
        truths = [worked_out(done.own_truths.get(name, done.truth)) for done in rounds]
        off = np.concatenate([done.answers[name] - truth for done, truth in zip(rounds, truths, strict=True)])
        errors[name] = float(np.linalg.norm(off) / np.linalg.norm(np.concatenate(truths)))
    watched = {"stages": _medians([done.stages for done in rounds]), "gpu": _medians([done.gpu for done in rounds])}
    return {"unit": unit, "model": model.split("/")[-1], "contenders": contenders, "errors": errors, **watched}


def _medians(rounds):
    return {name: float(np.median([one.get(name, 0) for one in rounds])) for name in rounds[0]}


def disagreements(workloads, dtype):
    """In bfloat16, an RMS error may be 1.5 times that of transformers' own."""
    for title, workload in workloads.items():
        allowed = 1e-4 if dtype == "float32" else 1.5 * workload["errors"]["hooks"]
        for name, error in workload["errors"].items():
            if not error <= allowed:
                yield f"{title}: {name} is {error:.1e} from float32, and {allowed:.1e} is allowed"


def lines(title, workload):
    yield f"{title}, on {workload['model']}, in {workload['unit']} a second"
    for name, one in workload["contenders"].items():
        spread, error = f"({min(one['rates']):.1f} to {max(one['rates']):.1f})", workload["errors"].get(name)
        checked = "" if error is None else f"  error {error:.1e}"
        yield f"  {name:26}{one['median']:9.1f} {spread:22} Steerline is {one['steerline_over']:7.2f}x{checked}"
    if stages := workload["stages"]:
        yield "  processor seconds: " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in stages.items())
    if gpu := workload["gpu"]:
        yield f"  the GPU was busy {gpu['busy']:.0%} of the time, and held at most {gpu['peak_gb']:.1f} GB"


def draw(workloads, heading, path):
    figure = Figure(figsize=(10, 0.5 + 2.1 * -(-len(workloads) // 2)), layout="constrained")
    figure.suptitle(heading)
    for index, (title, workload) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(-(-len(workloads) // 2), 2, index)
        ranked = sorted(workload["contenders"].items(), key=lambda pair: pair[1]["median"])
        for name, one in ranked:
            colour = _OURS if name.startswith("steerline") else _ROOFLINE if name == "roofline" else _PEER
            spread = [[one["median"] - min(one["rates"])], [max(one["rates"]) - one["median"]]]
            bars = axes.barh(name, one["median"], color=colour, xerr=spread)
            axes.bar_label(bars, [f"{one['median']:,.{int(one['median'] < 100)}f}"], padding=3)
        axes.set(title=f"{title}\n{workload['model']}", xlabel=f"{workload['unit']} a second", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
