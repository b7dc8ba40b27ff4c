"""Lists of layers, as users write them."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Literal

from steerline_data.errors import SteerlineError

LayerSpec = str | int | Iterable[int]
Layers = tuple[int, ...] | Literal["all"]
GridLayerSpec = str | int | Iterable[int | str]  # a string among the members is a band
GridLayers = tuple[int | str, ...] | Literal["all"]
INDEX_LIMIT = 2**31  # a layer, a head, a feature or a token id must fit an int32

_RANGE = re.compile(r"\s*(?P<first>[0-9]{1,4})\s*(?:-\s*(?P<last>[0-9]{1,4})\s*)?")


def parse_layers(spec: LayerSpec) -> Layers:
    """Reads `"all"`, `"3,5-9"` (both ends included), one layer or several. The order is kept."""
    if isinstance(spec, str):
        if spec == "all":
            return "all"
        layers = _layers_in_text(spec)
    elif isinstance(spec, Iterable):
        layers = [_as_layer(layer) for layer in spec]
    else:
        layers = [_as_layer(spec)]
    if not layers:
        raise SteerlineError("layers is empty; name at least one")
    if len(set(layers)) < len(layers):
        raise SteerlineError(f"layers {layers} names a layer twice")
    return tuple(layers)


def parse_grid_layers(spec: GridLayerSpec) -> GridLayers:
    """Reads a grid's layers. A string in a list is a band, such as `"10-14"`, whose layers are steered together."""
    if isinstance(spec, str) or not isinstance(spec, Iterable):
        return parse_layers(spec)
    members = [_as_band(member) if isinstance(member, str) else _as_layer(member) for member in spec]
    if not members:
        raise SteerlineError("layers is empty; name at least one")
    if len(set(members)) < len(members):
        raise SteerlineError(f"layers {members} names a layer twice")
    return tuple(members)


def _as_band(text: str) -> int | str:
    """Returns a band in its short form, or its layer if it has only one."""
    layers = parse_layers(text)
    if layers == "all":
        raise SteerlineError("a band names its layers, as in 10-14, and cannot be all")
    return layers[0] if len(layers) == 1 else format_layers(sorted(layers))


def model_layers(spec: LayerSpec, count: int) -> tuple[int, ...]:
    """Returns the layers that `spec` means in a model of `count` layers."""
    layers = parse_layers(spec)
    if layers == "all":
        return tuple(range(count))
    if max(layers) >= count:
        raise SteerlineError(f"layer {max(layers)} is out of range; this model's layers are 0-{count - 1}")
    return layers


def format_layers(layers: Iterable[int]) -> str:
    """Returns the short form, such as `3,5-9`."""
    runs: list[list[int]] = []  # of consecutive layers
    for layer in layers:
        if runs and layer == runs[-1][-1] + 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(parts) or "none"


def _layers_in_text(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        run = range(0)
        if match := _RANGE.fullmatch(part):
            first = int(match["first"])
            last = int(match["last"] or first)
            run = range(first, last + 1)
        if not run:
            raise SteerlineError(f"layers {text!r} is not understood; use all, or a list such as 3,5-9")
        layers.extend(run)
    return layers


def _as_layer(given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, (int, Integral)) or not 0 <= int(given) < INDEX_LIMIT:
        raise SteerlineError(f"a layer is a whole number counted from 0, not {given!r}")
    return int(given)
