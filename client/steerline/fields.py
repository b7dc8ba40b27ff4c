"""From a method's arguments to a request's fields: checked, with defaults spelled out, and fit to store as JSON."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from steerline.records import Info
from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor, Sampling
from steerline_data.layers import LayerSpec, model_layers, parse_layers
from steerline_data.prompt import check_choices, check_steers, check_values, listed
from steerline_data.reading import Reading
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors


def check_sets(info: Info, sets: Sequence[Vectors]) -> None:
    if (size := sum(rows.nbytes for one in sets for rows in one.values())) > info.limits["vector_bytes"]:
        raise SteerlineError(f"the vectors take {size} bytes, and the server holds {info.limits['vector_bytes']}")
    for name, rows in (item for one in sets for item in one.items()):
        if len(rows) < info.layers and rows.any(axis=1).all():
            warnings.warn(
                f"vector {name!r} has only {len(rows)} rows, which are taken for layers 0-{len(rows) - 1}; if they "
                "were captured at other layers, give it as {layer: row}",
                stacklevel=1,
            )


def score_fields(
    info: Info, choices: Sequence[str], values: Sequence[float], steers: Sequence[Steer]
) -> dict[str, Any]:
    described = [steer.describe(info.layers) for steer in check_steers(steers)]
    return {"choices": check_choices(choices), "values": check_values(values), "steers": described}


def capture_fields(
    info: Info, reading: Reading, steers: Sequence[Steer], choices: Sequence[str] = (), values: Sequence[float] = ()
) -> dict[str, Any]:
    return reading.describe(info.layers) | score_fields(info, choices, values, steers)


def generate_fields(
    info: Info, sampling: Sampling, steers: Sequence[Steer], monitors: Sequence[Monitor]
) -> dict[str, Any]:
    return vars(sampling) | {
        "steers": [steer.describe(info.layers) for steer in check_steers(steers)],
        "monitors": [vars(monitor) for monitor in listed(monitors, Monitor, "monitors", "Monitor objects")],
    }


def sweep_fields(
    info: Info,
    choices: Sequence[str],
    values: Sequence[float],
    vectors: Vectors | Sequence[str],
    alphas: Iterable[float],
    layers: LayerSpec,
    op: str,
    scale: str,
    positions: str,
    logprobs: bool,
) -> dict[str, Any]:
    names = list(vectors) if isinstance(vectors, Vectors) else listed(vectors, str, "vectors", "names, or a Vectors")
    given = listed(alphas, object, "alphas", "numbers")
    if not names or not given:
        raise SteerlineError("a sweep needs at least one vector and one alpha")
    steers = [Steer(names[0], "all", op=op, alpha=alpha, scale=scale, positions=positions) for alpha in given]
    chosen = parse_layers(layers)
    return {
        "choices": check_choices(choices),
        "values": check_values(values),
        "vectors": names,
        "layers": () if chosen == "all" else model_layers(chosen, info.layers),
        "alphas": [steer.alpha for steer in steers],
        "op": op,
        "scale": scale,
        "positions": positions,
        "logprobs": bool(logprobs),
    }
