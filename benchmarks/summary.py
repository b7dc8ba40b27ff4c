"""From rounds to figures: medians, ratios, the check of the answers, and the chart."""

import functools

import numpy as np
from matplotlib.figure import Figure

_OURS, _PEER, _LIMIT = "#0072b2", "#999999", "#e69f00"


def summarise(rounds, unit, exact):
    """A ratio is the median of each round's own, so that a slow spell of the machine falls on both of its sides."""
    contenders, worked_out = {}, functools.cache(lambda truth: truth(exact))
    for name in rounds[0].rates:
        rates = np.array([done.rates[name] for done in rounds])
        ratios = [done.rates["steerline"] for done in rounds] / rates
        contenders[name] = {"rates": rates.tolist(), "median": np.median(rates), "steerline_over": np.median(ratios)}
        if name in rounds[0].answers:
            truths = [worked_out(done.own_truths.get(name, done.truth)) for done in rounds]
            errors = np.concatenate([done.answers[name] - truth for done, truth in zip(rounds, truths, strict=True)])
            contenders[name]["error"] = float(np.linalg.norm(errors) / np.linalg.norm(np.concatenate(truths)))
    return {"unit": unit, "contenders": contenders}


def disagreements(workloads, dtype):
    """In bfloat16, an RMS error may be 1.5 times that of transformers' own."""
    for title, workload in workloads.items():
        for name, figures in workload["contenders"].items():
            if "error" in figures:
                allowed = 1e-4 if dtype == "float32" else 1.5 * workload["contenders"]["hooks"]["error"]
                if not figures["error"] <= allowed:
                    yield f"{title}: {name} is {figures['error']:.1e} from float32, and {allowed:.1e} is allowed"


def lines(title, workload):
    yield f"{title}, in {workload['unit']} a second"
    for name, one in workload["contenders"].items():
        spread, error = f"({min(one['rates']):.1f} to {max(one['rates']):.1f})", one.get("error")
        checked = "" if error is None else f"  error {error:.1e}"
        yield f"  {name:11}{one['median']:9.1f} {spread:22} Steerline is {one['steerline_over']:7.2f}x{checked}"


def draw(workloads, heading, path):
    figure = Figure(figsize=(10, 0.5 + 2.1 * -(-len(workloads) // 2)), layout="constrained")
    figure.suptitle(heading)
    for index, (title, workload) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(-(-len(workloads) // 2), 2, index)
        ranked = sorted(workload["contenders"].items(), key=lambda pair: pair[1]["median"])
        for name, one in ranked:
            colour = {"steerline": _OURS, "8 monitors": _OURS, "limit": _LIMIT}.get(name, _PEER)
            spread = [[one["median"] - min(one["rates"])], [max(one["rates"]) - one["median"]]]
            bars = axes.barh(name, one["median"], color=colour, xerr=spread)
            axes.bar_label(bars, [f"{one['median']:,.{int(one['median'] < 100)}f}"], padding=3)
        axes.set(title=title, xlabel=f"{workload['unit']} a second", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
