"""Lists of layers, as users write them."""

import re
from collections.abc import Iterable
from itertools import groupby
from numbers import Integral
from typing import Literal

from steerline_data.errors import SteerlineError

LayerSpec = str | int | Iterable[int]
Layers = tuple[int, ...] | Literal["all"]

_RANGE = re.compile(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?")


def parse_layers(spec: LayerSpec) -> Layers:
    """Reads `"all"`, `"3,5-9"` (both ends included), one layer or several. The order is kept."""
    if isinstance(spec, str):
        if spec == "all":
            return "all"
        given: list[object] = []
        for part in spec.split(","):
            match = _RANGE.fullmatch(part)
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
            if not span:
                raise SteerlineError(f"layers {spec!r} is not understood; use all, or a list such as 3,5-9")
            given.extend(span)
    else:
        given = list(spec) if isinstance(spec, Iterable) else [spec]
    layers = []
    for layer in given:
        if isinstance(layer, bool) or not isinstance(layer, Integral) or not 0 <= int(layer) < 2**31:
            raise SteerlineError(f"a layer is a whole number counted from 0, not {layer!r}")
        layers.append(int(layer))
    if not layers:
        raise SteerlineError("layers is empty; name at least one")
    if len(set(layers)) < len(layers):
        raise SteerlineError(f"layers {layers} names a layer twice")
    return tuple(layers)


def model_layers(spec: LayerSpec, count: int) -> tuple[int, ...]:
    """The layers that `spec` means in a model of `count` layers."""
    layers = parse_layers(spec)
    if layers == "all":
        return tuple(range(count))
    if max(layers) >= count:
        raise SteerlineError(f"layer {max(layers)} is out of range; this model's layers are 0-{count - 1}")
    return layers


def format_layers(layers: Iterable[int]) -> str:
    """The short form, such as `3,5-9`."""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
