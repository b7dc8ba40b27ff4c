"""Finding the vectors in what a file holds, and the layer of each row.

A vector is an array, a list of rows, or `{layer: row}`. A file holds one, or a dict that names several, with notes
such as the model's name beside them. Where nothing names the layers, row `l` is taken for layer `l`, and an array of
three axes for [positions, layers, hidden]: a vector for each position. Only a model's depth can show either to be
wrong, so a call checks such a set against its model.
"""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import parse_layers
from steerline_data.readers.vectors.arrays import MemoryBudget, as_float32

Array = NDArray[np.float32]
Placed = Array | dict[int, Array]  # [layers, hidden], or {layer: row}

# Such as 10, layer_10, model.layers.10 and blocks.10.hook_resid_post: each names the output of block 10.
_LAYER_KEY = re.compile(
    r"(?:(?:\w+\.)*(?:layers?|blocks?|direction)[._ -]?)??(-?[0-9]{1,18})(?:\.hook_resid_post)?", re.IGNORECASE
)
_LAYER_NOTES = ("layer", "layers", "layer_id", "layer_idx", "layer_index")
_DEEPEST = 5  # name, layer, a list of one row, the row, and a level to spare for notes
_BYTES_PER_ENTRY = 1024  # about what a small array costs


def find_vectors(
    content: object, path: Path, layers: Sequence[int] | None, metadata: Mapping[str, str]
) -> tuple[dict[str, Placed], dict[str, str]]:
    """The vectors by name, and the metadata. `layers` is for rows whose layers the file does not give."""
    _measure(content, MemoryBudget(path), _DEEPEST)
    notes: dict[str, Any] = dict(metadata)
    named: dict[Any, Any] = {path.stem: content}
    if isinstance(content, Mapping):
        notes |= {str(key): _plain(value) for key, value in content.items() if _is_note(key, value)}
        entries = {key: value for key, value in content.items() if not _is_note(key, value)}
        if not entries:
            raise SteerlineError("it holds no array of numbers")
        named = {path.stem: entries} if _is_by_layer(entries, layers) else entries
    vectors: dict[str, Placed] = {}
    budget = MemoryBudget(path)
    for entry, content_of_entry in named.items():
        with error_context(f"vector {entry!r}"):
            for name, given in _by_position(entry, content_of_entry, notes, budget).items():
                if name in vectors:
                    raise SteerlineError(f"two vectors would be named {name!r}; rename one in the file")
                placed = _place(given, layers, notes)
                if isinstance(placed, dict):  # the layers between are filled with zeros
                    budget.spend((max(placed) + 1) * max(row.nbytes for row in placed.values()))
                vectors[name] = placed
    return vectors, {key: str(value) for key, value in notes.items() if key != "format_version"}


def is_plain_set(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> bool:
    """Whether each tensor is [layers, hidden], with no word of other layers: a vector set without its metadata."""
    plain = all(rows.ndim == 2 and _layer(name) is None for name, rows in tensors.items())
    return plain and not any(key in _LAYER_NOTES for key in metadata)


def _measure(value: Any, budget: MemoryBudget, depth: int) -> None:
    """Views, sparse tensors and repeated references are small in a file, and large once they are written out."""
    if isinstance(value, Mapping | list | tuple):
        if not depth:
            raise SteerlineError("its dicts or lists are nested too deeply to be vectors")
        budget.spend(_BYTES_PER_ENTRY)
        for part in [*value, *value.values()] if isinstance(value, Mapping) else value:
            _measure(part, budget, depth - 1)
    elif hasattr(value, "shape"):
        budget.spend(_BYTES_PER_ENTRY + 4 * math.prod(max(1, int(size)) for size in value.shape))
    else:
        budget.spend(64 + (len(value) if isinstance(value, str | bytes) else 0))


def _is_note(key: object, value: Any) -> bool:
    """Whether an entry says something about the vectors, and is not one."""
    if isinstance(value, Mapping):
        return all(_is_note(*entry) for entry in value.items())
    if isinstance(value, list | tuple):
        return _layer(key) is None and all(isinstance(part, str | Integral) for part in value)
    if not hasattr(value, "shape"):
        return True
    layer_list = len(value.shape) == 1 and "int" in str(value.dtype) and "layer" in str(key) and _layer(key) is None
    return not len(value.shape) or layer_list


def _plain(note: Any) -> object:
    return note.tolist() if hasattr(note, "tolist") else note


def _layer(key: object) -> int | None:
    match = _LAYER_KEY.fullmatch(str(key)) if isinstance(key, str | Integral) else None
    return int(match[1]) if match else None


def _is_by_layer(entries: Mapping[Any, Any], layers: Sequence[int] | None) -> bool:
    """Whether the keys are the layers of one vector, and not the names of several."""
    if not all(isinstance(key, str) for key in entries):
        return True
    if not all(not isinstance(value, Mapping) and _is_row(_array(value)) for value in entries.values()):
        return False
    if any(_layer(key) is not None for key in entries):
        return True
    if layers and len(layers) > 1 and len({re.sub("[0-9]+", "0", key) for key in entries}) < len(entries):
        raise SteerlineError(
            f"its rows have numbered names, such as {next(iter(entries))!r}, and --layers would copy each to every "
            "layer; if the numbers are layers, save it as {layer: row}"
        )
    return False


def _is_row(array: Array) -> bool:
    return array.ndim > 0 and array.size == array.shape[-1]


def _array(given: object) -> Array:
    try:
        return as_float32(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteerlineError(f"its rows must be real numbers, of one width ({error})") from None


def _by_position(
    name: str, given: object, notes: Mapping[str, Any], budget: MemoryBudget
) -> Mapping[str, Array | Mapping[Any, Any]]:
    """Returns an entry's vectors: NAME.0, NAME.1 and so on for [positions, layers, hidden], and else just itself."""
    if isinstance(given, Mapping):
        return {name: given}
    array = _array(given)
    if array.ndim != 3 or not array.size:
        return {name: array}
    if array.shape[1] == 1:  # [layers, 1, hidden]
        return {name: array[:, 0]}
    if _noted_layers(notes, array) is not None:
        raise SteerlineError(
            f"its shape is {list(array.shape)}, and the layers that the file lists fit the first axis, which would be "
            "read as positions; save [layers, hidden] for each position, under a name of its own"
        )
    budget.spend(len(array) * _BYTES_PER_ENTRY)
    return {f"{name}.{position}": rows for position, rows in enumerate(array)}


def _place(given: Array | Mapping[Any, Any], layers: Sequence[int] | None, notes: Mapping[str, Any]) -> Placed:
    """Puts each row at its layer. What the file says of the layers comes before `layers`."""
    if isinstance(given, Mapping):
        return _by_layer(given)
    return _at_layers(given, _noted_layers(notes, given) or layers)


def _by_layer(rows: Mapping[Any, Any]) -> Placed:
    layers = []
    for key in rows:
        if (layer := _layer(key)) is None:
            raise SteerlineError(f"{key!r:.80} is no layer; a layer's key is such as 10 or 'layer_10'")
        if layer < 0:
            raise SteerlineError(f"layer {layer} counts from the end; add the model's number of layers to each key")
        layers.append(layer)
    parse_layers(layers)  # refuses one that is named twice, or is too large
    return dict(zip(layers, map(_array, rows.values()), strict=True))


def _noted_layers(notes: Mapping[str, Any], array: Array) -> Sequence[int] | None:
    """The layers that a note such as `"layer": 12` or `"layer_ids": [3, 5]` gives to the array's rows."""
    found = {}
    for key, note in notes.items():
        if isinstance(note, str) and key in _LAYER_NOTES and re.fullmatch(r"\[?[0-9][0-9, -]*\]?", note):
            note = parse_layers(note.strip("[]"))
        elif isinstance(note, Real) and key in _LAYER_NOTES:
            note = [note]
        fits = isinstance(note, list | tuple) and note and (_is_row(array) or array.shape[:1] == (len(note),))
        if fits and "layer" in key and not isinstance(note[0], str):
            with error_context(key):
                found[key] = parse_layers(note)
    if len(set(found.values())) > 1:
        raise SteerlineError(f"{' and '.join(found)} give it different layers; save it as {{layer: row}}")
    return next((layers for layers in found.values() if layers != "all"), None)


def _at_layers(array: Array, layers: Sequence[int] | None) -> Placed:
    """Puts the rows of [layers, hidden] at `layers`, which has one for each. Without it, row `l` is at layer `l`."""
    if layers is None:
        if _is_row(array):
            raise SteerlineError(
                "it is one row, and does not say for which layer; "
                "run `steerline vectors convert FILE OUT.safetensors --layers N`"
            )
        return array
    if _is_row(array):
        return dict.fromkeys(layers, array)
    if array.ndim == 2 and len(array) == len(layers):
        return dict(zip(layers, array, strict=True))
    raise SteerlineError(
        f"its shape is {list(array.shape)}, which is not one row for each of {len(layers)} layers; list a layer for "
        "each row or, if row 0 is for layer 0 and so on, convert it without --layers and choose from the result"
    )
