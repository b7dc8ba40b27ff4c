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

import numpy as np
from numpy.typing import NDArray

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import parse_layers
from steerline_data.readers.vectors.arrays import MemoryBudget, as_float32

Array = NDArray[np.floating]
Placed = Array | dict[int, Array]  # a vector whose rows are at their layers: [layers, hidden], or {layer: row}
_Entries = Mapping[object, object]  # a dict as a file has it
_Notes = Mapping[str, object]  # the entries that say something about the vectors

# Such as 10, layer_10, model.layers.10 and blocks.10.hook_resid_post: each names the output of block 10.
_LAYER_KEY = re.compile(
    r"(?:(?:\w+\.)*(?:layers?|blocks?|direction)[._ -]?)??(-?[0-9]{1,18})(?:\.hook_resid_post)?", re.IGNORECASE
)
_LAYER_NOTES = ("layer", "layers", "layer_id", "layer_idx", "layer_index")
_LAYERS_AS_TEXT = re.compile(r"\[?[0-9][0-9, -]*\]?")  # such as 12, 3-5 or [3, 5]
_DEEPEST = 5  # name, layer, a list of one row, the row, and a level to spare for notes
_BYTES_PER_ENTRY = 1024  # about what a small array, list or dict costs
_BYTES_PER_SCALAR = 64  # about what a number or an empty string costs as a Python object
_BYTES_PER_FLOAT32 = 4


def find_vectors(
    content: object, path: Path, layers: Sequence[int] | None, metadata: Mapping[str, str]
) -> tuple[dict[str, Placed], dict[str, str]]:
    """Returns the vectors by name, and the metadata. `layers` is for rows whose layers the file does not give."""
    _check_size(content, MemoryBudget(path), _DEEPEST)
    notes: dict[str, object] = dict(metadata)
    named: _Entries = {path.stem: content}
    if isinstance(content, Mapping):
        entries, own_notes = _entries_and_notes(content)
        notes.update(own_notes)
        named = {path.stem: entries} if _is_by_layer(entries, layers) else entries
    vectors = _placed_vectors(named, layers, notes, MemoryBudget(path))
    return vectors, {key: str(note) for key, note in notes.items() if key != "format_version"}


def is_plain_set(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> bool:
    """Tells whether each tensor is [layers, hidden], and nothing names other layers: a set without its metadata."""
    if any(key in _LAYER_NOTES for key in metadata):
        return False
    return all(rows.ndim == 2 and _layer_of_key(name) is None for name, rows in tensors.items())


def _check_size(value: object, budget: MemoryBudget, levels_left: int) -> None:
    """Spends what the value will take as arrays. Views, sparse tensors and repeated references are small in a file."""
    if isinstance(value, Mapping | list | tuple):
        if levels_left == 0:
            raise SteerlineError("its dicts or lists are nested too deeply to be vectors")
        budget.spend(_BYTES_PER_ENTRY)
        members = [*value.keys(), *value.values()] if isinstance(value, Mapping) else value
        for member in members:
            _check_size(member, budget, levels_left - 1)
    elif hasattr(value, "shape"):
        numbers = math.prod(max(1, int(size)) for size in value.shape)
        budget.spend(_BYTES_PER_ENTRY + _BYTES_PER_FLOAT32 * numbers)
    elif isinstance(value, str | bytes):
        budget.spend(_BYTES_PER_SCALAR + len(value))
    else:
        budget.spend(_BYTES_PER_SCALAR)


def _entries_and_notes(content: _Entries) -> tuple[_Entries, _Notes]:
    """Parts a file's dict into the entries that hold numbers of vectors, and the notes, as plain Python values."""
    entries = {}
    notes = {}
    for key, value in content.items():
        if _is_note(key, value):
            notes[str(key)] = value.tolist() if hasattr(value, "tolist") else value
        else:
            entries[key] = value
    if not entries:
        raise SteerlineError("it holds no array of numbers")
    return entries, notes


def _is_note(key: object, value: object) -> bool:
    """Tells whether an entry says something about the vectors, and is not one."""
    if isinstance(value, Mapping):
        return all(_is_note(inner_key, inner_value) for inner_key, inner_value in value.items())
    if isinstance(value, list | tuple):
        return _layer_of_key(key) is None and all(isinstance(member, str | Integral) for member in value)
    if not hasattr(value, "shape") or len(value.shape) == 0:  # a text or a single number
        return True
    is_list_of_integers = len(value.shape) == 1 and hasattr(value, "dtype") and "int" in str(value.dtype)
    return is_list_of_integers and "layer" in str(key) and _layer_of_key(key) is None  # such as layer_indices


def _layer_of_key(key: object) -> int | None:
    if not isinstance(key, str | Integral):
        return None
    match = _LAYER_KEY.fullmatch(str(key))
    return int(match[1]) if match else None


def _is_by_layer(entries: _Entries, layers: Sequence[int] | None) -> bool:
    """Tells whether the keys are the layers of one vector, and not the names of several."""
    names = [key for key in entries if isinstance(key, str)]
    if len(names) < len(entries):
        return True
    if any(isinstance(value, Mapping) or not _is_row(_as_array(value)) for value in entries.values()):
        return False
    if any(_layer_of_key(name) is not None for name in names):
        return True
    differ_only_by_number = len({re.sub("[0-9]+", "0", name) for name in names}) < len(names)
    if differ_only_by_number and layers and len(layers) > 1:
        raise SteerlineError(
            f"its rows have numbered names, such as {names[0]!r}, and --layers would copy each to every "
            "layer; if the numbers are layers, save it as {layer: row}"
        )
    return False


def _is_row(array: Array) -> bool:
    """Tells whether the shape is [hidden], with any axes of length 1 before it."""
    return array.ndim > 0 and array.size == array.shape[-1]


def _as_array(given: object) -> Array:
    try:
        return as_float32(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteerlineError(f"its rows must be real numbers, of one width ({error})") from None


def _placed_vectors(
    named: _Entries, layers: Sequence[int] | None, notes: _Notes, budget: MemoryBudget
) -> dict[str, Placed]:
    """Returns the vectors of each entry, with their rows at their layers."""
    vectors: dict[str, Placed] = {}
    for key, entry in named.items():
        with error_context(f"vector {key!r}"):
            for name, rows in _by_position(str(key), entry, notes, budget).items():
                if name in vectors:
                    raise SteerlineError(f"two vectors would be named {name!r}; rename one in the file")
                placed = _place(rows, layers, notes)
                if isinstance(placed, dict):  # it becomes [layers, hidden], with zeros at the layers between
                    depth = max(placed) + 1
                    budget.spend(depth * max(row.nbytes for row in placed.values()))
                vectors[name] = placed
    return vectors


def _by_position(name: str, entry: object, notes: _Notes, budget: MemoryBudget) -> Mapping[str, Array | _Entries]:
    """Returns an entry's vectors: NAME.0, NAME.1 and so on for [positions, layers, hidden], and else just itself."""
    if isinstance(entry, Mapping):
        return {name: entry}
    array = _as_array(entry)
    if array.ndim != 3 or array.size == 0:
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


def _place(rows: Array | _Entries, layers: Sequence[int] | None, notes: _Notes) -> Placed:
    """Puts each row at its layer. What the file says of the layers comes before `layers`."""
    if isinstance(rows, Mapping):
        return _at_keys(rows)
    return _at_layers(rows, _noted_layers(notes, rows) or layers)


def _at_keys(rows: _Entries) -> Placed:
    """Puts each row at the layer that its key names."""
    layers = []
    for key in rows:
        layer = _layer_of_key(key)
        if layer is None:
            raise SteerlineError(f"{key!r:.80} is no layer; a layer's key is such as 10 or 'layer_10'")
        if layer < 0:
            raise SteerlineError(f"layer {layer} counts from the end; add the model's number of layers to each key")
        layers.append(layer)
    parse_layers(layers)  # refuses one that is named twice, or is too large
    return {layer: _as_array(row) for layer, row in zip(layers, rows.values(), strict=True)}


def _noted_layers(notes: _Notes, array: Array) -> Sequence[int] | None:
    """Returns the layers that a note such as `"layer": 12` or `"layer_ids": [3, 5]` gives to the array's rows."""
    layers_by_note: dict[str, tuple[int, ...]] = {}
    for key, note in notes.items():
        listed = _layers_in_note(key, note)
        has_a_layer_for_each_row = array.shape[:1] == (len(listed),)
        if listed and (has_a_layer_for_each_row or _is_row(array)):
            with error_context(key):
                parse_layers(listed)  # refuses what is no layer, and one that is named twice
            layers_by_note[key] = tuple(map(int, listed))
    if len(set(layers_by_note.values())) > 1:
        raise SteerlineError(f"{' and '.join(layers_by_note)} give it different layers; save it as {{layer: row}}")
    return next(iter(layers_by_note.values()), None)


def _layers_in_note(key: str, note: object) -> Sequence[int]:
    """Returns what a note lists as layers, if anything. A lone number or a text needs a usual key: not num_layers."""
    if key in _LAYER_NOTES:
        if isinstance(note, str) and _LAYERS_AS_TEXT.fullmatch(note):
            note = parse_layers(note.strip("[]"))
        elif isinstance(note, Real):
            note = [note]
    if "layer" in key and isinstance(note, list | tuple) and note and not isinstance(note[0], str):
        return note
    return ()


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
